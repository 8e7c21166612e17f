"""The model of a computation: jobs, stages, tiles, chains of operations, and the device that runs them."""
