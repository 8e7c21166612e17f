"""The native library, which handles a whole batch of chunks in one call and without Python's lock.

A batch is an array of the records in `chunks`. `files` lists, reads and commits local files, `frames` checks stored
chunks for the GPU, and `boxes` copies between chunks and tiles on the CPU. Each wraps the C file of the same name.
"""
