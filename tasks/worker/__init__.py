"""A worker: the process that owns one CPU or GPU device, and computes the units that a driver gives it.

Start with `messages`, the protocol, and `worker`, which takes the commands. A `session` holds the state of one stage.
Its work runs in a `pipeline` of three sections, `loader`, `computer` and `writer`, whose buffers `budget` sizes
and whose codecs `codec_choice` picks. What passes through them is a `unit`, cut into tiles. Each section has lanes: a
lane is a thread with its own CUDA stream.

The rest keeps results trustworthy. `visibility` and `input_guards` stop a worker whose inputs are not the job's,
`source_reads` digests what was read, and `speculation` skips a unit that another worker has finished. `halo_check` and
`source_comparison` are the two kinds of work that write no chunks.
"""
