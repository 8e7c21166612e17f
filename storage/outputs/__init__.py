"""Outputs as wholes: claiming an array, group or file for a job, and guarding what `--overwrite` deletes."""
