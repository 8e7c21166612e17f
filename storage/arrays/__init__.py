"""Zarr arrays in a store: their layout, metadata, shards and codecs, and reading their chunks."""
