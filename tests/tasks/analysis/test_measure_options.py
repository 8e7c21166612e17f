"""The statistics, units and background of `measure`, and tables that are too large to merge at once."""

import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import xarray
from skimage.measure import regionprops_table
from support import noise, run, snapshot, write
from support.commands import invoke

import tilewright as tw
from tilewright.storage.locations import store_at
from tilewright.storage.outputs.files import table_sorting
from tilewright.tasks.analysis import blocks, measuring

ALL = "mean,min,max,sum,std"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(blocks, "_MERGE_BUFFER_ELEMENTS", 200)
    monkeypatch.setattr(table_sorting, "_RUN_BYTES", 8000)
    monkeypatch.setattr(table_sorting, "_MAX_OPEN_PAGES", 3)


def measured(*arrays, **options):
    tw.measure(*arrays, to="t.parquet", inline=True, overwrite=True, **options)
    return pyarrow.parquet.read_table("t.parquet").to_pydict()


@pytest.mark.parametrize("seed", range(6))
def test_statistics_agree_with_scikit_image_whether_merged_or_sorted(seed, request, monkeypatch):
    if seed % 3:
        request.getfixturevalue("little_memory")
    monkeypatch.setattr(measuring, "_SLAB_LENGTH", 2 + seed % 2)
    labels = np.random.default_rng(seed).integers(0, 90, (5, 6, 9)[seed % 2 :]).repeat(3, -1).astype("u4") * 7
    image = noise((*labels.shape, 3), ["u2", "f8", "i1"][seed // 2], seed)
    image += 10**9 if image.dtype.kind == "f" else 0  # Sums of squares would cancel.
    write("labels", labels, 4)
    write("image", image, (*(5,) * labels.ndim, 1))
    found = measured("labels", "image", stats=ALL)
    names = [
        "label",
        "num_pixels",
        "bbox",
        "centroid",
        *(f"intensity_{name}" for name in ("mean", "min", "max", "std")),
    ]
    expected = regionprops_table(labels, image, names)
    for channel in range(3):
        assert found.pop(f"valid_pixels_{channel}") == found["size"]
        sums = expected[f"intensity_mean-{channel}"] * expected["num_pixels"]
        np.testing.assert_allclose(found.pop(f"sum_intensity_{channel}"), sums, rtol=1e-12, atol=1e-9)
    for (name, ours), theirs in zip(found.items(), expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-6 if "std" in name else 1e-12, err_msg=name)


@pytest.mark.parametrize(("dtype", "large", "no_value"), [("i8", 2**62 + 1, None), ("f4", 8, np.nan)])
def test_missing_pixels_count_for_nothing(dtype, large, no_value):
    write("labels", np.uint8([1, 1, 1, 2, 2, 3]), 2)
    write("image", np.array([-1, 2, 4, -1, -1, large], dtype), 2, attributes={"nodata": -1})
    found = measured("labels", "image", stats=["max", "std", "sum"])
    expected = {"max_intensity": [4, no_value, large], "std_intensity": [1, np.nan, 0]}
    expected |= {"sum_intensity": [6, 0, float(large)], "valid_pixels": [2, 0, 1]}
    np.testing.assert_equal(list(found.items())[5:], list(expected.items()))


@pytest.mark.parametrize(
    ("background", "nodata", "sizes"),
    [
        ("none", None, {-1: 1, 0: 4, 5: 3}),
        (-1, None, {0: 4, 5: 3}),
        (None, 5, {-1: 1, 0: 4}),
        (5, 0, {-1: 1, 0: 4}),
        (0, 5, {-1: 1}),
    ],
)
def test_zones_may_be_numbered_from_zero(background, nodata, sizes):
    attributes = {} if nodata is None else {"nodata": nodata}
    write("zones", np.int8([0, 0, 0, -1, 5, 5, 5, 0]), 2, attributes=attributes)  # The first chunk is absent.
    found = measured("zones", background=background)
    assert dict(zip(found["label"], found["size"], strict=True)) == sizes


def test_physical_units_agree_with_scikit_image():
    write("plain", labels := noise((4, 6, 8), "u1") // 64, 3)
    run("plain", "image.ome.zarr", tw.ops.copy, pixel_size="z:2000nm,y:0.5um,x:0.25um")
    expected = regionprops_table(labels, properties=["area", "centroid", "num_pixels"], spacing=(2, 0.5, 0.25))
    for arrays, sizes in [(["image.ome.zarr"], None), (["plain", "image.ome.zarr"], None), (["plain"], "2,.5,.25um")]:
        found = measured(*arrays, units="physical", pixel_size=sizes)
        ours = [found["volume"], *(found[name] for name in found if "centroid" in name), found["size"]]
        np.testing.assert_allclose(ours, list(expected.values()), rtol=1e-12)
    assert "volume µm^3" in invoke("measure", "image.ome.zarr", "--units", "physical", "--inline").stdout


@pytest.mark.parametrize("angle", [0, 30])
def test_zones_of_a_raster_are_measured_on_the_map(angle):
    rasterio = pytest.importorskip("rasterio")
    transform = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000) @ rasterio.Affine.rotation(angle)
    profile = {"width": 3, "height": 2, "count": 1, "dtype": "uint8", "crs": "EPSG:32633", "transform": transform}
    with rasterio.open("zones.tif", "w", "GTiff", **profile) as file:
        file.write(np.uint8([[[0, 1, 1], [0, 1, 1]]]))
    found = measured("zones.tif", units="physical")
    np.testing.assert_allclose([*found["centroid_x"], *found["centroid_y"]], transform @ (2, 1), rtol=1e-14)
    assert found["area"] == pytest.approx([400])


def test_degrees_give_no_area_and_uneven_coordinates_are_refused():
    def store(latitudes):
        coordinates = {"lat": ("lat", latitudes, {"units": "degrees_north"}), "lon": [5.0, 6.0]}
        zones = xarray.DataArray(np.ones((3, 2), "u1"), coordinates, ["lat", "lon"])
        zones.to_dataset(name="zones").to_zarr("zones.zarr", mode="w", consolidated=False)

    store([50.0, 49.5, 49.0])
    found = measured("zones.zarr", units="physical")
    assert (found["centroid_lat"], found["centroid_lon"], "area" in found) == ([49.5], [5.5], False)
    store([50.0, 49.5, 40.0])
    with pytest.raises(tw.RefusedError, match="not evenly spaced"):
        measured("zones.zarr", units="physical")


def test_other_sums_make_another_job_and_other_columns_do_not():
    write("labels", noise((8, 8), "u1") // 64, 4)
    measured("labels", "labels")
    again = tw.measure("labels", "labels", to="t.parquet", stats="sum", units="physical", pixel_size=2, inline=True)
    assert again.objects.computed == 0
    assert {"area", "sum_intensity"} < set(pyarrow.parquet.read_table("t.parquet").column_names)
    for options in ({"stats": "std"}, {"background": None}):
        with pytest.raises(tw.RefusedError, match="holds a different job"):
            tw.measure("labels", "labels", to="t.parquet", inline=True, **options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--stats mean", "--stats is for the image"),
        ("labels --stats median", "--stats cannot be 'median'"),
        ("--background -1", "labels of uint8 cannot be"),
        ("--background 0.5", "whole number"),
        ("--units physical", "Add --pixel-size"),
        ("--units um", "--units cannot be 'um'"),
        ("--pixel-size 2um", "Add --units physical"),
    ],
)
def test_refusals(words, message, tmp_path):
    write("labels", np.ones((4, 4), "u1"), 2)
    before = snapshot(tmp_path)
    assert message in invoke("measure", "labels", *words.split(), "--inline", status=2).stderr
    assert snapshot(tmp_path) == before


def test_memory_does_not_follow_the_objects(monkeypatch):
    monkeypatch.setattr(blocks, "_MERGE_BUFFER_ELEMENTS", 20_000)
    monkeypatch.setattr(table_sorting, "_RUN_BYTES", 1 << 19)
    monkeypatch.setattr(table_sorting, "_MAX_OPEN_PAGES", 8)
    write("few", np.ones((2, 2), "u4"), 1)
    measured("few")  # Imports would count.
    write("labels", np.random.default_rng(0).permutation(1 << 18).reshape(512, 512).astype("u4") + 1, 32)
    tracemalloc.start()
    try:
        tw.measure("labels", to="many.parquet", inline=True, device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    table = pyarrow.parquet.read_table("many.parquet")
    np.testing.assert_array_equal(table["label"], np.arange(1 << 18) + 1)
    assert peak < table.nbytes / 2


def test_a_table_that_vanishes_while_the_file_is_written_fails_the_run(little_memory, monkeypatch):
    write("labels", np.arange(1, 257, dtype="u2").reshape(16, 16), 4)
    original = measuring.block_tables

    def after_a_loss(*arguments):
        Path("t.parquet.checkpoint/.tilewright/work/measure/c/1/1").unlink()
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(tw.FailedError, match="Something changed"):
        patch.setattr(measuring, "block_tables", after_a_loss)
        measured("labels")
    assert not Path("t.parquet").exists()
    assert measured("labels")["label"] == list(range(1, 257))


def test_rows_are_sorted_in_a_bucket_too(little_memory, s3):
    bucket = s3.bucket()
    write("labels", np.random.default_rng(0).permutation(256).reshape(16, 16).astype("u2"), 8)
    for file in ("t.csv", f"{bucket}/t.csv"):
        tw.measure("labels", to=file, inline=True)
    assert store_at(bucket).get("t.csv") == Path("t.csv").read_bytes()
    assert any("/sorting/" in request.path for request in s3.log)
    assert "sorting" not in store_at(f"{bucket}/t.csv.checkpoint/.tilewright").names()
