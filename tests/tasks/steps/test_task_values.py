"""What tasks are given for packed and missing pixels, and what their results mean. xarray is the judge."""

import functools
import math

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import GPU, assert_same, job_of, lines, read, run, run_job, write

import tilewright as tw
from tilewright.storage.formats.reading import Reading
from tilewright.tasks.planning.array_pairs import array_pairs
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.planner import Planner

xarray = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore:.*(multiple fill values|onsolidated)")

GAPS = np.random.default_rng(0).random((12, 10)) < 0.15
COUNTS = np.where(GAPS, np.nan, np.random.default_rng(1).integers(10, 100, GAPS.shape))
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 40.0, "_FillValue": -32768}
INTEGERS = {"dtype": "int16", "_FillValue": -99}
FLOATS = {"dtype": "float32", "_FillValue": -99.9}
NANS = {"dtype": "float32"}


def saved(path, encoding, values=COUNTS, zarr_format=3):
    """Stores values with xarray, and returns the path of their array."""
    dataset = xarray.Dataset({"v": (("y", "x"), values)})
    dataset.to_zarr(path, zarr_format=zarr_format, encoding={"v": encoding | {"chunks": (4, 5)}}, consolidated=False)
    return path / "v"


def shown(group):
    return xarray.open_zarr(group, chunks=None, consolidated=False)["v"].values


def assert_shows(group, expected):
    np.testing.assert_allclose(shown(group), expected, rtol=1e-6)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("encoding", [PACKED, INTEGERS, FLOATS, NANS, INTEGERS | {"dtype": "i1", "_Unsigned": "true"}])
def test_a_task_that_returns_its_tile_changes_nothing_that_xarray_shows(encoding, zarr_format, source, output):
    run(saved(source, encoding, zarr_format=zarr_format), output, tw.task(halo=1)(lambda tile: tile))
    np.testing.assert_array_equal(shown(output), shown(source))
    assert_shows(output, COUNTS)


@pytest.mark.parametrize("encoding", [PACKED, FLOATS, NANS])
def test_a_task_that_is_given_nan_owns_its_result(encoding, source, output):
    @tw.task(halo=0)
    def swap(tile):
        xp, _ = tw.backend(tile)
        return xp.where(xp.isnan(tile), 5, xp.where(tile > 80.5, xp.nan, tile))

    run(saved(source, encoding), output, swap)
    assert_shows(output, np.where(GAPS, 5, np.where(COUNTS > 80, np.nan, COUNTS)))


def test_nan_does_not_spread_through_a_filter_after_a_task(source, output):
    run(saved(source, NANS), output, tw.task(halo=0)(lambda tile: tile + 1), tw.ops.gaussian(sigma=2))
    assert_same(np.isnan(shown(output)), GAPS)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("int16", -99), ("int32", -99), ("uint8", 255), ("uint64", 2**64 - 1), ("float32", math.nan)]
)
def test_missing_pixels_are_put_back_though_the_task_works_in_place(dtype, nodata, source, output):
    @tw.task(halo=1, dtype=dtype)
    def raised(tile):
        tile += 100
        return tile.astype(dtype)

    run(saved(source, INTEGERS), output, raised, tile=(4, 5))
    assert_shows(output, COUNTS + 100)
    np.testing.assert_array_equal(read(output / "v")[GAPS], np.array(nodata, dtype))


@pytest.mark.parametrize("declared", [{"dtype": "bool"}, {"dtype": "uint8", "nodata": None}])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_missing_pixels_are_background_in_a_result_with_no_value_for_them(declared, zarr_format, source, output):
    dark = tw.task(halo=0, **declared)(lambda tile: (tile < 50).astype(declared["dtype"]))
    run(saved(source, INTEGERS, zarr_format=zarr_format), output, dark)
    assert shown(output).dtype == declared["dtype"]
    assert_shows(output, COUNTS < 50)


