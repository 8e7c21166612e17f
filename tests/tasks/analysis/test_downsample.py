"""`downsample`, against a loop over boxes, and what a new grid does to metadata."""

import collections
import math
from fractions import Fraction

import numpy as np
import pytest
import zarr
from support import REAL, assert_same, noise, read, run, write
from support.groups import dataset, image, opened, validated

import tilewright as tw


def reduced(data, factors, method, nodata=None):
    result = np.zeros([-(-n // f) for n, f in zip(data.shape, factors, strict=True)], data.dtype)
    for index in np.ndindex(result.shape):
        box = data[tuple(slice(i * f, (i + 1) * f) for i, f in zip(index, factors, strict=True))]
        if not (values := [x for x in box.ravel().tolist() if x != nodata and x == x]):
            result[index] = nodata
        elif method == "mean":
            mean = sum(map(Fraction, values)) / len(values)
            result[index] = float(mean) if data.dtype.kind == "f" else round(mean)
        else:
            result[index] = max(values) if method == "max" else collections.Counter(sorted(values)).most_common()[0][0]
    return result


@pytest.mark.parametrize("method", ["mean", "max", "mode"])
@pytest.mark.parametrize("dtype", REAL)
def test_each_method_type_and_ragged_edge(dtype, method, source, output):
    random = np.random.default_rng([REAL.index(dtype), len(method), ord(method[1])])
    shape, factors, chunks = (tuple(random.integers(1, most, 3).tolist()) for most in (14, 5, 6))
    write(source, data := random.choice(noise(5, dtype), shape), chunks)
    run(source, output, tw.ops.downsample(factors, method=method))
    if method == "mean" and (data.dtype.kind == "f" or data.dtype.itemsize == 8):
        slack = 1e-14 * np.abs(data.astype(float)).max()
        np.testing.assert_allclose(read(output), reduced(data, factors, method), rtol=0, atol=slack, strict=True)
    else:
        assert_same(read(output), reduced(data, factors, method))


@pytest.mark.parametrize("method", ["mean", "max", "mode"])
@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -99), ("uint8", 255), ("float32", math.nan)])
def test_missing_elements_count_for_nothing(dtype, nodata, method, source, output):
    data = np.random.default_rng(0).choice([0, 8, 24, nodata, nodata], (15, 21)).astype(dtype)
    write(source, data, 4, fill_value=nodata, attributes={} if dtype == "float32" else {"nodata": nodata})
    run(source, output, tw.ops.downsample(method=method))
    np.testing.assert_array_equal(read(output), reduced(data, (2, 2), method, nodata), strict=True)


def test_complex_values_have_a_mean_only(source, output):
    write(source, data := noise((4, 6), "complex128"), 3)
    with pytest.raises(tw.RefusedError, match="complex"):
        run(source, output, tw.ops.downsample(method="max"))
    run(source, output, tw.ops.downsample)
    np.testing.assert_allclose(read(output), data.reshape(2, 2, 3, 2).mean(axis=(1, 3)))


def test_labels_take_the_mode_by_themselves(source, output, fresh):
    write(source, np.random.default_rng(0).random((20, 20)) < 0.5, 8)
    run(source, labels := fresh(), tw.ops.label)
    run(labels, output, tw.ops.downsample)
    assert_same(read(output), reduced(read(labels), (2, 2), "mode"))


def test_an_image_keeps_its_channels_and_its_place(source, output):
    data = image(source)
    run(source, output, tw.ops.downsample(3, method="max"))
    assert_same(read(output / "s0"), reduced(data, (1, 3, 3), "max"))
    found = validated(output, "Image", 2)
    scale, translation = found.multiscales[0].datasets[0].coordinateTransformations
    assert (scale.scale, translation.translation, len(found.omero.channels)) == ([1, 1.5, 1.5], [0, 0.5, 0.5], 2)


def test_an_image_follows_a_task_that_changes_its_axes(source, fresh):
    data = image(source)
    run(source, flat := fresh(), tw.task(halo=0, drop_axes="c")(lambda tile: tile.max(axis=0)), zarr_format=3)
    assert_same(read(flat / "s0"), data.max(axis=0))
    assert [axis.name for axis in validated(flat, "Image", 3).multiscales[0].axes] == ["y", "x"]
    assert "omero" not in zarr.open_group(flat).attrs["ome"]
    run(flat, stacked := fresh(), tw.task(halo=0, add_axes={0: 1})(lambda tile: tile[None]))
    assert [axis.type for axis in validated(stacked, "Image", 3).multiscales[0].axes] == ["channel", "space", "space"]
    with pytest.raises(tw.RefusedError, match="two or three of space"):
        run(source, fresh(), tw.task(halo=0, drop_axes="y")(lambda tile: tile.max(axis=1)))


@pytest.mark.parametrize("before", [2, 3])
@pytest.mark.parametrize("after", [2, 3])
def test_a_variable_gets_coordinates_for_its_new_elements(before, after, source, output):
    expected = dataset(source, before)["heat"].drop_vars("height").coarsen(x=2).max()
    run(source / "heat", output, tw.ops.downsample((1, 1, 2), method="max"), zarr_format=after)
    found = opened(output)
    assert set(found.variables) == {"heat", "time", "y", "x", "crs"}
    assert found["heat"].equals(expected)
    assert (found["heat"].attrs["units"], found["x"].attrs) == ("K", {})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_variable_loses_the_coordinates_of_a_dropped_axis(zarr_format, source, output):
    expected = dataset(source, zarr_format)["heat"].isel(time=1, drop=True)
    run(source / "heat", output, tw.task(halo=0, drop_axes="time")(lambda tile: tile[1]))
    found = opened(output)
    assert found["heat"].coords.equals(expected.coords)
    assert "time" not in found.variables


def test_a_geotiff_keeps_its_place(tmp_path, output):
    rasterio = pytest.importorskip("rasterio")
    transform, profile = rasterio.Affine(30, 0, 5000, 0, -30, 9000), {"count": 1, "height": 21, "width": 32}
    with rasterio.open(
        tmp_path / "a.tif", "w", crs="EPSG:32633", transform=transform, dtype="uint16", **profile
    ) as file:
        file.write(data := noise((1, 21, 32)))
    run(tmp_path / "a.tif", output, tw.ops.downsample((2, 4)), zarr_format=2)
    with rasterio.open(output) as after:
        assert (after.transform, after.crs.to_epsg()) == (rasterio.Affine(120, 0, 5000, 0, -60, 9000), 32633)
        assert_same(after.read(), reduced(data, (1, 2, 4), "mean"))


def test_a_large_factor_needs_little_of_the_source_at_once(source, output):
    write(source, data := noise((512, 512)), 32)
    run(source, output, tw.ops.downsample(16, method="max"), memory="1MB")
    assert_same(read(output), data.reshape(32, 16, 32, 16).max(axis=(1, 3)))
    assert zarr.open_array(output).chunks == (4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"factor": 0}, "whole number"), ({"factor": (2, 2, 2)}, "has 3 values"), ({"method": "median"}, "cannot be")],
)
def test_refusals(options, message, source, output):
    write(source, noise((4, 4)), 2)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.downsample(**options))
