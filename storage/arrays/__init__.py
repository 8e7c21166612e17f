"""Zarr arrays in a store: their layout, metadata, shards and codecs, and reading their chunks.

A stored object is what one key of an array holds: a shard if the array has shards, and otherwise a chunk.
Start at `layout`, which maps elements to stored objects.

- Metadata: `metadata` reads a layout from Zarr's JSON `documents`, with `gdal_zarr3` for GDAL's dialect. `chunk_keys`
  finds chunks that are stored under other keys than it gives.
- Reading: `source` reads encoded chunks, and `shards` locates them in a shard. `listing/` finds which are stored, and
  `codecs/` decodes them. A worker reads a whole `chunk_batch`, natively if it has `local_keys`. Others use
  `box_reader`.
- An output: `regrid` and `output_layout` derive its layout, and `metadata_writer` makes its JSON. `selection` picks the
  part to compute, and `target` says where a stage writes its array or `tables`.
"""
