"""GeoTIFFs as GDAL reads them, from a file or a URL. Start with `reader`."""
