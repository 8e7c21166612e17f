"""Plans jobs whose result is a file: `summary_request` for measure and stats, `table_planner` for table tasks."""
