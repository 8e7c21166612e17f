"""Runs one job to its end: audits its stages, and schedules the missing tiles on a pool.

Start with `engine`, the life cycle of a run. It goes through these in turn:

- Before anything is written, `review` finds the changes that need consent, through `auditor` and `missing_sources`,
  and `halo_check` tests the tasks.
- Under the lease, `leased_run` keeps the job's record, and `stage_loop` audits and computes until nothing is left.
- Each pass that computes or compares is a `stage_runner`, which connects the pure `scheduler` to the pool's workers.
- At the end, `streaming` tells a receiver what the result holds.

Meanwhile `run_stats` counts what is done, `progress` shows it, and `status_reporter` and `history` put it in the lease
file. `settings` has the run's options, `failures` words the errors that end a run, and `waiting` a slow start.
"""
