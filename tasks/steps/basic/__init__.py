"""The built-in steps that filter, convert or resample. The others are in `tasks.analysis`.

Start with `filters`, which are made with `filter_step`, as is `tophat`. `indexing` has `select` and `transpose`, and
`affine` has `affine` and `deskew`. These modules check parameters and describe results. The operations that compute
are in `tasks.filters`.
"""
