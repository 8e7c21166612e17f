"""Built-in steps on arrays with a no-data value, against a reference that goes element by element."""

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import MODES, assert_same, job_of, read, run, write

import tilewright as tw

AVERAGE, DIFFERENCE = np.arange(12.0).reshape(3, 4), np.array([[1.0, -2, 0], [3, 1, -4]])


def linear(function, *, averages):
    def reference(values, valid, mode):
        zeroed, options = np.where(valid, values, 0), {"mode": mode}
        ones = function(np.ones_like(values), mode="nearest")
        kept = function(valid.astype(float), **options, cval=1)
        sums = function(zeroed, **options)
        return sums / np.where(kept > 0, kept, 1) * ones if averages else sums + zeroed * (ones - kept)

    return reference


def ranked(*picks, size):
    def reference(values, valid, mode):
        for pick in picks:

            def one(window, pick=pick):
                window = np.sort(window[~np.isnan(window)])
                return window[pick(len(window))] if len(window) else np.nan

            values = ndimage.generic_filter(np.where(valid, values, np.nan), one, size, mode=mode)
        return values

    return reference


def gradient(values, valid, mode):
    parts = (
        linear(lambda x, order=order, **edge: ndimage.gaussian_filter(x, 1, order, **edge), averages=False)
        for order in ((1, 0), (0, 1))
    )
    return np.hypot(*(part(values, valid, mode) for part in parts))


STEPS = {
    "gaussian": ({"sigma": 1.2}, linear(lambda x, **edge: ndimage.gaussian_filter(x, 1.2, **edge), averages=True)),
    "uniform": ({"size": (2, 5)}, linear(lambda x, **edge: ndimage.uniform_filter(x, (2, 5), **edge), averages=True)),
    "convolve": ({"weights": AVERAGE}, linear(lambda x, **edge: ndimage.convolve(x, AVERAGE, **edge), averages=True)),
    "convolve ": (
        {"weights": DIFFERENCE},
        linear(lambda x, **edge: ndimage.convolve(x, DIFFERENCE, **edge), averages=False),
    ),
    "laplace": ({}, linear(ndimage.laplace, averages=False)),
    "gradient_magnitude": ({}, gradient),
    "median": ({"size": (3, 4)}, ranked(lambda n: n // 2, size=(3, 4))),
    "minimum": ({"size": 4}, ranked(lambda n: 0, size=4)),
    "maximum": ({"size": 3}, ranked(lambda n: -1, size=3)),
    "opening": ({"size": 3}, ranked(lambda n: 0, lambda n: -1, size=3)),
}


def scene(path, dtype, nodata, seed=0):
    random = np.random.default_rng(seed)
    values, valid = random.uniform(100, 200, (24, 20)).astype(dtype), random.random((24, 20)) < 0.8
    valid[:16] = True  # Tiles with no missing element take a shorter way.
    valid[18:22, 4:9] = False
    attributes = {} if np.isnan(nodata) else {"nodata": nodata}
    write(path, np.where(valid, values, nodata).astype(dtype), 4, fill_value=nodata, attributes=attributes)
    return values.astype(float), valid


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -32768), ("float32", np.nan), ("float64", -9999.0)])
@pytest.mark.parametrize("name", STEPS)
def test_missing_elements_stay_missing_and_count_for_no_neighbour(name, dtype, nodata, source, output, fresh):
    seed = len(name) + len(dtype)
    (parameters, reference), mode = STEPS[name], MODES[seed % 5]
    values, valid = scene(source, dtype, nodata, seed)
    step = getattr(tw.ops, name.strip())(**parameters, mode=mode)
    run(source, output, step, tile=4)
    run(source, whole := fresh(), step, tile=24)
    assert_same(result := read(output), read(whole))
    expected = reference(values, valid, mode)
    tolerance = 0.501 if result.dtype.kind == "i" else 1e-5 * max(np.abs(expected[valid]).max(), 200)
    np.testing.assert_allclose(result[valid], expected[valid], atol=tolerance, rtol=0)
    keeps = name in ("gaussian", "uniform", "median", "minimum", "maximum", "opening")
    np.testing.assert_array_equal(result[~valid], nodata if keeps else np.nan)


def test_diffusion_keeps_the_sum_of_the_valid_elements(source, output):
    values, valid = scene(source, "float64", -9999.0)
    run(source, output, tw.ops.diffuse(iterations=3, kappa=50), tile=4)
    assert (result := read(output))[valid].sum() == pytest.approx(values[valid].sum())
    assert result[valid].std() < 0.8 * values[valid].std()
    assert (result[~valid] == -9999).all()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([tw.ops.rescale(scale=2, dtype="float32")], [2, np.nan, -14, 6]),
        ([tw.ops.rescale(offset=-10)], [-8, np.nan, -17, -7]),  # -9 would read as missing.
        ([tw.ops.cast("int8"), tw.ops.maximum(size=3)], [1, np.nan, 3, 3]),
        ([tw.ops.cast("uint8")], [1, np.nan, 0, 3]),
        ([tw.ops.threshold(-100)], [1, 0, 1, 1]),
    ],
    ids=range(5),
)
def test_xarray_sees_which_elements_of_a_result_are_missing(steps, expected, zarr_format, tmp_path):
    dataset = xarray.Dataset({"raw": ("x", np.array([1, np.nan, -7, 3]))})
    options = {"zarr_format": zarr_format, "consolidated": False}
    dataset.to_zarr(tmp_path, mode="w", encoding={"raw": {"dtype": "int16", "_FillValue": -9}}, **options)
    run(tmp_path / "raw", tmp_path / "result", *steps)
    np.testing.assert_array_equal(xarray.open_zarr(tmp_path, chunks=None, **options)["result"], expected)


@pytest.mark.parametrize("fill", [0, 7, 60000, np.nan], ids=str)
@pytest.mark.parametrize("nodata", [False, True])
def test_a_steps_result_on_fill_is_known_only_if_it_is_that(fill, nodata, source, fresh):
    dtype = "float32" if np.isnan(fill) else "uint16"
    write(source, np.full((6, 6), fill, dtype), 3, fill_value=fill, attributes={"nodata": fill} if nodata else {})
    known = 0
    for steps in [
        [tw.ops.gaussian(1)],
        [tw.ops.gaussian(1, order=1), tw.ops.rescale(offset=3)],
        [tw.ops.uniform(mode="constant")],
        [tw.ops.closing(3), tw.ops.threshold(5)],
        [tw.ops.median(3, mode="constant", cval=7)],
        [tw.ops.laplace],
        [tw.ops.gradient_magnitude, tw.ops.diffuse(iterations=2, kappa=1)],
    ]:
        (stage,) = job_of(source, output := fresh(), *steps).stages
        if (value := stage.computation.constant_result(np.dtype(dtype).type(fill))) is not None:
            # The same values, but stored, so that they are really computed.
            options = {"attributes": {"nodata": fill} if nodata or np.isnan(fill) else {}, "fill_value": 1}
            write(stored := fresh(), np.full((6, 6), fill, dtype), 3, **options)
            run(stored, output, *steps)
            assert_same(zarr.open_array(output)[...], np.full((6, 6), value))
            known += 1
    assert known >= 2
