"""Decides what `--overwrite` may delete, before anything is deleted.

Start with `overwrite_guard`, which sorts the `folder_contents` into what goes and what stays. `provenance` protects the
sources, and `added_arrays` what others have put in a group.
"""
