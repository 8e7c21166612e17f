"""Whole xarray datasets as sources, and --name. xarray says what they hold, and SciPy what the steps make of that."""

import contextlib
import shutil
import tracemalloc
import warnings

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import DATA, needs_data, noise, run, snapshot, write
from support.commands import invoke
from support.groups import image, opened, plate
from support.servers import Place, Website

import tilewright as tw
from tilewright.storage.stores.remote import staging
from tilewright.tasks.planning.datasets import planner as dataset_planner
from tilewright.tasks.planning.datasets.variable_options import _without_other_axes

GRID = ("time", "lat", "lon")
PROCESSED = ["sst", "depth"]
CARRIED = ["series", "zonal", "notes", "visited", "count", "time_bnds", "crs"]


def save(dataset, path, zarr_format=3, **options):
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(path, zarr_format=zarr_format, **{"consolidated": True} | options)
    return result(path)


def result(path, **options):
    """What xarray reads, less Tilewright's marks."""
    with warnings.catch_warnings(action="ignore"):
        found = xarray.open_zarr(path, chunks=None, **options).load()
    for each in (found, *found.variables.values()):
        each.attrs.pop("tilewright", None)
    return found


def ocean(path, zarr_format=3, **options):
    days = np.array(["2020-01-01", "2020-01-02", "2020-01-03", "2020-01-04"], "M8[ns]")
    made = xarray.Dataset(
        {
            "sst": (GRID, noise((4, 6, 8), "float32"), {"units": "K", "grid_mapping": "crs"}),
            "depth": (GRID[1:], noise((6, 8), "float64", 1)),
            "series": ("time", [1.5, np.nan, 3.0, 40.0], {"long_name": "An index"}),
            "zonal": (GRID[:2], noise((4, 6), "float32", 2)),
            "notes": ("time", np.array(["a", "", "é", "long text"], object)),
            "visited": (GRID[1:], days[noise((6, 8)) % 4]),
            "count": ((), 7),
            "time_bnds": (("time", "nv"), np.stack([days, days + np.timedelta64(1, "D")], 1)),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {
            "time": ("time", days, {"bounds": "time_bnds"}),
            "lat": np.arange(6.0),
            "lon": np.arange(8.0) * 2,
            "area": (GRID[1:], noise((6, 8), "float32", 3)),
        },
        {"title": "Ocean"},
    )
    encoding = {
        "sst": {"chunks": (1, 3, 4)},
        "depth": {"chunks": (3, 4)},
        "series": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -9, "chunks": (2,)},
        "time": {"units": "days since 2020-01-01"},
    }
    return save(made, path, zarr_format, encoding=encoding, **options)


def names(outcome):
    return [output.path.rpartition("/")[2] for output in outcome.outputs]


def refused(message, source, output, *steps, **options):
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, *(steps or [tw.ops.copy]), **options)
    assert snapshot(output) == before


@pytest.mark.parametrize("before", [2, 3])
@pytest.mark.parametrize("after", [2, 3])
def test_variables_on_the_grid_are_processed_and_the_others_carried(before, after, source, output, said):
    original = ocean(source, before)
    assert names(run(source, output, tw.ops.maximum(3), zarr_format=after)) == PROCESSED
    assert "processing sst, depth.\n  Carried over unchanged: count, notes, series, visited, zonal." in "\n".join(said)
    expected = original.copy(deep=True)
    expected["sst"].values = ndimage.maximum_filter(original["sst"], (1, 3, 3))
    expected["depth"].values = ndimage.maximum_filter(original["depth"], 3)
    for consolidated in (True, False):
        found = result(output, consolidated=consolidated)
        xarray.testing.assert_identical(found, expected)
        for name in CARRIED:
            keys = ("dtype", "scale_factor", "units", "chunks", *(["compressors"] if before == after else []))
            if name != "notes":
                assert [found[name].encoding.get(key) for key in keys] == [
                    original[name].encoding.get(key) for key in keys
                ]
    assert opened(output)["depth"].attrs["tilewright"]["state"] == "complete"
    assert run(source, output, tw.ops.maximum(3), zarr_format=after).objects.computed == 0
    assert tw.verify(output).state == "complete"


