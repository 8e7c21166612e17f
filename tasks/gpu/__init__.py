"""The GPU as a worker's device: its codecs, transfers and fused kernels. Importing a module imports CuPy."""
