"""Sources that are not Zarr: TIFF, HDF5, Imaris, NetCDF, N5, NumPy files and video, each read as a Zarr array.

Start with `array_file.py`. Its `ArrayFile` is the base class of the readers: `geotiff.py`, `hdf5.py`, `imaris.py`,
`n5.py`, `npy.py`, `tiff.py`, `tiff_stack.py` and `video.py`. `registry.py` lists them, `detect.py` picks one, and
`virtual_zarr.py` wraps it in a store that looks like Zarr to the rest of Tilewright. A NetCDF file is a group of such
arrays, for which `netcdf_store.py` has a store. The other modules are helpers of the readers.
"""
