"""Everything that runs jobs: the driver, its pools of workers, Ray, and submission to a cluster.

Start with `driver`, which plans a request, opens a pool and hands each job to an `engine`. The engine sees workers only
through the interface in `pools`, which `ray` implements with actors. `submit` starts a driver on a cluster's head.
`join` has copies of a command take turns to drive, and `slurm` queues such copies. `doctor` checks a machine or a
cluster before a run.
"""
