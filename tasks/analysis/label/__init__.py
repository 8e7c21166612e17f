"""The `label` step: connected components of a whole array."""