def test_a_step_that_works_pixel_by_pixel_takes_the_variables_on_the_grid(source, output):
    original = ocean(source)
    assert names(run(source, output, tw.ops.threshold(2))) == PROCESSED
    found = result(output)
    np.testing.assert_array_equal(found["depth"], original["depth"] > 2)
    xarray.testing.assert_identical(found[CARRIED], original[CARRIED])


def test_a_staggered_grid_is_the_datasets_too(source, output):
    axes = {"zeta": ("eta_rho", "xi_rho"), "u": ("eta_u", "xi_u"), "gauge": ("station", "sensor")}
    shapes = {"zeta": (6, 8), "u": (6, 7), "gauge": (3, 2)}
    save(xarray.Dataset({name: (axes[name], noise(shapes[name])) for name in axes}), source)
    assert names(run(source, output, tw.ops.maximum(3), dry_run=True)) == ["u", "zeta"]


def test_a_surface_is_on_a_volumes_grid_but_a_section_is_not(source, output):
    axes = {"volume": "zyx", "surface": "yx", "section": "zy"}
    save(xarray.Dataset({name: (tuple(each), noise((3,) * len(each))) for name, each in axes.items()}), source)
    assert names(run(source, output, tw.ops.maximum(3), dry_run=True)) == ["volume", "surface"]


@tw.task(halo=0, drop_axes="time")
def mean_over_time(tile):
    return tile.mean(axis=0)


def test_a_named_axis_chooses_the_variables_that_have_it(source, output):
    original = ocean(source)
    assert names(run(source, output, mean_over_time)) == ["sst", "zonal"]
    found = result(output)
    np.testing.assert_allclose(found["zonal"], original["zonal"].mean("time"), rtol=1e-5)
    np.testing.assert_allclose(found["sst"], original["sst"].mean("time"), rtol=1e-4)
    kept = ["depth", "series", "notes", "time_bnds"]
    xarray.testing.assert_identical(found[kept], original[kept])
    save(original[["depth", "visited", "count"]], static := source.with_name("static"))
    refused("No variable has the axes", static, output.with_name("none"), mean_over_time)


def test_copy_rechunks_every_variable_that_it_can(source, output):
    original = ocean(source)
    run(source, output, tw.ops.copy, chunks="4,2,8")
    xarray.testing.assert_identical(found := result(output), original)
    chunks = {name: found[name].encoding["chunks"] for name in ("sst", "depth", "series", "zonal", "visited")}
    assert chunks == {"sst": (4, 2, 8), "depth": (2, 8), "series": (4,), "zonal": (4, 2), "visited": (2, 8)}


def test_options_by_name_lose_only_the_axes_of_other_variables():
    known, axes = GRID, GRID[1:]
    assert _without_other_axes("time:-1,lat:32,typo:2", axes, known) == "lat:32,typo:2"
    assert _without_other_axes("time=0:2", axes, known) is None
    assert _without_other_axes({"time": 1, "lon": 2}, axes, known) == {"lon": 2}


@pytest.mark.parametrize("region", ["0:2,3:6", (slice(0, 2), slice(3, 6))])
def test_a_region_means_the_same_axes_in_every_variable(region, source, output):
    original = ocean(source)
    run(source, output, tw.ops.rescale(scale=2), region=region)
    found = result(output)
    np.testing.assert_array_equal(
        found["sst"], (2 * original["sst"]).where((found.lat >= 3) & (found.time < found.time[2]))
    )
    np.testing.assert_array_equal(found["depth"], (2 * original["depth"]).where(found.lat >= 3))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_what_does_not_fit_a_new_grid_is_left_out_by_name(zarr_format, source, output, said):
    original = ocean(source, zarr_format)
    run(source, output, tw.ops.downsample(2))
    assert "do not fit the new grid: area, visited, zonal." in "\n".join(said)
    found = result(output, decode_coords="all")
    expected = original[PROCESSED].drop_vars("area").coarsen(lat=2, lon=2).mean()
    xarray.testing.assert_allclose(
        found[PROCESSED].drop_vars(["crs", "time_bnds"], errors="ignore"), expected, atol=1e-4
    )
    assert set(opened(output).variables) == set(original.variables) - {"area", "visited", "zonal"}


