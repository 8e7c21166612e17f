"""What rioxarray writes is exported with the place and the values that it has."""

import numpy as np
import pytest
import xarray
from support import assert_same, noise, run
from support.rasters import SINUSOIDAL, TRANSFORM, geotiff, physical

import tilewright as tw

rasterio = pytest.importorskip("rasterio")
rioxarray = pytest.importorskip("rioxarray")

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

DATA = noise((2, 12, 16))
ROTATED = TRANSFORM * rasterio.Affine.rotation(20)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_zarr(path):
    with rioxarray.open_rasterio(path) as array:
        array.to_dataset(name="v").to_zarr("in.zarr")
    return "in.zarr"


@pytest.mark.parametrize("transform", [TRANSFORM, ROTATED])
def test_an_output_that_rioxarray_reprojected_has_its_new_place(transform):
    run(geotiff("in.tif", DATA, transform=transform), "out.zarr", tw.ops.copy)
    moved = xarray.open_zarr("out.zarr", chunks=None).band_data.rio.reproject("EPSG:4326")
    moved.to_dataset().drop_encoding().to_zarr("moved.zarr")
    tw.export("moved.zarr", "out.tif")
    with rasterio.open("out.tif") as made:
        assert made.crs.to_epsg() == 4326
        np.testing.assert_allclose(made.transform[:6], moved.rio.transform()[:6])


def test_a_rotated_transform_follows_a_change_of_grid():
    source = as_zarr(geotiff("in.tif", DATA, transform=ROTATED, crs=SINUSOIDAL))
    run(source, "out.zarr", tw.ops.downsample(factor=(2, 4)))
    tw.export("out.zarr", "out.tif")
    expected = ROTATED * rasterio.Affine.scale(4, 2)
    assert xarray.open_zarr("out.zarr", decode_coords="all", chunks=None).v.rio.transform().almost_equals(expected)
    with rasterio.open("out.tif") as made:
        assert made.transform.almost_equals(expected)


def test_control_points_follow_a_change_of_grid_and_a_region():
    corners = [(0, 0, 10, 50), (0, 16, 11, 50), (12, 0, 10, 49)]
    points = [rasterio.control.GroundControlPoint(*corner) for corner in corners]
    run(as_zarr(geotiff("in.tif", DATA, transform=None, crs="EPSG:4326", gcps=points)), "out.zarr", tw.ops.downsample())
    tw.export("out.zarr", "out.tif", region="y=1:")
    with rasterio.open("out.tif") as made:
        points, crs = made.gcps
    assert [(p.row, p.col, p.x, p.y) for p in points] == [(-1, 0, 10, 50), (-1, 8, 11, 50), (5, 0, 10, 49)]
    assert crs.to_epsg() == 4326


def test_what_differs_by_band_comes_back():
    labels = {"scales": (0.5, 2), "offsets": (1, -1), "units": ("K", "m")}
    geotiff("in.tif", DATA, set=labels)
    run("in.tif", "stored.zarr", tw.ops.copy, stored_values=True)
    for source in ("stored.zarr", as_zarr("in.tif")):
        tw.export(source, "out.tif", region="band=1:", overwrite=True)
        assert_same(physical("out.tif"), physical("in.tif")[1:])
        with rasterio.open("out.tif") as made:
            assert (made.units, made.descriptions) == (("m",), (None,))


@pytest.mark.parametrize(("unit", "size"), [("m", 1), ("km", 1000)])
def test_a_grid_mapping_of_bare_parameters_and_axes_in_any_spelling(unit, size):
    mapping = {
        "grid_mapping_name": "lambert_conformal_conic",
        "standard_parallel": [25.0, 60.0],
        "longitude_of_central_meridian": -100.0,
        "latitude_of_projection_origin": 42.5,
    }
    coordinates = {
        "easting": ("easting", (500 + 1000 * np.arange(12)) / size, {"units": unit}),
        "northing": ("northing", (-500 - 1000 * np.arange(16)) / size, {"units": unit}),
        "lcc": ((), 0, mapping),
    }
    dataset = xarray.Dataset({"v": (("easting", "northing"), DATA[0], {"grid_mapping": "lcc"})}, coordinates)
    dataset.to_zarr("in.zarr")
    tw.export("in.zarr", "out.tif")
    with rasterio.open("out.tif") as made:
        assert_same(made.read(1), DATA[0].T)
        assert made.transform.almost_equals(rasterio.Affine.scale(1000, -1000))
        assert made.crs.to_dict().items() >= {"proj": "lcc", "lat_1": 25, "lon_0": -100, "units": "m"}.items()