def test_a_mask_of_an_image_whose_gaps_are_zero_keeps_its_own_zeros(source, output):
    mask = tw.task(halo=0, dtype="uint8")(lambda tile: (tile > 50).astype("uint8"))
    run(saved(source, {"dtype": "uint16", "_FillValue": 0}), output, mask)
    assert_shows(output, np.where(GAPS, np.nan, COUNTS > 50))


def fill_left(tile, context):
    """Gives the missing pixels of the first five columns the value 7."""
    xp, _ = tw.backend(tile)
    is_left = xp.arange(tile.shape[1]) + context.origin[1] < 5
    return xp.where((tile == context.nodata) & is_left, 7, tile).astype("float64")


@pytest.mark.parametrize("fills", [True, False])
@pytest.mark.parametrize("encoding", [INTEGERS, FLOATS])
def test_a_task_that_reads_the_no_data_value_is_given_it(encoding, fills, source, output):
    run(saved(source, encoding), output, tw.task(halo=0, dtype="float64", fills=fills)(fill_left))
    assert_shows(output, np.where(GAPS & (np.arange(10) < 5) & fills, 7, COUNTS))


def test_what_a_filling_task_leaves_stays_missing_in_another_type(source, output):
    run(saved(source, INTEGERS), output, tw.task(halo=0, dtype="f4", fills=True)(lambda tile: tile.astype("f4")))
    assert_shows(output, COUNTS)


def gaps_of(tile, place):
    return tile == place.nodata


class Reader:
    def __call__(self, tile, context):
        return self.zeroed(tile, context)

    def zeroed(self, tile, where):
        return tile * ~gaps_of(tile, where)


@pytest.mark.parametrize("encoding", [INTEGERS, FLOATS])
@pytest.mark.parametrize(
    "target",
    [
        lambda tile, context: tile * (tile != context.nodata),
        lambda tile, context: tile * (lambda: tile != context.nodata)(),
        lambda tile, context: tile * (tile != getattr(context, "nodata", None)),
        lambda tile, context: tile * ~gaps_of(tile, context),
        functools.partial(lambda tile, context, gain: gain * tile * ~gaps_of(tile, context), gain=1),
        Reader,
        Reader(),
    ],
)
def test_a_task_that_reads_the_no_data_value_must_say_whether_it_fills(target, encoding, source, output):
    with pytest.raises(tw.RefusedError, match=r"reads context\.nodata.*fills=True"):
        run(saved(source, encoding), output, tw.task(halo=0)(target))
    assert not output.exists()
    run(source / "v", output, tw.task(halo=0, fills=True)(target))
    assert_shows(output, np.nan_to_num(COUNTS))


@pytest.mark.parametrize(("encoding", "fills"), [(INTEGERS, None), (FLOATS, None), (FLOATS, True)])
def test_a_read_that_the_code_does_not_show_fails(encoding, fills, source, output):
    hidden = tw.task(halo=0, fills=fills)(lambda tile, context, name: tile * (tile != getattr(context, name)))
    with pytest.raises(tw.FailedError, match=r"reads context\.nodata.*fills=True"):
        run(saved(source, encoding), output, hidden(name="nodata"))


def test_other_uses_of_the_context_and_of_the_word_need_no_declaration(source, output):
    @tw.task(halo=0)
    class Fill:
        def __init__(self, nodata: float):
            self.nodata = nodata

        def __call__(self, tile, context):
            assert "origin" in repr(context)
            return context.iterate(lambda values: tw.backend(tile)[0].nan_to_num(values, nan=self.nodata), tile, 1)

    run(saved(source, FLOATS), output, Fill(nodata=3))
    assert_shows(output, np.where(GAPS, 3, COUNTS))


@pytest.mark.parametrize("encoding", [PACKED, NANS])
def test_the_context_says_nan_where_that_is_all_there_is(encoding, source, output):
    run(saved(source, encoding), output, tw.task(halo=0)(lambda tile, context: tile + math.isnan(context.nodata)))
    assert_shows(output, COUNTS + 1)