def test_one_refused_variable_refuses_the_dataset_by_its_name(source, output):
    save(xarray.Dataset({"a": (GRID[1:], noise((4, 4))), "wave": (GRID[1:], noise((4, 4), "complex64"))}), source)
    refused(r"in.zarr/wave: median: it needs real values", source, output, tw.ops.median(3))
    refused("lies inside it", source, source / "out")
    refused("2 variables, and an OME-Zarr image holds one.*a, wave", source, output, pyramid=True)
    refused("2 variables, and --name names one.*a, wave", source, output, name="b")
    write(source / "plain", noise(3), 3)
    refused("plain does not name its dimensions", source, output)
    write(source / "plain", noise(3), 3, dimension_names=["lat"])
    refused("plain has length 3 along lat", source, output)
    (source / "plain/zarr.json").unlink()
    refused("plain is a member of its group, but has no array metadata", source, output)
    crossed = {"a": (("y", "x"), noise((4, 4))), "b": (("x", "y"), noise((4, 4)))}
    save(xarray.Dataset(crossed), other := source.with_name("crossed"))
    refused("would not agree along", other, output, tw.ops.downsample((4, 2)))
    refused("treat the axis x differently in a and b", other, output, tw.ops.maximum((1, 3)))


def test_a_variable_that_does_not_fit_the_memory_refuses_the_dataset(source, output):
    group = zarr.open_group(source)
    for name, chunks in {"fine": (64, 64), "coarse": (4096, 4096)}.items():
        group.create_array(name, shape=(4096, 4096), chunks=chunks, dtype="f8", dimension_names=("y", "x"))
    refused("in.zarr/coarse|out.zarr/coarse", source, output, memory="64MiB")


def test_a_large_carried_variable_is_a_job_of_its_own(source, output, monkeypatch):
    monkeypatch.setattr(dataset_planner, "LARGE_BYTES", 90)
    original = ocean(source, 2)
    assert names(run(source, output, tw.ops.uniform, zarr_format=3, chunks=2)) == [*PROCESSED, "visited", "zonal"]
    xarray.testing.assert_identical(result(output)[CARRIED], original[CARRIED])
    zarr.open_array(source / "zonal")[0, 0] = 5
    zarr.open_array(source / "series")[0] = 8
    assert run(source, output, tw.ops.uniform, zarr_format=3, chunks=2).objects.computed == 1
    xarray.testing.assert_identical(result(output)[CARRIED], result(source)[CARRIED])
    assert tw.verify(output).state == "complete"


def test_large_text_changes_its_format_in_bounded_memory(source, output):
    text = np.char.multiply(np.arange(2000).astype("U4"), 1000)  # 32 MB.
    made = xarray.Dataset({"a": (GRID[1:], noise((4, 4))), "text": ("line", text)})
    save(made, source, 2, encoding={"text": {"chunks": (50,)}})
    run(source / "a", output.with_name("imports"), tw.ops.copy)
    tracemalloc.start()
    try:
        run(source, output, tw.ops.copy, zarr_format=3)
        assert tracemalloc.get_traced_memory()[1] < text.nbytes / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result(output)["text"], text)


@tw.task(halo=0)
def fails_in_two_dimensions(tile):
    assert tile.ndim == 3
    return tile


def test_the_group_is_complete_only_when_all_of_it_is(source, output, fresh):
    original = ocean(source)
    with pytest.raises(tw.FailedError):
        run(source, output, fails_in_two_dimensions, check=False)
    assert [each.state for each in tw.status(output).outputs] == ["complete", "failed"]
    assert opened(output)["depth"].isnull().all()
    refused("unfinished output", output, fresh())
    refused("add --overwrite", source, output)

    plan = run(source, output, tw.ops.cast("float64"), overwrite=True, dry_run=True).plan
    assert str(output / "depth") in plan["deletes"]
    run(source, output, tw.ops.cast("float64"), overwrite=True)
    shutil.rmtree(output / "notes")
    assert "notes" in tw.status(output).error
    (output / "series/c/0").write_bytes(b"torn")
    with pytest.raises(tw.FailedError, match=r"notes, .*series"):
        tw.verify(output)
    shutil.rmtree(output / "depth")
    assert tw.status(output).state == "interrupted"
    refused("unfinished output of another job, since it lacks depth", output, fresh())
    assert run(source, output, tw.ops.cast("float64")).objects.computed == 4
    assert tw.verify(output).state == "complete"
    xarray.testing.assert_identical(result(output), original)
    invoke("report", output, "--to", page := output.with_name("report.html"))
    assert "depth" in page.read_text()


