"""Writes an array as one TIFF file: a pyramidal OME-TIFF or a Cloud-Optimized GeoTIFF.

Start at `writer`. It takes an `Image`, which says what the file is to hold, and has `reader` fill a `spool` with
compressed tiles. `ome_tiff` or `cog` makes the file of those, and `destination` gives it its name once it is whole.
`georeference` finds a raster's CRS and transform, `mask` restores its mask band or alpha, and `cog_process` is the
program in which GDAL works.
"""
