"""CUDA sources, their compiler, and CUDA streams. Importing a module of this package imports CuPy."""