def test_a_copy_outlives_its_purged_source(source, output):
    original = ocean(source)
    run(source, output, tw.ops.threshold(0))
    shutil.rmtree(output / "depth")  # A job that has not begun asks for no consent of its own.
    (source / "series/c/0").unlink()
    with pytest.raises(tw.RefusedError, match="missing-source"):
        run(source, output, tw.ops.threshold(0))
    xarray.testing.assert_identical(result(output)["series"], original["series"])


def test_many_variables_are_all_listed_as_complete(source, output):
    original = save(xarray.Dataset({f"v{n}": (GRID[1:], noise((2, 2), seed=n)) for n in range(18)}), source, 2)
    for _ in range(2):
        run(source, output, tw.ops.copy)
        assert {each.attrs["tilewright"]["state"] for each in opened(output).values()} == {"complete"}
        zarr.open_group(source, use_consolidated=False).attrs["title"] = "New"
    xarray.testing.assert_equal(result(output), original)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_dataset_in_a_zip_or_on_a_web_server(zarr_format, source, tmp_path, fresh):
    original = ocean(source, zarr_format)
    ocean(tmp_path / "bare.zarr", zarr_format, consolidated=False)
    with contextlib.closing(Website(tmp_path)) as server:
        for place in (shutil.make_archive(tmp_path / "in", "zip", source), f"{server.url}/in.zarr"):
            run(place, output := fresh(), tw.ops.cast("float64"))
            xarray.testing.assert_identical(result(output), original)
        refused("no consolidated metadata", f"{server.url}/bare.zarr", fresh())


def test_a_dataset_in_a_bucket(s3, source, fresh, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.2)
    original = save(xarray.Dataset({"a": (GRID[1:], noise((2, 2))), "n": ("time", [1, 2])}, {"lat": [1, 2]}), source)
    there, output = Place(f"{s3.bucket()}/in.zarr").upload(source), Place(f"{s3.bucket()}/out.zarr")
    run(there.url, output.url, tw.ops.maximum(1))
    run(f"{output.url}/a", output.url, tw.ops.copy, name="b")
    assert names(tw.verify(output.url)) == ["a", "b"]
    xarray.testing.assert_identical(result(output.download(fresh())), original.assign(b=original["a"]))


@needs_data
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("store", ["pygeoapi/analysed_sst.zarr", "more/xcube/cube-level2.zarr"])
def test_public_datasets(store, zarr_format, output):
    run(DATA / store, output, tw.ops.copy, zarr_format=zarr_format, chunks=(32, 250, 500))
    xarray.testing.assert_identical(result(output), result(DATA / store, consolidated=False))


@needs_data
def test_a_zarr_3_dataset_that_names_its_dimensions_as_zarr_2_does(output, tmp_path):
    """xarray cannot open the source, so it reads the same data in the other format."""
    run(DATA / "more/pizzarr/bcsd_v3.zarr.zip/bcsd_v3.zarr", output, tw.ops.copy)
    shutil.unpack_archive(DATA / "more/pizzarr/bcsd_v2.zarr.zip", tmp_path)
    original = result(tmp_path / "bcsd_v2.zarr", consolidated=False, mask_and_scale=False)
    xarray.testing.assert_equal(result(output, mask_and_scale=False), original)


