"""Pools of workers: the interface, the in-process pool, sharing a pool among jobs, and what a machine offers."""
