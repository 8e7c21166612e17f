"""Decodes and encodes chunks on the CPU. Start with `chunk_codec`.

`bounded` and `decompress` limit how much a chunk may expand. `fill_attribute` encodes a no-data value as xarray does.
"""
