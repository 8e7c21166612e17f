"""GeoTIFFs with tasks, masks, further inputs and one another, compared with what GDAL reads."""

import os

import numpy as np
import pytest
import xarray
from support import assert_same, noise, read, run
from support.rasters import TRANSFORM, gaps, geotiff, physical

import tilewright as tw
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import source_at
from tilewright.tasks.planning.array_pairs import array_pairs
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.planner import Planner

rasterio = pytest.importorskip("rasterio")

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

SHAPE = (16, 24)
CORNER = np.pad(np.ones((8, 8), bool), ((0, 8), (0, 16)))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@tw.task(halo=0, dtype="float64", drop_axes="band")
def ndvi(tile):
    red, nir = tile[:2].astype("float64")
    return (nir - red) / np.maximum(nir + red, 1)


@tw.task(halo=0)
def add(tile, more):
    return tile + more


@pytest.mark.parametrize("kind", ["alpha", "mask", "nodata", "scales"])
def test_an_index_of_bands_is_missing_where_a_band_is(kind):
    data, valid = noise((4, *SHAPE), "uint8") | 1, gaps(SHAPE)
    data[3 if kind == "alpha" else 0] *= valid
    options = {
        "alpha": {"photometric": "rgb", "alpha": "yes"},
        "mask": {"mask": valid, "photometric": "minisblack"},
        "nodata": {"nodata": 0, "photometric": "minisblack"},
        "scales": {"nodata": 0, "photometric": "minisblack", "set": {"scales": (1, 2, 3, 4)}},
    }
    run(geotiff("in.tif", data, **options[kind]), "out.zarr", ndvi, name="ndvi")
    tw.export("out.zarr", "out.tif")
    red, nir = physical("in.tif")[:2]
    assert_same(physical("out.tif")[0], (nir - red) / (nir + red))


def test_masks_and_scales_by_band_count_for_statistics_and_zones():
    data = np.full((2, *SHAPE), 997, "uint16")
    data[:, :8, :8] = 1
    geotiff("in.tif", data, mask=~CORNER, set={"scales": (0.01, 0.5), "offsets": (-2.97, -1.5)})
    assert [band["mean"] for band in tw.stats("in.tif", inline=True).statistics] == pytest.approx([7, 497])
    zones = np.full((1, *SHAPE), 255, "uint8")
    zones[:, :12] = 3
    tw.measure(geotiff("zones.tif", zones, nodata=255), "in.tif", to="zones.csv", inline=True)
    row = np.genfromtxt("zones.csv", delimiter=",", names=True)
    assert [row[name] for name in ("label", "mean_intensity_0", "mean_intensity_1")] == pytest.approx([3, 7, 497])


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.where(CORNER, 1, 255).astype("uint8"), {"nodata": 255}),
        (np.where(CORNER, 1, -9999).astype("float32"), {"nodata": -9999}),
        (np.ones(SHAPE, "uint8"), {"mask": CORNER}),
        (np.where(CORNER, 0, 30).astype("uint8"), {"set": {"scales": [0.1], "offsets": [-3]}}),
    ],
)
def test_a_mask_selects_nothing_where_it_is_missing_or_stands_for_zero(values, options):
    geotiff("in.tif", data := noise((1, *SHAPE)) | 1)
    run("in.tif", "out.zarr", tw.ops.copy, mask=geotiff("mask.tif", values[None], **options), chunks=8)
    assert_same(read("out.zarr/band_data"), data[0] * CORNER)


def test_in_format_1_a_masks_no_data_value_selects():
    geotiff("mask.tif", np.where(CORNER, 1, 255).astype("uint8")[None], nodata=255)
    (pair,) = array_pairs("mask.tif", "out.zarr", reading=Reading(format_1=True))
    (stage,) = Planner([tw.ops.copy], with_defaults({"chunks": 8})).plan(pair, {}, "mask.tif")[0].stages
    assert not stage.selection.outside(stage.target.layout, lambda: None).any()


