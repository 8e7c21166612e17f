"""Zarr arrays in a store: their layout, metadata, shards and codecs, and reading their chunks.

A stored object is what one key of an array holds: a shard if the array has shards, and otherwise a chunk.

Start at `layout`, which maps elements to stored objects, and `metadata`, which reads a layout from Zarr's JSON.
`source` reads encoded chunks, `listing/` finds which are stored, and `codecs/` decodes them.
For an output, `regrid` and `output_layout` derive the layout, `metadata_writer`
makes its JSON, `selection` picks the part to compute, and `target` says where a stage writes its array or `tables`.
`chunk_keys` finds chunks that are stored under other keys than the metadata gives.
"""
