"""Outputs that are one file. Start with `result_file`. `table_sorting` orders rows, and `table_files` encodes them."""
