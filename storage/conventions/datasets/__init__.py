"""The datasets of xarray and GDAL: variables with their coordinates and CRS. Start with `dataset`."""