@pytest.mark.parametrize("declared", [{}, {"fills": True}, {"nodata": -99}])
def test_a_valid_result_that_would_read_as_missing_fails(declared, source, output, tmp_path):
    def lowered(tile, log: str):
        with open(log, "a") as file:
            print("called", file=file)
        return tile - 100

    values = COUNTS.copy()
    values[6, 7] = 1
    step = tw.task(halo=1, **declared)(lowered)(log=str(tmp_path / "log"))
    with pytest.raises(tw.FailedError, match=r"(?s)1 of 6 tiles failed.*pixel at 6,7.*@tw\.task\(nodata="):
        run(saved(source, INTEGERS, values), output, step, tile=(4, 5), check=False)
    assert len(lines(tmp_path / "log")) == 5 + 3
    run(source / "v", output, tw.task(halo=1, nodata=999)(lowered)(log=str(tmp_path / "log")), overwrite=True)
    assert_shows(output, values - 100)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_halo_may_hold_the_no_data_value(scale, source, output):
    @tw.task(halo=1, mode="reflect", scale=scale)
    def inner(tile):
        tile[[0, -1]] = tile[:, [0, -1]] = -99
        return tile.repeat(scale, 0).repeat(scale, 1)

    run(saved(source, INTEGERS), output, inner)
    assert_shows(output, COUNTS.repeat(scale, 0).repeat(scale, 1))


@pytest.mark.parametrize("encoding", [INTEGERS, PACKED])
def test_a_task_marks_missing_pixels_with_the_value_that_it_declares(encoding, source, output):
    @tw.task(halo=0, dtype="uint8", nodata=lambda mark: mark, fills=True)
    def cloudless(tile, mark):
        return tw.backend(tile)[0].where((tile > 0) & (tile < 80.5), tile.round(), mark).astype("uint8")

    run(saved(source, encoding), output, cloudless(mark=200))
    assert_shows(output, np.where(COUNTS > 80, np.nan, COUNTS))


def test_nan_is_stored_as_the_declared_value(source, output):
    run(saved(source, NANS), output, tw.task(halo=0, nodata=-1)(lambda tile: tile))
    assert_shows(output, COUNTS)
    assert_same(read(output / "v") == -1, GAPS)


@pytest.mark.skipif(GPU, reason="CuPy has no masked arrays")
@pytest.mark.parametrize("encoding", [INTEGERS, PACKED, FLOATS])
def test_the_mask_of_a_masked_array_is_missing(encoding, source, output):
    run(saved(source, encoding), output, tw.task(halo=1)(lambda tile: np.ma.masked_greater(tile, 80.5)))
    assert_shows(output, np.where(COUNTS > 80, np.nan, COUNTS))


def blocks(values):
    """The 3 x 3 blocks of `GAPS.shape` values, of which the last are padded with their edge."""
    return np.pad(values, ((0, 0), (0, 2)), "edge").reshape(4, 3, 4, 3)


@pytest.mark.parametrize("mode", [None, "constant"])
def test_a_smaller_result_is_missing_where_all_its_pixels_are(mode, source, output):
    values = COUNTS.copy()
    values[:3, :3] = values[3:6, 9] = np.nan

    @tw.task(halo=0, scale=1 / 3, mode=mode)
    def pool(tile):
        return tw.backend(tile)[1].maximum_filter(tile, 3, origin=-1, mode="nearest")[::3, ::3] + 1

    run(saved(source, INTEGERS, values), output, pool, chunks=2, tile=2)
    assert_shows(output, np.fmax.reduce(blocks(values), axis=(1, 3)) + 1)


