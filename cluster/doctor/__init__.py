"""The checks of `tilewright doctor`, on one machine or on every node of a cluster.

Start at `doctor`, which decides where the checks run: here, on the nodes of a cluster that this machine is part of, or
through a job server. `checks` has the checks themselves, of the GPU's software and of stores. Each gives a `Finding`.
"""
