"""What an array's axes and values mean in OME-Zarr, xarray and GeoTIFF, and how a result keeps that.

Start with `description`. Its `ArrayDescription` is what each step takes and returns, and `details` adds what only some
steps need.

- Axes: `axes` reads their names and types, and `space` recognises those of space, by their `axis_spellings` and their
  coordinates. Each of those is a `raw_array`, whose `units` are parsed here too.
- Values: `nodata` and `packing` read what they mean.
- The output's metadata: `attributes` writes it, and `regridding` carries it to another grid, with a GeoTIFF's
  `raster_attributes`. `placement`, `axis_order` and `pyramid` give an image its scale, its order of axes and its lower
  resolutions. `output_description` holds the outcome.
- The group around it: `images/` and `datasets/` recognise their kinds of source, and turn output descriptions into
  `group_contents`, which `storage.outputs` writes.
- `grids/` says where an array lies, so that inputs can be compared and objects measured.
"""
