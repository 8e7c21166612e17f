"""What a GeoTIFF has comes back from a job and `export`."""

import numpy as np
import pytest
import zarr
from support import assert_same, noise, read, run
from support.rasters import TRANSFORM, gaps, geotiff, physical

import tilewright as tw
from tilewright.storage.export import file_format, spool

rasterio = pytest.importorskip("rasterio")

SHAPE = (70, 90)


@pytest.fixture(autouse=True)
def small_tiles_in_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "TILE_SIDE", 32)
    monkeypatch.setattr(file_format, "TILE_SIDE", 32)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_a_mask_band_comes_back_at_every_resolution(dtype):
    valid = gaps(SHAPE)
    valid[:20] = False
    labels = {"descriptions": ("red", "nir"), "units": ("K", "m"), "scales": (0.5, 0.5)}
    geotiff("in.tif", data := noise((2, *SHAPE), dtype), mask=valid, set=labels, tags={"AREA_OR_POINT": "Point"})
    run("in.tif", "out.zarr", tw.ops.copy)
    assert tw.export("out.zarr", "out.tif").export["dtype"] == dtype
    with rasterio.open("out.tif") as made, rasterio.open("out.tif", overview_level=0) as half:
        assert_same(made.read(), np.where(valid, data, 0))
        assert_same(made.read_masks(2) > 0, valid)
        assert_same(half.read_masks(1) > 0, valid.reshape(35, 2, 45, 2).any(axis=(1, 3)))
        assert {name: getattr(made, name) for name in labels} == labels
        assert (made.nodata, made.transform, made.tags()["AREA_OR_POINT"]) == (None, TRANSFORM, "Point")
        assert made.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"


def test_alpha_comes_back_and_still_marks_the_missing_pixels_after_a_filter():
    data, valid = noise((4, *SHAPE), "uint8"), gaps(SHAPE)
    data[3] = valid * 255
    geotiff("in.tif", data, photometric="rgb", alpha="yes")
    run("in.tif", "out.zarr", tw.ops.median(size=3))
    tw.export("out.zarr", "out.tif")
    with rasterio.open("out.tif") as made:
        assert rasterio.enums.MaskFlags.alpha in made.mask_flag_enums[0]
        assert_same(made.read_masks(1) > 0, valid)
        assert_same(made.read()[:3], np.where(valid, read("out.zarr/band_data")[:3], 0).astype("uint8"))


@pytest.mark.parametrize("value", [300, -32768])
def test_values_that_a_mask_and_the_old_type_cannot_hold_stay_wide(value):
    geotiff("in.tif", noise((2, *SHAPE), "uint8"), mask=np.ones(SHAPE, bool))
    run("in.tif", "out.zarr", tw.ops.copy)
    zarr.open_array("out.zarr/band_data", mode="r+")[1, 60, 80] = value
    assert tw.export("out.zarr", "out.tif").export["dtype"] == "int16"
    expected = read("out.zarr/band_data")
    assert_same(physical("out.tif"), np.where(expected == -32768, np.nan, expected))


def test_a_palette_comes_back_and_its_classes_are_not_averaged():
    colours = {10: (255, 0, 0, 255), 90: (0, 128, 0, 255)}
    data = np.where(gaps((1, *SHAPE)), 10, 90).astype("uint8")
    geotiff("in.tif", data, set={"colormap": colours, "descriptions": ("cover",)})
    run("in.tif", "out.zarr", tw.ops.copy)
    tw.export("out.zarr", "out.tif")
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as made:
        assert (made.colormap(1), made.descriptions) == (source.colormap(1), ("cover",))
    with rasterio.open("out.tif", overview_level=0) as half:
        assert set(np.unique(half.read())) == {10, 90}
