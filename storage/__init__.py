"""Everything that is stored: stores, Zarr arrays and their conventions, other source formats, and the checkpoint.

Each package uses only those before it. `native` is the C library for batches of chunks.
`stores` reads and writes bytes by key. `arrays` sees Zarr arrays in them, and
`conventions` the metadata of OME-Zarr, xarray and GDAL. `formats` shows other files as Zarr, and `checkpoint` records
what is done. `outputs` prepares and inspects a job's output, and `stream` sends its chunks over a network.

Start at `locations`, which turns a path or URL into a store.
"""
