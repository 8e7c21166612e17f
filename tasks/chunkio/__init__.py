"""Chunks on their way through a worker: the cache, decoders and encoders, and the queues between threads."""
