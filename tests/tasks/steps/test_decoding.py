"""Built-in steps, `stats` and `measure` see what xarray shows, however a variable is stored."""

import csv

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import DATA, assert_same, half_done, needs_data, run, write
from support.encodings import random_variable, shown, write_variable

import tilewright as tw

ops = tw.ops
KELVIN = {"scale_factor": 0.001, "add_offset": 298.15, "units": "K"}


def windowed(function, **edge):
    """A reference filter over the valid values of each 3 x 3 window."""

    def reference(values):
        def of_valid(window):
            return np.nan if np.isnan(window[4]) else function(np.sort(window[~np.isnan(window)]))

        return ndimage.generic_filter(values, of_valid, 3, **edge)

    return reference


def coarsened(method):
    return lambda values: getattr(xarray.DataArray(values).coarsen(dim_0=2, dim_1=2, boundary="pad"), method)().values


def stats(source, **options):
    return tw.stats(source, inline=True, quiet=True, **options).to_dict()["statistics"][0]


# Each keeps the meaning of the values. The second item is whether it only picks among them.
FILTERS = {
    "copy": (ops.copy(), True, lambda values: values),
    "uniform": (ops.uniform(3), False, windowed(np.mean)),
    "maximum": (ops.maximum(3), True, windowed(np.max)),
    "minimum": (ops.minimum(3, mode="wrap"), True, windowed(np.min, mode="wrap")),
    "median": (ops.median(3), True, windowed(lambda window: window[len(window) // 2])),
    "downsample": (ops.downsample(), False, coarsened("mean")),
    "downsample max": (ops.downsample(method="max"), True, coarsened("max")),
}


@pytest.mark.parametrize("seed", range(42))
def test_a_filter_of_any_encoding_gives_xarrays_values_packed_again(seed, source, output):
    variable = random_variable(source, seed)
    step, picks, reference = list(FILTERS.values())[seed % len(FILTERS)]
    run(variable, output, step)
    before, after = shown(source), shown(output)
    values = before.values.astype(float)
    is_rounded = before.encoding["dtype"].kind in "iu" and not picks
    tolerance = 0.51 * abs(before.encoding.get("scale_factor", 1)) if is_rounded else 1e-6 * np.nanmax(abs(values))
    np.testing.assert_allclose(after.values, reference(values), atol=tolerance, rtol=0)
    for key in ("dtype", "scale_factor", "add_offset", "_Unsigned"):
        assert after.encoding.get(key) == before.encoding.get(key)
    assert after.attrs["units"] == "K"


@pytest.mark.parametrize("seed", range(100, 116))
def test_steps_that_change_the_meaning_take_physical_values(seed, source, fresh):
    variable = random_variable(source, seed)
    values = shown(source).values.astype(float)
    level = float(np.nanquantile(values, 0.5, method="lower"))  # One of the values, so rounding would show.

    def result(*steps):
        run(variable, output := fresh(), *steps)
        return shown(output)

    np.testing.assert_array_equal(result(ops.threshold(level)), values > level)
    np.testing.assert_allclose(result(ops.rescale(scale=2, offset=1, dtype="float64")), 2 * values + 1, rtol=1e-12)
    np.testing.assert_allclose(result(ops.cast("float32")), values, rtol=1e-6)
    np.testing.assert_array_equal(result(ops.label()), ndimage.label(np.nan_to_num(values))[0])


@pytest.mark.parametrize("seed", range(200, 216))
def test_a_chain_equals_separate_jobs(seed, source, output, fresh):
    variable = random_variable(source, seed)
    choices = [ops.copy(), ops.gaussian(1), ops.opening(2), ops.downsample(), ops.cast("float32"), ops.laplace()]
    choices += [ops.rescale(scale=0.5), ops.diffuse(iterations=2, kappa=3), ops.median(3, mode="constant", cval=1)]
    steps = [choices[number] for number in np.random.default_rng(seed).integers(len(choices), size=3)]
    run(variable, output, *steps)
    for step in steps:
        run(variable, last := fresh(), step)
        variable = last / "v"
    assert_same(zarr.open_array(output / "v")[...], zarr.open_array(variable)[...])
    assert_same(shown(output).values, shown(last).values)


@pytest.mark.parametrize("seed", range(300, 316))
def test_stats_and_measure_give_physical_values(seed, source, tmp_path):
    variable = random_variable(source, seed)
    values = shown(source).values.astype(float)
    valid = values[~np.isnan(values)]
    found = stats(variable, bins=7, percentiles=(10, 50))
    assert (found["count"], found["missing"]) == (valid.size, values.size - valid.size)
    assert (found["min"], found["max"]) == (valid.min(), valid.max())
    assert (found["mean"], found["std"]) == pytest.approx((valid.mean(), valid.std()), rel=1e-9)
    assert list(found["percentiles"].values()) == pytest.approx(np.percentile(valid, (10, 50)), rel=1e-5)
    assert found["histogram"]["counts"] == np.histogram(valid, 7)[0].tolist()

    zones = np.arange(values.size).reshape(values.shape) // 50 + 1
    write(tmp_path / "zones.zarr", zones, 4)
    tw.measure(tmp_path / "zones.zarr", variable, to=tmp_path / "zones.csv", inline=True, quiet=True)
    means = [float(row["mean_intensity"]) for row in csv.DictReader((tmp_path / "zones.csv").read_text().splitlines())]
    assert means == pytest.approx([np.nanmean(values[zones == zone]) for zone in (1, 2, 3)], rel=1e-9)


def test_a_constant_edge_and_kappa_are_physical(source, fresh):
    stored = np.random.default_rng(0).integers(-3000, 3000, (9, 9), "int16")
    variable = write_variable(source, stored, KELVIN)
    floats = write_variable(fresh(), shown(source).values, {})
    for step in (ops.uniform(3, mode="constant", cval=290.5), ops.diffuse(iterations=3, kappa=0.5)):
        run(variable, packed := fresh(), step)
        run(floats, plain := fresh(), step)
        assert shown(packed).encoding["dtype"] == "int16"
        np.testing.assert_allclose(shown(packed), shown(plain), atol=0.00051)


def test_a_cast_unpacks_and_keeps_the_units_but_not_the_stored_range(source, output, fresh):
    stored = np.array([[-3050, 0], [-32768, 1900]], "int32")
    variable = write_variable(source, stored, KELVIN | {"valid_min": -32767}, fill=-32768)
    run(variable, output, ops.cast("float32"))
    np.testing.assert_allclose(result := shown(output), [[295.1, 298.15], [np.nan, 300.05]], rtol=1e-7)
    assert result.attrs["units"] == "K" and "valid_min" not in result.attrs
    run(variable, whole := fresh(), ops.cast("int16"))
    np.testing.assert_array_equal(shown(whole), [[295, 298], [np.nan, 300]])


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "attributes", "fill"),
    [
        ("int16", KELVIN, -32768),
        ("int16", KELVIN, None),
        ("int16", {"missing_value": [-9, -8]}, None),
        ("int8", {"_Unsigned": "true"}, -1),
        ("float32", {}, -999.0),
        ("float32", {}, None),
    ],
)
@pytest.mark.parametrize("step", [ops.copy(), ops.maximum(1)], ids=["copy", "filter"])
def test_what_a_region_leaves_out_is_missing(step, dtype, attributes, fill, zarr_format, source, output):
    stored = np.full((8, 4), -5, dtype)
    stored[0, 0] = -8
    variable = write_variable(source, stored, attributes, zarr_format, fill)
    run(variable, output, step, region="0:4")
    expected = shown(source).values.astype(float)
    expected[4:] = np.nan
    np.testing.assert_array_equal(shown(output), expected)


def test_stored_values_are_the_raw_numbers_and_make_another_job(source, output):
    stored = np.arange(64, dtype="int16").reshape(8, 8)
    write(source, stored, 4, attributes=KELVIN | {"_FillValue": 63})
    half_done(source, output, ops.threshold(30), stored_values=True)
    with pytest.raises(tw.RefusedError, match="threshold"):
        run(source, output, ops.threshold(30))
    run(source, output, ops.threshold(30), stored_values=True)
    np.testing.assert_array_equal(zarr.open_array(output)[...], (stored > 30) & (stored != 63))
    assert stats(source, stored_values=True)["mean"] == 31


def test_a_changed_scale_makes_another_job(source, output):
    array = write(source, np.arange(64, dtype="int16").reshape(8, 8), 4, attributes=KELVIN)
    half_done(source, output, ops.threshold(298.16))
    array.attrs["scale_factor"] = 0.002
    with pytest.raises(tw.RefusedError, match=r"scale_factor was 0\.001, now 0\.002"):
        run(source, output, ops.threshold(298.16))


@pytest.mark.parametrize("scale", ["0.01", 0, [1, 2]])
def test_a_scale_that_is_no_number_is_refused_by_name(scale, source, output):
    variable = write_variable(source, np.ones((4, 4), "int16"), {"scale_factor": scale})
    with pytest.raises(tw.RefusedError, match=r"scale_factor.*--stored-values"):
        run(variable, output, ops.threshold(1))


def test_the_levels_of_a_pyramid_average_physical_values(source, output):
    variable = write_variable(source, np.array([[120, 140]] * 2, "uint8").view("int8"), {"_Unsigned": "true"})
    run(variable, output, ops.copy(), pyramid=1)
    level = zarr.open_array(output / "1")
    assert level.attrs["_Unsigned"] == "true" and level[...].view("uint8").tolist() == [[130]]


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        ("float32", "-3.4028235e+38", np.finfo("float32").min),
        ("float32", "-3.40282346639e+038", np.finfo("float32").min),
        ("float32", "-3.40282e+38", np.finfo("float32").min),
        ("float32", "-3.40282e+38", -3.40282e38),
        ("float64", "-1.79769313486232e+308", np.finfo("float64").min),
        ("float32", "1.#QNAN", np.nan),
        ("float32", "-1.#IND", np.nan),
        ("float32", "-1.#INF", -np.inf),
        ("uint64", "18446744073709551615", 2**64 - 1),
        ("uint64", "1.8446744073709552e+19", 2**64 - 1),
        ("int16", " \N{MINUS SIGN}9999.0", -9999),
    ],
)
def test_nodata_as_people_spell_it(dtype, text, value, source, output):
    stored = np.full((4, 4), 10, dtype)
    stored[1, 1] = value
    run(write_variable(source, stored, {}), output, ops.uniform(3), nodata=text)
    np.testing.assert_allclose(shown(output), np.where(stored == 10, 10, np.nan), rtol=1e-6)


