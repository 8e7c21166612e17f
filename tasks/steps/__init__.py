"""The step contract, the basic built-in steps, and the `@task` decorator.

Start with `step`, the contract: a `StepType` with parameters is a `Step`, which resolves against an array to a
`ResolvedStep` that holds the operations to run. Two kinds of step type implement it.

- `builtin` makes one of a function in Tilewright. Those are in `basic/` and in `tasks.analysis`.
- `task` makes one of a user's function or class. `reshaping` checks what it declares about its result's axes,
  and `task_values` and `task_marking` deal with missing pixels. `task_table` is the kind that returns rows.

Both check their parameters with `checks`, and are given the values of packed data by `decoding`.
`docstrings` reads their help.
"""
