"""Runs a request: plans its jobs and their memory, opens a pool, and makes one result of their outcomes.

Start at `driver.drive`. It gives a single job to the engine itself, and many to `batch`.
"""
