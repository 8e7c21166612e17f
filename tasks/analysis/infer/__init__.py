"""The `infer` step: a PyTorch model over sliding windows."""
