"""Plans a dataset of several variables. Start with `planner`."""
