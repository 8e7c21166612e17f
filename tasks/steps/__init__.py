"""The step contract, the built-in filter steps, and the `@task` decorator."""
