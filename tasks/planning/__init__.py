"""Turns a request into jobs, and refuses what is wrong with it. Planning writes to no store.

`options` declares what a user may ask for, and `request` is what the driver is given. An `array_request` expands its
globs (`patterns`), finds the arrays in each source (`array_pairs`), and has the `planner` make a job of each. That
resolves the steps, decides how the result is stored (`output_plan`), and has `assemble` add the job record.
`step_stages` makes the steps' stages, and `trials` continues a job whose --region was dropped.
A `summary_request` does the same for `measure` and `stats`.

A job that began in checkpoint format 1 keeps its meaning. `format_1_choice` finds such jobs, and the other `format_1`
modules give them their identity, no-data value and output.
"""
