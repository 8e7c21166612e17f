"""CUDA sources, their compiler, and CUDA streams. Importing a module of this package imports CuPy.

`compiler` turns a function of a .cu file into a kernel, and `streams` waits for kernels and passes them small arrays.
The package `gpu` launches bytes.cu, chunks.cu, deflate.cu, filters.cu, lz4.cu and zstd.cu, and `analysis.label`
launches components.cu. A header has no guard, so each .cu file includes all that it needs, in order.
"""
