"""Sources that are not Zarr: TIFF, HDF5, Imaris, NetCDF, N5, NumPy files and video, each read as a Zarr array.

Start with `array_file.py`. Its `ArrayFile` is the base class of the readers, each of which is a module or a folder.
`registry.py` lists them, `detect.py` picks one, and `virtual_zarr.py` wraps it in a store that looks like Zarr to the
rest of Tilewright.
"""
