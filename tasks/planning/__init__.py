"""Turns a request into jobs, and refuses what is wrong with it. Planning writes to no store.

Start with `request`, which is what the driver is given, and `planner`.

- What a user may ask for is declared in `options`, and parsed by `option_values` and `result_name`.
- An `array_request` expands its globs (`patterns`), finds the arrays in each source (`array_pairs`), and has the
  `planner` make a job of each.
- That opens the `inputs/`, resolves the steps, and decides how the result is stored (`output_plan`, `label_plan`).
  `step_stages` makes the steps' stages, and `assemble` adds the job record. `trials` continues a job whose --region was
  dropped.
- `limits` refuses a job that is too large, and `memory_remedies` finds the options with which one would fit.

`datasets/` plans several variables at once, `tables/` the jobs whose result is a file, and `format_1/` those that began
in checkpoint format 1.
"""
