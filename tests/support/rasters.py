"""Writes GeoTIFFs with GDAL, and compares what GDAL reads from them with what Tilewright makes."""

import numpy as np
import pytest
import xarray

from support import noise

rasterio = pytest.importorskip("rasterio")

TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000)
SINUSOIDAL = "+proj=sinu +R=6371007.181 +units=m"
TILED = {"tiled": True, "blockxsize": 32, "blockysize": 32}


def geotiff(path, data, *, mask=None, internal=True, window=None, tags=None, set=None, **profile):
    """`set` has attributes of the dataset. With `window`, only that much is written."""
    bands, height, width = data.shape
    profile = {"crs": "EPSG:32618", "transform": TRANSFORM, "dtype": data.dtype} | profile
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal),
        rasterio.open(path, "w", "GTiff", width, height, bands, **profile) as raster,
    ):
        raster.update_tags(**tags or {})
        for name, value in (set or {}).items():
            raster.write_colormap(1, value) if name == "colormap" else setattr(raster, name, value)
        raster.write(data[:, : window[0][1], : window[1][1]] if window else data, window=window)
        if mask is not None:
            raster.write_mask(mask)
    return path


def gaps(shape, seed=1):
    """A mask with a quarter of its pixels missing."""
    return noise(shape, "uint8", seed) >= 64


def physical(path):
    """What GDAL reads, scaled, with NaN where it masks."""
    with rasterio.open(path) as raster:
        values = raster.read()
        values = values.astype(np.result_type(values.dtype, "f8"))
        values = values * np.array(raster.scales)[:, None, None] + np.array(raster.offsets)[:, None, None]
        return np.where(raster.read_masks() > 0, values, np.nan)


def assert_means_the_same(output, path):
    """xarray and rioxarray read from a job's output what GDAL reads from a file."""
    pytest.importorskip("rioxarray")
    dataset = xarray.open_zarr(output, chunks=None)
    assert list(dataset.data_vars) == ["band_data"]
    expected = physical(path)
    values = dataset.band_data.values.reshape(expected.shape)
    rounding = 1e-4 if values.dtype == "f4" and "scale_factor" in dataset.band_data.encoding else 0
    np.testing.assert_allclose(values, expected, rtol=1e-12, atol=rounding)
    with rasterio.open(path) as raster:
        for each in (dataset, dataset.band_data):
            assert each.rio.crs == (raster.crs or raster.gcps[1])
            np.testing.assert_allclose(each.rio.transform()[:6], raster.transform[:6], rtol=1e-9, atol=1e-9)
