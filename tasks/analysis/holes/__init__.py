"""The `fill_holes` step, which is built on the connected components of `label`, taken of the background.

`step` checks the parameters. Then read `stages`, which finds the background's components in each block, joins them over
the whole array, and fills those that are enclosed. `walls` finds what the components of one block border on.
"""