def test_the_slope_of_integers_is_a_float(source, output):
    values = np.tile(np.arange(200, 0, -10, dtype="uint16"), (6, 1))
    write(source, values, 8)
    run(source, output, ops.gaussian(1, order=(0, 1)))
    expected = ndimage.gaussian_filter(values.astype("float32"), 1, order=(0, 1))
    np.testing.assert_allclose(zarr.open_array(output)[...], expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("sigma", [1, (3.5, 1, 2), (0, 6, 6)], ids=str)
@pytest.mark.parametrize("order", [0, (0, 1, 0)], ids=["mean", "slope"])
def test_a_volume_with_gaps_is_filtered_as_scipy_would(sigma, order, source, output, fresh):
    random = np.random.default_rng(0)
    values, valid = random.uniform(100, 200, (70, 40, 45)).astype("float32"), random.random((70, 40, 45)) < 0.7
    valid[:30] = True
    write(source, np.where(valid, values, np.float32(-1)), 35, attributes={"nodata": -1})
    run(source, output, step := ops.gaussian(sigma, order=order), tile=35)
    run(source, whole := fresh(), step, tile=70)
    assert_same(result := zarr.open_array(output)[...], zarr.open_array(whole)[...])

    def filtered(array):
        return ndimage.gaussian_filter(array.astype(float), sigma, order)

    sums = filtered(values * valid)
    expected = sums + values * filtered(~valid) if order else sums / filtered(valid)
    np.testing.assert_allclose(result[valid], expected[valid], atol=8e-4, rtol=0)
    np.testing.assert_array_equal(result[~valid], np.nan if order else -1)


@needs_data
def test_real_sea_temperature(output):
    dataset = DATA / "pygeoapi" / "analysed_sst.zarr"
    kelvin = xarray.open_zarr(dataset, chunks=None)["analysed_sst"].values
    run(dataset / "analysed_sst", output, ops.threshold(290))
    np.testing.assert_array_equal(shown(output), kelvin > 290)
    assert stats(dataset / "analysed_sst")["mean"] == pytest.approx(np.nanmean(kelvin))


@pytest.mark.parametrize(
    ("attributes", "fill", "gaps"),
    [
        ({"missing_value": -999.0}, np.nan, [-999]),
        ({"missing_value": -999.0}, -888.0, [-999, -888]),
        ({"missing_value": [-999.0, -888.0]}, None, [-999, -888]),
    ],
)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_every_missing_value_is_a_gap(attributes, fill, gaps, zarr_format, source, output):
    stored = np.array([[10, 10, gap, 10, 10] for gap in gaps], "float32")
    run(write_variable(source, stored, attributes, zarr_format, fill), output, ops.uniform(3))
    np.testing.assert_allclose(shown(output), [[10, 10, np.nan, 10, 10]] * len(gaps), rtol=1e-6)


def test_the_maximum_under_a_negative_scale(source, output):
    run(write_variable(source, np.array([[1, 2, 3]], "int16"), {"scale_factor": -2.0}), output, ops.maximum(3))
    assert shown(output).values.tolist() == [[-2, -2, -4]]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("stored", "attributes", "fill"),
    [
        (np.array([[0, np.nan, 7]], "float32"), {}, np.nan),
        (np.array([[0, 1e20, 7]], "float32"), {}, 1e20),
        (np.array([[0, -99999, 7]], "int32"), {}, -99999),
        (np.array([[30, 0, 100]], "uint8"), {"scale_factor": 0.1, "add_offset": -3.0}, 0),
    ],
)
@pytest.mark.parametrize("dtype", ["int16", "uint8"])
def test_gaps_stay_missing_in_integers(dtype, stored, attributes, fill, zarr_format, source, output):
    run(write_variable(source, stored, attributes, zarr_format, fill), output, ops.cast(dtype))
    np.testing.assert_array_equal(shown(output), [[0, np.nan, 7]])


