"""The `label` step: connected components of a whole array.

`step` checks the parameters. Then read `stages`, which finds the components of each block, joins and numbers them over
the whole array, and writes those numbers. `components` describes one block's components in a table. It has the block's
mask labelled by `mask_labelling`, with SciPy, or by `gpu_mask_labelling`, with CUDA kernels.

A component is connected within one block. An object is connected over the whole array, and is one or more components.

Both ways of labelling give the same table, so one job's blocks may be labelled on either device.
"""