@pytest.mark.parametrize(("length", "factor", "is_placed"), [(1500, 64, True), (1500, 64, False), (1000, 128, True)])
def test_a_binned_mask_selects_all_that_it_covers(length, factor, is_placed):
    geotiff("in.tif", np.ones((1, 1, length), "uint8"))
    values = np.zeros((1, 1, -(-length // factor)), "uint8")
    values[..., -2] = 1
    place = {"transform": TRANSFORM * TRANSFORM.scale(factor, 1)} if is_placed else {"transform": None, "crs": None}
    run("in.tif", "out.zarr", tw.ops.copy, mask=geotiff("mask.tif", values, **place), chunks=(1, 4))
    covered, result = values.repeat(factor)[:length] > 0, read("out.zarr/band_data")[0]
    assert result[covered].all() and result.sum() < 2.5 * factor


def test_a_mask_of_one_band_serves_a_task_that_drops_the_bands():
    geotiff("in.tif", noise((2, *SHAPE)))
    xarray.Dataset({"v": (("band", "y", "x"), CORNER[None])}).to_zarr("mask.zarr")
    run("in.tif", "out.zarr", ndvi, mask="mask.zarr", chunks=8)
    assert_same(np.isfinite(read("out.zarr/band_data")), CORNER)


def test_control_points_must_agree_with_the_sources_grid():
    def placed(name, pixels, shift=0, crs="EPSG:32618"):
        points = [rasterio.control.GroundControlPoint(r, c, *TRANSFORM * (c + shift, r)) for r, c in pixels]
        return geotiff(name, noise((1, *SHAPE)), transform=None, gcps=points, crs=crs)

    corners, inner = [(0, 0), (0, 24), (16, 0)], [(1, 1), (1, 20), (12, 1)]
    for number, source in enumerate([geotiff("plain.tif", noise((1, *SHAPE))), placed("corners.tif", corners)]):
        with pytest.raises(tw.RefusedError, match="control points"):
            run(source, "refused.zarr", add, inputs={"more": placed("far.tif", inner, shift=5)})
        with pytest.raises(tw.RefusedError, match="Its CRS is EPSG:32619"):
            run(source, "refused.zarr", add, inputs={"more": placed("zone.tif", corners, crs="EPSG:32619")})
        run(source, f"out{number}.zarr", add, inputs={"more": placed("near.tif", inner)})


def write_days(changed=None, **place):
    os.makedirs("days", exist_ok=True)
    data = np.broadcast_to(np.array([10, 90, 10], "uint8")[:, None, None], (3, *SHAPE))
    for day, values in enumerate(data):
        geotiff(f"days/day{day}.tif", values[None], **(place if day == changed else {}))
    return data


def test_a_stack_keeps_its_place_and_its_rasters_apart():
    data = write_days(1, transform=TRANSFORM * TRANSFORM.translation(1e-6, 0))
    run("days", "out.zarr", tw.ops.gaussian(sigma=1))
    tw.export("out.zarr", "out.tif")
    with rasterio.open("out.tif") as made:
        assert_same(made.read(), data)
        assert (made.crs.to_epsg(), made.transform) == (32618, TRANSFORM)


@pytest.mark.parametrize("place", [{"crs": "EPSG:32619"}, {"transform": TRANSFORM * TRANSFORM.translation(1, 0)}])
@pytest.mark.parametrize(("day", "error"), [(1, tw.FailedError), (2, tw.RefusedError)])
def test_rasters_on_different_grids_make_no_stack(day, error, place):
    write_days(day, **place)
    with pytest.raises(error, match=rf"day{day}\.tif and day0\.tif have different .*gdalwarp"):
        run("days", "out.zarr", tw.ops.copy)
    released = read_metadata(source_at("days", Reading(format_1=True)))
    assert (released.names, released.attributes) == (("z", "y", "x"), {})


def test_the_classes_of_a_stack_with_palettes_are_not_averaged():
    os.mkdir("years")
    for year in range(2):
        classes = np.where(gaps((1, *SHAPE), year), 10, 90).astype("uint8")
        geotiff(f"years/t{year}.tif", classes, set={"colormap": {10: (255, 0, 0, 255), 90: (0, 128, 0, 255)}})
    run("years", "out.zarr", tw.ops.copy, pyramid=1)
    assert set(np.unique(read("out.zarr/1"))) == {10, 90}


@pytest.mark.parametrize(
    ("bands", "dtype", "nodata", "codec"), [(3, "uint16", None, "NONE"), (1, "int16", 7, "GZIP"), (1, "f4", 7, "NONE")]
)
def test_gdals_zarr_3_means_what_its_geotiff_does(bands, dtype, nodata, codec):
    geotiff("in.tif", (noise((bands, *SHAPE)) % 9).astype(dtype), nodata=nodata)
    pytest.importorskip("rasterio.shutil").copy("in.tif", "in.zarr", driver="Zarr", FORMAT="ZARR_V3", COMPRESS=codec)
    run("in.zarr", "out.zarr", tw.ops.copy)
    assert list(xarray.open_zarr("out.zarr", chunks=None).data_vars) == ["in"]
    tw.export("out.zarr", "out.tif")
    assert_same(physical("out.tif"), physical("in.tif"))
    with rasterio.open("out.tif") as made:
        assert (made.crs.to_epsg(), made.transform) == (32618, TRANSFORM)


def test_free_form_metadata_comes_back_without_what_a_step_made_untrue():
    geotiff("in.tif", noise((2, *SHAPE)), tags={"SENSING_TIME": "2020-05-01", "TIFFTAG_COPYRIGHT": "A & B"})
    with rasterio.open("in.tif", "r+") as raster:
        raster.update_tags(2, WAVELENGTH="842", STATISTICS_MEAN="5")
    run("in.tif", "out.zarr", tw.ops.median(size=3))
    tw.export("out.zarr", "out.tif", region="band=1:")
    with rasterio.open("out.tif") as made:
        assert made.tags().items() >= {"SENSING_TIME": "2020-05-01", "TIFFTAG_COPYRIGHT": "A & B"}.items()
        assert made.tags(1) == {"WAVELENGTH": "842"}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("steps", "same"),
    [
        ([tw.ops.select(y=5)], lambda scene: scene.isel(y=5)),
        ([tw.ops.select(band=1, y="12:2:-3", x=7)], lambda scene: scene.isel(band=1, y=slice(12, 2, -3), x=7)),
        ([tw.ops.select(y=5, x=7)], lambda scene: scene.isel(y=5, x=7)),
        ([tw.ops.downsample(factor=2), tw.ops.reduce(axis="y")], lambda scene: scene.coarsen(x=2).mean().mean("y")),
    ],
)
def test_a_transect_keeps_its_map_coordinates(steps, same, zarr_format):
    rioxarray = pytest.importorskip("rioxarray")
    run(geotiff("in.tif", noise((2, *SHAPE), "uint8").astype("f4")), "out.zarr", *steps, zarr_format=zarr_format)
    with rioxarray.open_rasterio("in.tif") as scene:
        expected = same(scene).drop_vars("band")
        xarray.testing.assert_allclose(xarray.open_zarr("out.zarr", chunks=None)["band_data"], expected)
