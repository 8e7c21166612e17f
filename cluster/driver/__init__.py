"""Runs a request: plans its jobs and their memory, opens a pool, and makes one result of their outcomes."""