def test_a_store_with_one_variable_needs_no_name(source, output, fresh, tmp_path):
    original = ocean(tmp_path / "all.zarr")
    save(original[["sst", "time_bnds", "crs"]].assign_coords(level=[1, 2]), source)
    run(source / "sst", output, tw.ops.threshold(0))
    assert run(source, output, tw.ops.threshold(0)).objects.computed == 0
    assert list(result(output)["level"]) == [1, 2]

    @tw.task(halo=0)
    def keep(tile, where):
        return tile * where

    run(source, kept := fresh(), keep, inputs={"where": output}, mask=output)
    np.testing.assert_array_equal(result(kept)["sst"], original["sst"].clip(0))
    assert tw.stats(source, inline=True).statistics[0]["max"] == original["sst"].max()
    assert tw.measure(output, image=source, to=tmp_path / "table.csv", inline=True).table["rows"] == 1
    assert "is 4,6,8 float32" in invoke("doctor", source).stdout

    several = "7 variables, and one array is needed here.*count, depth, notes, series, sst"
    refused(several, source, fresh(), keep, inputs={"where": tmp_path / "all.zarr"})
    refused(several, source, fresh(), mask=tmp_path / "all.zarr")
    with pytest.raises(tw.RefusedError, match=several):
        tw.stats(tmp_path / "all.zarr", inline=True)
    with pytest.raises(tw.RefusedError, match=several):
        tw.export(tmp_path / "all.zarr", tmp_path / "all.ome.tif")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_name_names_a_variable(zarr_format, source, output):
    original = ocean(source, zarr_format)
    run(source / "sst", output, tw.ops.downsample(2), name="coarse")
    expected = original["sst"].drop_vars("area").coarsen(lat=2, lon=2).mean()
    xarray.testing.assert_allclose(opened(output)["coarse"], expected, atol=1e-4)
    for name in ("lat", "area", "crs", "time_bnds", "nv"):
        refused("a dimension or a coordinate", source / "sst", output.with_name("clash"), name=name)
    for name in ("", "a/b", "..", ".hidden", "__x", "zarr.json", "a\n", "x" * 300, 3):
        refused("--name cannot be", source / "sst", output.with_name("clash"), name=name)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("attributes", [{}, {"_FillValue": 2}])
def test_name_makes_a_dataset_of_any_array(zarr_format, attributes, source, output):
    write(source, data := noise((4, 6)) % 3, 2, zarr_format=zarr_format, attributes=attributes)
    run(source, output, tw.ops.copy, name="counts")
    found = opened(output)["counts"]
    assert found.dims == ("dim_0", "dim_1")
    np.testing.assert_array_equal(found, np.where(data == attributes.get("_FillValue"), np.nan, data))
    assert run(source, output, tw.ops.copy, name="counts").objects.computed == 0


def test_name_replaces_a_geotiffs_band_data(tmp_path, output):
    rasterio = pytest.importorskip("rasterio")
    place = {"crs": "EPSG:3857", "transform": rasterio.Affine(2, 0, 10, 0, -2, 50)}
    with rasterio.open(path := tmp_path / "in.tif", "w", "GTiff", 6, 4, 1, dtype="uint16", **place) as file:
        file.write(data := noise((4, 6)), 1)
    run(path, output, tw.ops.copy, name="height")
    np.testing.assert_array_equal(opened(output)["height"].squeeze(), data)
    assert opened(output)["x"][0] == 11
    refused("a dimension or a coordinate", path, output.with_name("clash"), name="x")


def test_name_names_an_image(source, output, fresh):
    image(source)
    run(source, output, tw.ops.copy, name="Nuclei")
    run(source / "s0", wrapped := fresh(), tw.ops.copy, name="Nuclei", pyramid=1)
    for path in (output, wrapped):
        assert zarr.open_group(path).attrs["multiscales"][0]["name"] == "Nuclei"
    run(source / "s0", level := fresh(), tw.ops.copy, name="nuclei")
    np.testing.assert_array_equal(opened(level)["nuclei"], zarr.open_array(source / "s0"))
    plate(wells := fresh())
    refused("2 images, and --name names one", wells, fresh(), name="Nuclei")


