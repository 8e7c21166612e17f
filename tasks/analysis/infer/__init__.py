"""The `infer` step: a PyTorch or ONNX model over sliding windows.

`step` checks the parameters and builds the operation in `inference`, which cuts a tile into windows and blends their
predictions. Start with those two. `window_axes` finds the axes that a window spans, and `normalization` scales the
windows on their way to the model.

On the driver, `model` identifies, packs and tries the model. `model_file` reads one from its files, `weights` packs
one that is Python code, and `cropping` finds where an output that is smaller than its window lies.

On a worker, `network` calls the model in batches, through `torch_network` or `onnx_network`, and `heads` picks one of
its outputs. `modes` and `graphs` make sure that it computes in evaluation mode: the first for a model that is Python
code, and the second for a saved one.
"""