def test_a_sentinel_that_comes_through_a_change_of_shape_is_missing(source, output):
    step = tw.task(halo=0, dtype="float32", scale=(0.5, 1.5))(lambda t: t[::2].repeat(3, 1)[:, ::2].astype("float32"))
    run(saved(source, INTEGERS), output, step, chunks=3, tile=3)
    assert_shows(output, COUNTS[::2].repeat(3, 1)[:, ::2])


def test_missing_pixels_follow_dropped_and_added_axes(source, output):
    values = COUNTS.copy()
    values[:, 3] = np.nan

    @tw.task(halo=0, drop_axes="y", add_axes={0: ("band", 2)})
    def twice(tile):
        return tw.backend(tile)[0].stack([tile.max(axis=0) + 1, tile.max(axis=0) + 2])

    run(saved(source, INTEGERS, values), output, twice, chunks=(1, 5))
    assert_shows(output, np.fmax.reduce(values) + np.array([[1], [2]]))


@pytest.mark.parametrize(("encoding", "cval", "edge"), [(PACKED, 3, 3), (FLOATS, 3, 3), (FLOATS, -99.9, np.nan)])
def test_a_constant_pads_physical_values(encoding, cval, edge, source, output, fresh):
    @tw.task(halo=1, mode="constant", cval=cval, dtype="float64")
    def shifted(tile, other):
        xp, _ = tw.backend(tile)
        return xp.roll(tile, 1, 0) + xp.roll(other, 1, 1)

    run(saved(source, encoding), output, shifted, inputs={"other": saved(fresh(), PACKED)})
    padded = np.pad(COUNTS, 1, constant_values=edge)
    assert_shows(output, padded[:-2, 1:-1] + padded[1:-1, :-2])


@pytest.mark.parametrize("encoding", [PACKED, INTEGERS, FLOATS, NANS])
def test_a_further_input_is_decoded_like_the_source(encoding, source, output, fresh):
    add = tw.task(halo=0, dtype="float64")(lambda tile, other: tile.astype("float64") + other)
    ones = saved(source, {}, np.ones(GAPS.shape, "int16"))
    run(ones, output, add, inputs={"other": saved(fresh(), encoding)}, nodata=int(COUNTS[~GAPS][0]))
    assert_shows(output, COUNTS + 1)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_every_no_data_value_of_a_further_input_counts(dtype, source, output, fresh):
    write(other := fresh(), np.array([1, -1, -2, 4], dtype), 2, attributes={"missing_value": [-1, -2]})
    write(source, np.ones(4, "float32"), 2)
    run(source, output, tw.task(halo=0)(lambda tile, other: tile + other), inputs={"other": other})
    # A GPU's arithmetic gives a NaN with other bits.
    np.testing.assert_array_equal(read(output), np.array([2, np.nan, np.nan, 5], "float32"), strict=True)


@pytest.mark.parametrize("edit", [{"scale_factor": 2}, {"missing_value": 2}])
def test_another_meaning_of_a_further_input_is_another_job(edit, source, output, fresh):
    other = write(path := fresh(), np.arange(4, dtype="int16"), 2, attributes={"missing_value": 1})
    write(source, np.ones(4), 2)
    run(source, output, add := tw.task(halo=0)(lambda tile, other: tile + other), inputs={"other": path})
    other.attrs.update(edit)
    with pytest.raises(tw.RefusedError, match="--overwrite"):
        run(source, output, add, inputs={"other": path})


@pytest.mark.parametrize("change", [{"fills": True}, {"nodata": 7}, {"labels": True}])
def test_another_declaration_is_another_job(change, source, output):
    def same(tile):
        return tile

    run(saved(source, INTEGERS), output, tw.task(halo=0)(same))
    with pytest.raises(tw.RefusedError, match="--overwrite"):
        run(source / "v", output, tw.task(halo=0, **change)(same))


