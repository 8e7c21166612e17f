"""`reduce` against NumPy and xarray, in one pass and in several."""

import warnings

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, write
from support.commands import invoke
from support.cubes import (
    climate,
    computed,
    open_dataset,
    random_layout,
    random_shape,
    stage_count,
    with_gaps,
    write_randomly,
)

import tilewright as tw
from tilewright.ops import maximum, reduce, select

pytestmark = pytest.mark.filterwarnings("ignore:.*Consolidated metadata")

METHODS = ["mean", "sum", "min", "max", "std", "count"]


def by_numpy(data, axes, method):
    count = (~np.isnan(data)).sum(axes)
    with warnings.catch_warnings(action="ignore"):
        return count if method == "count" else np.where(count, getattr(np, f"nan{method}")(data, axes), np.nan)


@pytest.fixture
def small_reads(monkeypatch):
    """Makes even a small array take several passes."""
    return lambda: monkeypatch.setattr("tilewright.tasks.passes.folding._MAX_READ_BYTES", 2048)


@pytest.mark.parametrize("seed", range(18))
def test_it_equals_numpy_and_no_layout_changes_a_bit(seed, source, output, fresh, small_reads):
    random, method = np.random.default_rng(seed), METHODS[seed % 6]
    data = 1e6 + noise(random_shape(random, 3, 9, 23), "float64", seed)
    axes = tuple(random.choice(3, random.integers(1, 3), replace=False).tolist())
    if has_gaps := seed >= 6:
        data = with_gaps(random, data, 0.2 if seed < 12 else 0.9)
    fill = {"fill_value": np.nan if has_gaps else 0}
    write_randomly(random, source, data, **fill)
    expected = by_numpy(data, axes, method)
    run(source, output, reduce(axes, method), **random_layout(random, expected.shape))
    np.testing.assert_allclose(read(output), expected, rtol=1e-10 if method == "std" else 1e-14)
    small_reads()
    write(other := fresh(), data, random_shape(random, 3, 3, 7), **fill)
    result = run(other, in_passes := fresh(), reduce(axes, method), **random_layout(random, expected.shape))
    assert stage_count(result) > 1
    assert_same(read(in_passes), read(output))


@pytest.mark.parametrize(
    ("dtype", "method", "result"),
    [("uint16", "mean", "float32"), ("uint16", "sum", "float64"), ("int64", "max", "int64"), ("bool", "min", "bool")],
)
def test_integers_neither_overflow_nor_round(dtype, method, result, source, output, small_reads):
    small_reads()
    write(source, data := noise((600, 8), dtype), (64, 8))
    run(source, output, reduce(0, method))
    assert_same(read(output), getattr(data, method)(0).astype(result))


