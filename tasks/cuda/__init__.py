"""CUDA sources, their compiler, and CUDA streams. Importing a module of this package imports CuPy.

`compiler` turns a function of a .cu file into a kernel, and `streams` waits for kernels and passes them small arrays.
`take` pads tiles. The package `gpu` launches the other files but components.cu, which is `analysis.label`'s.
A header has no guard, so each .cu file includes all that it needs, in order.
"""
