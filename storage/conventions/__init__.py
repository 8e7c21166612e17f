"""What an array's axes and values mean in OME-Zarr, xarray and GeoTIFF, and how a result keeps that."""
