"""The `infer` step: a PyTorch model over sliding windows.

`step` checks the parameters and builds the operation in `inference`, which cuts a tile into windows and blends their
predictions. Start with those two. `model` identifies and packs the model on the driver, and `network` loads and calls
it on a worker. `modes` and `graphs` make sure that it computes in evaluation mode: the first for a model that is
Python code, and the second for an exported or traced one.
"""
