"""Everything that is stored: stores, Zarr arrays and their conventions, other source formats, and the checkpoint."""
