"""The operations behind the built-in filters, written for both NumPy and CuPy.

Start with `operations`, which has a class for each kind of operation. Their arithmetic is in `windows`, with
`correlate.c` for weighted sums on a CPU, and in `large_median`. `masking` wraps an operation for an array that has a
no-data value, and `recoding` unpacks values. `resampling` and `richardson_lucy` have one operation each. The steps that
build these operations from a user's parameters are in `tasks.steps` and `tasks.analysis`.
"""
