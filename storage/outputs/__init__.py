"""Outputs as wholes: claiming an array, group or file for a job, and guarding what `--overwrite` deletes.

Start with `output`, which decides whether a folder is this job's, clears it, and marks the array complete or not.
`group` does the same for a Zarr group around several arrays, which know it as an `enclosing_group`. `files/` has
the output of `measure`, `stats` or a table task.

- Before anything is deleted, `overwriting/` sorts what goes from what stays.
- In a dataset, `copies` has the checksums of the arrays that are not computed, and `added_variable` is a result that
  --name adds to another job's.
- While an array is incomplete, `unfinished_fill` makes its gaps read as missing. `consolidated` keeps the copies of its
  metadata true. `label_listing` has an OME-Zarr image list its labels while they are complete.
- `format_1_group` keeps the files of a group whose job began in checkpoint format 1.
- `status` and `verify` serve the commands of those names, and `opening` serves `Result.open`.
"""
