"""Pools of workers: what the engine runs tiles on.

Start with `pool`, which has the `Pool` interface and the pool that runs in this process. The pool of Ray actors is in
`cluster.ray`. `sharing` divides any pool among jobs that run side by side, and `metrics_sample` is what a job reports
to its pool for monitoring. `hardware` counts this machine's GPUs and cores, and `preemption` watches for a cloud's
notice that it is taking the machine back.
"""
