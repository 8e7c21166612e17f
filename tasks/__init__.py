"""Everything that is computed: steps, their kernels, the plan of a job, and the worker that carries it out.

The packages are in layers, and each imports only from those below it in this list:

    preview              Computes one box of a result in this process.
    planning, worker     Turn a request into a job; and load, compute and store that job's tiles.
    analysis, gpu        Labels, inference, measurements, statistics and pyramids; and the GPU as a worker's device.
    steps, chunkio,      The step contract, with built-in steps and tasks; decoding, caching and encoding chunks; and
    passes               splitting a stage that does not fit into passes.
    filters, usercode    The operations behind the built-in filters; and identifying and shipping a user's code.
    compute              The model that all share: jobs, stages, tiles, operations and devices.
    cuda                 CUDA sources, their compiler, and helpers for CUDA streams.

Start with `compute`.
"""
