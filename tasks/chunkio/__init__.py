"""Chunks on their way through a worker: the cache, decoders and encoders, and the queues between threads.

Start with `decoding` and `encoding`, which define what a codec does for a lane, and implement it on the CPU. A decoder
fills the slots of a `cache`. `device_codecs` says which codecs a GPU has. Lanes pass work through a `channel`, spread
it over I/O threads with `parallel`, and time it with a `meter`. Nothing here needs CuPy.
"""
