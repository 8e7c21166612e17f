"""Turns a request into jobs, and refuses what is wrong with it. Planning writes to no store.

`options` declares what a user may ask for, and `request` is what the driver is given. An `array_request` expands its
globs (`patterns`), finds the arrays in each source (`array_pairs`), and has the `planner` make a job of each. That
opens the `inputs/`, resolves the steps, decides how the result is stored (`output_plan`), and has `assemble` add the
job record. `step_stages` makes the steps' stages, and `trials` continues a job whose --region was dropped.

`datasets/` plans several variables at once, `tables/` the jobs whose result is a file, and `format_1/` those that began
in checkpoint format 1.
"""
