"""What an array's axes and values mean in OME-Zarr, xarray and GeoTIFF, and how a result keeps that.

Start with `description.py`. Its `ArrayDescription` is what each step takes and returns.

- For one array, `axes.py`, `nodata.py` and `packing.py` read what the source's metadata means, and `attributes.py`
  writes the output's. `regridding.py` carries metadata to another grid. `placement.py`, `units.py`, `axis_order.py`
  and `pyramid.py` give an image its scale, its order of axes and its lower resolutions. `output_description.py` holds
  the outcome.
- For the group around it, `images/` and `datasets/` recognise their kinds of source, and turn output descriptions into
  the `GroupContents` of `group_contents.py`, which `storage.outputs` writes.
- `grids/` says where an array lies, so that inputs can be compared and objects measured.
"""