def test_without_a_no_data_value_integers_have_their_whole_range(source, output):
    variable = write_variable(source, np.array([[0.0, 1.0]]), {}, fill=np.nan)
    run(variable, output, ops.rescale(in_range=(0, 1), dtype="uint8"), nodata="none")
    assert_same(shown(output).values, np.array([[0, 255]], "uint8"))


@pytest.mark.parametrize("step", [ops.uniform, ops.minimum], ids=lambda step: step.name)
def test_a_constant_edge_beyond_the_packed_range_is_not_clipped(step, source, output):
    variable = write_variable(source, np.arange(20, dtype="int16").reshape(4, 5), KELVIN, fill=-32768)
    run(variable, output, step(3, mode="constant"))
    expected = getattr(ndimage, f"{step.name}_filter")(shown(source).values, 3, mode="constant")
    np.testing.assert_allclose(shown(output), expected)
    assert shown(output).attrs["units"] == "K"


def test_a_changed_sign_makes_another_copy(source, output):
    variable = write_variable(source, np.full((4, 4), -5, "int8"), {})
    run(variable, output, ops.copy())
    zarr.open_array(variable).attrs["_Unsigned"] = "true"
    with pytest.raises(tw.RefusedError, match=r"different job.*uint8"):
        run(variable, output, ops.copy())