def test_a_sentinel_is_left_out(source, fresh):
    write(source, np.array([[-9, 1, 4], [-9, -9, 2]], "int16"), 1, attributes={"_FillValue": -9})
    expected = {"min": [-9, 1, 2], "mean": [np.nan, 1, 3], "count": [0, 1, 2], "sum": [np.nan, 1, 6]}
    for method, values in expected.items():
        run(source, output := fresh(), reduce(0, method))
        np.testing.assert_array_equal(read(output), values)
    run(source, output := fresh(), reduce(0, "std", ddof=1))
    np.testing.assert_allclose(read(output), [np.nan, np.nan, 2**0.5], rtol=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_packed_dataset_equals_xarray(method, zarr_format, source, output):
    climate().to_zarr(source, zarr_format=zarr_format)
    invoke("run", source, output, "reduce", "axis=time", f"method={method}", "--inline")
    before, after = open_dataset(source), open_dataset(output)
    for name in ("sst", "wind"):
        expected = getattr(before[name], method)("time", **{"min_count": 1} if method == "sum" else {})
        xarray.testing.assert_allclose(after[name], expected)
    xarray.testing.assert_equal(after["depth"], before["depth"])
    assert after["sst"].attrs.get("units") == ("K" if method in ("mean", "min", "max") else None)


@tw.task(halo=0)
def weighted(tile, weights):
    return tile * weights


def test_a_chain_equals_separate_jobs(source, output, fresh, small_reads):
    write(source, noise((40, 6, 10, 10), "float32"), (2, 3, 5, 10))
    write(weights := fresh(), noise((10, 10), "float32", 1), 5)
    steps = select("3:37"), weighted, maximum(3), reduce(1, "max"), reduce(0), maximum(3, mode="wrap"), weighted
    last = source
    for step in steps:
        run(last, last := fresh(), step, inputs={"weights": weights} if step is weighted else None)
    small_reads()
    assert stage_count(run(source, output, *steps, inputs={"weights": weights})) > 2
    assert_same(read(output), read(last))


def test_an_edit_recomputes_its_column_after_the_partial_results_are_gone(source, output, small_reads):
    small_reads()
    array = write(source, noise((64, 16, 16)), (2, 8, 8))
    first = run(source, output, reduce(0, "max"))
    assert not (output / ".tilewright/temporary").exists()
    assert tw.verify(output).state == "complete"
    assert run(source, output, reduce(0, "max"), memory="64MiB").objects.computed == 0
    array[5, 0, 0] = 65535
    again = run(source, output, reduce(0, "max"))
    assert (computed(again), 4 * again.objects.computed) == (1, first.objects.computed)
    assert_same(read(output), array[...].max(0))
    (output / "c/1/1").unlink()
    assert 4 * run(source, output, reduce(0, "max")).objects.computed == first.objects.computed
    assert_same(read(output), array[...].max(0))
    for file in (source / "c").glob("*/*/*"):
        file.touch()
    assert run(source, output, reduce(0, "max")).objects.computed == 0
    (source / "c/3/0/0").unlink()
    with pytest.raises(tw.RefusedError, match="missing-source"):
        run(source, output, reduce(0, "max"))


def test_a_region_limits_every_pass(source, output, small_reads):
    small_reads()
    write(source, data := noise((64, 16, 16)), (2, 8, 8))
    for file in (source / "c").glob("*/1/*"):
        file.write_bytes(b"not a chunk")
    run(source, output, reduce(0, "max"), region=":,:8")
    assert_same(read(output)[:8], data.max(0)[:8])
    assert not read(output)[8:].any()


def test_a_projection_may_be_labelled_and_be_an_image(source, tmp_path, small_reads):
    small_reads()
    write(source, data := noise((40, 16, 16, 2), "uint8") == 0, (4, 8, 8, 2), dimension_names="zyxc")
    run(source, image := tmp_path / "a.ome.zarr", reduce("z", "max"), select(c=0), tw.ops.label, pyramid=1)
    assert_same(read(image / "0"), ndimage.label(data.max(0)[..., 0])[0].astype("uint32"))
    run(source, image := tmp_path / "b.ome.zarr", reduce("z", "max"), tile=(8, 8, 2))
    invoke("report", image, "--to", tmp_path / "report.html")
    assert_same(read(image / "0"), np.moveaxis(data.max(0), -1, 0))
    assert [axis["name"] for axis in zarr.open_group(image).attrs["ome"]["multiscales"][0]["axes"]] == list("cyx")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (reduce((0, 1)), "would leave no axis"),
        (reduce("time"), "axis is 'time', but the array's axes are y, x"),
        (reduce(0, "median"), "method cannot be 'median'"),
        (reduce(0, ddof=1), "ddof is for method=std"),
        (reduce, "needs a value for axis"),
    ],
)
def test_bad_parameters_are_refused(step, message, source, output):
    write(source, noise((4, 4)), 2, dimension_names="yx")
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step)


def test_a_mean_over_an_area_carries_a_static_map_over(source, output):
    climate().to_zarr(source)
    run(source, output, reduce(("lat", "lon")))
    given, result = open_dataset(source), open_dataset(output)
    xarray.testing.assert_allclose(result[["sst", "wind"]], given[["sst", "wind"]].mean(("lat", "lon")))
    xarray.testing.assert_equal(result["depth"], given["depth"])


def test_cell_methods_name_each_reduction(source, output):
    dataset = climate()
    dataset["sst"].attrs["cell_methods"] = "time: maximum"
    dataset.to_zarr(source)
    run(source / "sst", output, reduce("time"), reduce("lon", "min"))
    assert open_dataset(output)["sst"].attrs["cell_methods"] == "time: maximum time: mean lon: minimum"