@pytest.mark.parametrize(("zarr_format", "overwrite"), [(2, False), (3, True)])
def test_a_second_name_is_added_and_loses_nothing(zarr_format, overwrite, source, output):
    original = ocean(source, zarr_format)
    run(source / "depth", output, tw.ops.copy)
    run(source / "sst", output, tw.ops.copy, name="heat", overwrite=overwrite)
    run(output / "heat", output, tw.ops.threshold(0), name="warm", overwrite=overwrite)
    expected = original[["depth", "sst", "time_bnds", "crs"]].rename(sst="heat")
    for consolidated in (True, False):
        found = result(output, consolidated=consolidated)
        xarray.testing.assert_identical(found.drop_vars("warm"), expected)
        np.testing.assert_array_equal(found["warm"], original["sst"] > 0)
    assert names(tw.verify(output)) == ["depth", "heat", "warm"]
    assert run(source / "sst", output, tw.ops.copy, name="heat").objects.computed == 0

    options = {"name": "more", "overwrite": overwrite}
    refused("would have length 3", source / "sst", output, tw.ops.downsample(2), **options)
    refused("Add --zarr-format", source / "sst", output, zarr_format=5 - zarr_format, **options)
    refused("has that name", source / "depth", output, name="time", overwrite=overwrite)
    save(original[["sst"]].assign_coords(lat=-original.lat), flipped := source.with_name("flipped"), zarr_format)
    refused("coordinate lat differs", flipped / "sst", output, **options)

    refused("add --overwrite", output / "heat", output, tw.ops.threshold(9), name="warm")
    run(output / "heat", output, tw.ops.threshold(9), name="warm", overwrite=True)
    run(source / "depth", output, tw.ops.rescale(scale=2), overwrite=True)
    found = result(output)
    xarray.testing.assert_identical(found["heat"], expected["heat"])
    np.testing.assert_array_equal(found["warm"], original["sst"] > 9)
    assert names(tw.verify(output)) == ["depth", "heat", "warm"]


@pytest.mark.parametrize("size", [(1, 3, 5), {"time": 1, "lat": 3, "lon": 5}], ids=["by position", "by name"])
def test_a_variable_need_not_have_an_axis_that_the_steps_leave_alone(size, source, output, fresh):
    original = ocean(source)
    assert names(run(source, output, tw.ops.maximum(size))) == PROCESSED
    np.testing.assert_array_equal(result(output)["depth"], ndimage.maximum_filter(original["depth"], (3, 5)))
    assert names(run(source, fresh(), tw.ops.maximum((3, 3, 3)), dry_run=True)) == ["sst"]


def test_a_staggered_surface_takes_the_values_of_its_axes(source, output):
    made = {"temp": (("time", "eta_rho", "xi_rho"), noise((2, 6, 8))), "ubar": (("eta_u", "xi_u"), noise((6, 7)))}
    original = save(xarray.Dataset(made), source)
    run(source, output, tw.ops.maximum((1, 1, 3)))
    np.testing.assert_array_equal(result(output)["ubar"], ndimage.maximum_filter(original["ubar"], (1, 3)))


def test_false_and_a_complex_zero_are_not_missing_in_zarr_2(source, output, fresh):
    sea = noise((4, 4)) % 2 == 0
    variables = {"sea": (GRID[1:], sea), "wave": (GRID[1:], sea * 1j), "height": (GRID[1:], sea * 2.0)}
    original = save(xarray.Dataset(variables, {"coast": ("lat", sea[0] != sea[0, 0])}), source)
    run(source, output, tw.ops.copy, zarr_format=2)
    xarray.testing.assert_identical(result(output), original)
    run(output / "height", mask := fresh(), tw.ops.cast("bool"))
    np.testing.assert_array_equal(result(mask)["height"], sea, strict=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_missing_duration_is_a_gap(dtype, zarr_format, source, output):
    ages = np.array([[4, 4, "NaT", 4]], "m8[D]").astype("m8[ns]")
    save(xarray.Dataset({"age": (GRID[1:], ages)}), source, zarr_format)
    run(source, output, tw.ops.maximum(3), tw.ops.minimum(3, dtype=dtype))
    np.testing.assert_array_equal(result(output)["age"], ages)


@pytest.mark.parametrize(("before", "after"), [([340, 350, 0, 10], [345, 5]), ([160, 170, -180, -170], [165, -175])])
def test_a_longitude_that_jumps_follows_the_new_grid(before, after, source, output):
    save(xarray.Dataset({"a": (GRID[1:], noise((2, 4)))}, {"lon": before}), source)
    run(source, output, tw.ops.downsample(2))
    assert result(output)["lon"].values.tolist() == after
