"""Users' code: importing it, fingerprinting it, shipping it to workers, and observing the files that it uses.

Start with `user_code`, which tells the user's code from installed libraries, and `inspection/`, which finds what a
function refers to. Fingerprinting and shipping both follow those references.

- Loading: `importing` finds the object that a command line names. `parameters` converts its parameters.
- Identity: `identity/` hashes the code.
- Transport: `shipping` pickles the code, and `shipped_files` copies the files of Path parameters. `packed_task` holds
  both for one task, and sets the task up on a worker. They go there once, as one of the `payloads`, which a
  `packed_stage` only refers to.
- Dependencies: `code_survey` finds the files and libraries that the code names, and `file_log` the files that it
  opens. Both leave out `environment_files`.
- Errors: `tracebacks` keeps the user's own frames.
"""
