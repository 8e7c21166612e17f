"""OME-Zarr images. `ome` finds those of a source, and `ome_output` and `label_image` describe a result."""
