"""The GPU as a worker's device: its codecs, transfers and fused kernels. Importing a module imports CuPy.

Start with `device`, which is what a worker sees. It makes a `decoder` or an `encoder` for each lane. Those decompress
with `nvcomp`, compress with `lz_encoders` or `lz4`, move and shuffle bytes with `byte_kernels`, keep their buffers in
`scratch`, and reach the host through `transfer`. `fusion` replaces built-in steps by single kernels, with the help of
`pointwise_source` and `fused_affine`. The kernels' sources are in the package `cuda`.

In Blosc, and so in the codecs here, a stream is a part of a chunk that is compressed by itself. It is no CUDA stream.
"""
