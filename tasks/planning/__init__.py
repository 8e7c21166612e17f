"""Turns a request into jobs, and refuses what is wrong with it. Nothing here writes to a store."""
