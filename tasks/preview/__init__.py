"""Computes one box of a job's result in this process, and writes nothing.

Start at `preview`, which plans the steps as a run would, and decides what a box needs. `evaluation` then runs the
stages that the steps supply, with arrays in memory in place of stored chunks.
"""
