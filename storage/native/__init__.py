"""The native library, which handles a whole batch of chunks in one call and without Python's lock.

A batch is an array of the records in `chunks`. `files` lists, reads and commits local files, `frames` checks stored
chunks for the GPU, `codecs` decodes and encodes them on the CPU, and `boxes` copies between chunks and tiles there.
`relay` moves chunks between files and a GPU, `slots` indexes a cache of chunks, and `hashes` hashes records. Each wraps
the C file of the same name.

Handing Python's lock among a worker's threads costs more than their system calls, and so does a Python object for each
chunk. A file that meets an error here is tried again through its store, which retries or names the cause. Zips, buckets
and most other formats are read that way from the start.
"""
