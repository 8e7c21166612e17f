"""Runs one job to its end: audits its stages, and schedules the missing tiles on a pool."""
