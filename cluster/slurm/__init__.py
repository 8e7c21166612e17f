"""`submit --slurm`: queues copies of a command that join, as one job array, and keeps them queued until it is done.

Start with `client`, which checks a request and calls sbatch. `submission` is the folder that the copies share with
`jobs`, `logs` and `cancel`. For each copy Slurm runs `batch_job`, which starts `tilewright._queued` and requeues
itself. `commands` calls Slurm's programs.
"""
