"""Sources that are not Zarr: TIFF, stacks of TIFF files, NumPy files and video, each read as a Zarr array."""