def test_declarations_that_change_nothing_keep_the_identity(source, output):
    def identity(**declared):
        helper = tw.task(halo=0, **declared)(lambda tile: tile)
        return job_of(source, output, tw.task(halo=0, **declared)(lambda tile: helper(tile))).output.record.identity

    write(source, np.ones(4, "uint8"), 2)
    assert identity(fills=True, labels=False, nodata=None) == identity()


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"nodata": 256}, "nodata=256 is not a value of uint8"),
        ({"nodata": math.nan}, "nodata=nan is not a value of uint8"),
        ({"nodata": "0"}, "is not a value of uint8"),
        ({"nodata": 0, "dtype": "bool"}, "is not a value of bool"),
        ({"fills": "yes"}, "fills is True or False"),
        ({"labels": True, "dtype": "float32"}, "labels are integers"),
    ],
)
def test_bad_declarations_are_refused(declared, message, source, output):
    write(source, np.ones(4, "uint8"), 2)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.task(halo=0, **declared)(lambda tile: tile))


@pytest.mark.parametrize(
    ("marked", "declared", "is_labels"),
    [
        (True, {}, True),
        (True, {"labels": False}, False),
        (True, {"dtype": "uint32"}, False),
        (False, {}, False),
        (False, {"labels": True, "dtype": "uint32"}, True),
    ],
)
def test_a_pyramid_does_not_average_labels(marked, declared, is_labels, source, output):
    write(source, np.tile(np.array([10, 90], "uint8"), (8, 4)), 4, attributes={"categorical": marked})
    same = tw.task(halo=0, **declared)(lambda tile: tile.astype(declared.get("dtype", "uint8")))
    run(source, output, same, pyramid=1)
    assert set(read(output / "1").flat) <= ({10, 90} if is_labels else {50})
    assert zarr.open_array(output / "0").attrs.get("categorical", False) == is_labels


def test_a_small_halo_of_a_mask_is_seen_beside_missing_pixels(source, output):
    @tw.task(halo=0, dtype="uint8")
    def grown(tile):
        return tw.backend(tile)[1].maximum_filter(tile > 90, 3).astype("uint8")

    values = np.random.default_rng(0).integers(-1, 100, (300, 300), "int16")
    write(source, values, 100, attributes={"_FillValue": -1})
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, grown)


@pytest.mark.parametrize("encoding", [PACKED, FLOATS])
def test_the_halo_is_checked_on_decoded_values(encoding, source, output):
    def blur(tile):
        xp, ndi = tw.backend(tile)
        return ndi.correlate(tile, xp.ones((3, 3)), mode="nearest")

    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(saved(source, encoding), output, tw.task(halo=0)(blur))
    run(source / "v", output, tw.task(halo=1)(blur))
    assert_shows(output, ndimage.correlate(COUNTS, np.ones((3, 3)), mode="nearest"))


def test_a_job_of_format_1_gets_stored_values_and_owns_its_result(source, output, fresh):
    def add(tile, other, context):
        return tile + other + (context.nodata == -32768)

    (pair,) = array_pairs(saved(source, PACKED), output, reading=Reading(format_1=True))
    planner = Planner([tw.task(halo=0)(add)], with_defaults({}))
    job = planner.plan(pair, {"other": (other := saved(fresh(), PACKED))})[0]
    run_job(job)
    assert_same(read(output / "v"), read(source / "v") + read(other) + 1)
    assert "_FillValue" not in zarr.open_array(output / "v").attrs
    assert not {"nodata", "fills", "decoded inputs"} & job.output.record.identity["steps"]["add (step 1)"].keys()


@pytest.mark.parametrize("encoding", [PACKED, INTEGERS, FLOATS])
def test_a_model_sees_physical_values_and_zero_for_missing(encoding, source, output):
    pytest.importorskip("torch")
    step = tw.ops.infer(lambda batch: batch + batch.flip(-1), window=(4, 10), overlap=0, blend="flat")
    run(saved(source, encoding), output, step)
    assert_shows(output, COUNTS + np.nan_to_num(COUNTS)[:, ::-1])
