"""Keeps the meaning of a job that began in checkpoint format 1.

`choice` finds such jobs. `steps`, `nodata` and `output` give them their identity, no-data value and output.
"""