@pytest.mark.parametrize(
    ("dtype", "attributes", "fill"),
    [("int16", {}, None), ("int8", {"_Unsigned": "true", "units": "1"}, -1), ("float64", {}, np.nan)],
)
@pytest.mark.parametrize("name", ["flag_values", "flag_masks"])
def test_flags_are_not_averaged(name, dtype, attributes, fill, source, output, fresh):
    flags = {name: [2, 64], "flag_meanings": "land cloud"}
    variable = write_variable(
        source, np.tile(np.array([[64, 64], [2, 64]], dtype), (2, 2)), attributes | flags, 3, fill
    )
    run(variable, output, ops.downsample())
    assert shown(output).values.tolist() == [[64, 64]] * 2 and flags.items() <= shown(output).attrs.items()
    run(variable, image := fresh(), tw.task(halo=0)(lambda tile: tile) if dtype == "int16" else ops.copy(), pyramid=1)
    assert zarr.open_array(image / "1")[...].tolist() == [[64, 64]] * 2
    run(variable, averaged := fresh(), ops.downsample(method="mean"))
    assert name not in shown(averaged).attrs


@pytest.mark.parametrize("attributes", [{"units": "percent"}, {"scale_factor": 0.5}])
def test_a_quantity_with_special_values_is_averaged(attributes, source, output):
    variable = write_variable(source, np.array([[2, 6]], "uint8"), attributes | {"flag_values": [254]})
    run(variable, output, ops.downsample())
    assert shown(output).item() == shown(source).mean()


@pytest.mark.parametrize(
    ("stored", "attributes", "fill"),
    [
        (np.array([1, -9, 0], "int16"), {}, -9),
        (np.array([1, 1e20, -999], "float32"), {"missing_value": -999.0}, float(np.float32(1e20))),
        (np.array([0, -32767, -2], "int16"), {"scale_factor": 0.5, "add_offset": 1.0}, -32767),
        (np.array([0, -1, -56], "int8"), {"_Unsigned": "true", "add_offset": -200.0}, -1),
    ],
)
def test_a_mask_selects_by_the_values_that_xarray_shows(stored, attributes, fill, source, output, fresh):
    mask = write_variable(fresh(), np.tile(stored.repeat(4), (4, 1)), attributes, fill=fill)
    run(write_variable(source, np.ones((4, 12)), {}), output, ops.copy(), mask=mask)
    np.testing.assert_array_equal(shown(output).notnull(), shown(mask.parent).fillna(0) != 0)


@pytest.mark.parametrize(
    ("attributes", "fill", "nodata"),
    [({}, -99.9, None), ({"missing_value": [1e20, -99.9]}, None, None), ({}, None, "-99.9")],
)
@pytest.mark.parametrize(
    "steps", [[ops.copy()], [ops.cast("float64")], [ops.cast("float64"), ops.uniform(3)]], ids=["copy", "cast", "chain"]
)
def test_a_no_data_value_that_float32_rounds_stays_missing(steps, attributes, fill, nodata, source, output):
    variable = write_variable(source, np.array([[1, -99.9, 1]], "float32"), attributes, fill=fill)
    run(variable, output, *steps, nodata=nodata)
    np.testing.assert_allclose(shown(output), [[1, np.nan, 1]])
