"""What a terminal shows: progress, messages and results as text.

During a run, `progress` owns stderr and `handler` sends it the run's log messages. In Jupyter, `notebook` draws its
bar. Other modules turn a result into lines for a command to print: `status`, `errors`, `plan` for a dry run,
`summaries` for `measure` and `stats`, and `jobs` for submitted jobs. `chunk_map` reduces a job's progress to a small
map, which `status_map` draws in characters and the HTML report as an image. `wrapping` fits all of it to the terminal's
width. Start at `progress` or `status`.
"""
