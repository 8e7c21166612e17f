"""Tasks that scale, add or drop axes."""

import math
from fractions import Fraction

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import MODES, assert_same, noise, read, run, write

import tilewright as tw

PADDING = dict(zip(MODES, ["symmetric", "constant", "edge", "reflect", "wrap"], strict=True))


@tw.task(halo=(0, 2, 2), add_axes={0: 2})
def stack(tile):
    return tw.backend(tile)[0].stack([tile, 2 * tile])


@tw.task(halo=(0, 2), drop_axes=0)
def project(tile):
    return tile.mean(axis=0)


def resampled(tile, scale):
    """A 3-cell maximum, then the nearest cell: both the halo and the tile's alignment show in it."""
    xp, ndi = tw.backend(tile)
    tile = ndi.maximum_filter(tile, 3, mode="nearest")
    for axis, ratio in enumerate(scale):
        cells = np.arange(math.ceil(tile.shape[axis] * ratio)) * ratio.denominator // ratio.numerator
        tile = tile.take(xp.asarray(cells), axis)
    return tile


resample = tw.task(halo=1, scale=lambda scale: scale)(resampled)


def test_a_new_axis(source, output):
    write(source, data := noise((2, 8, 8)), (2, 4, 4))
    run(source, output, stack, check=True)
    assert_same(read(output), np.stack([data, 2 * data]))
    assert zarr.open_array(output).metadata.dimension_names == ("c", None, None, None)


def test_a_dropped_axis(source, output):
    write(source, np.ones((5, 10)), 5)
    run(source, output, project)
    assert_same(read(output), np.ones(10))


@pytest.mark.parametrize("seed", range(30))
def test_scaled_steps_in_a_chain_equal_the_whole_array_and_follow_an_edit(seed, source, output):
    random = np.random.default_rng(seed)
    rank = random.integers(1, 4)
    shape, chunks = tuple(random.integers(1, 14, rank).tolist()), tuple(random.integers(1, 6, rank).tolist())
    scale = tuple(Fraction(*random.integers(1, 4, 2).tolist()) for _ in shape)
    first, last = random.choice(MODES, 2).tolist()
    array = write(source, noise(shape, seed=seed), chunks)
    steps = tw.ops.minimum(size=3, mode=first), resample(scale=scale), tw.ops.median(size=3, mode=last)
    for _ in range(2):
        run(source, output, *steps, chunks=3)
        expected = resampled(ndimage.minimum_filter(array[...], 3, mode=first), scale)
        assert_same(read(output), ndimage.median_filter(expected, 3, mode=last))
        array[tuple(random.choice([0, n - 1, n // 2]) for n in shape)] = 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [1, 9, 10, 11, 12])
def test_a_mode_pads_a_ragged_last_cell(mode, length, source, output):
    binned = tw.task(halo=0, scale=1 / 4, mode=mode)(lambda tile: tile.reshape(-1, 4).sum(axis=1))
    write(source, data := noise(length, "int64") >> 8, 1)
    run(source, output, binned, chunks=1)
    assert_same(read(output), np.pad(data, (0, -length % 4), PADDING[mode]).reshape(-1, 4).sum(axis=1))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_chain_over_new_axes_equals_its_steps_as_separate_jobs(zarr_format, source, output, fresh):
    steps = stack, tw.ops.gaussian(sigma=1), tw.task(halo=0, drop_axes=("c", 1))(lambda tile: tile.max(axis=(0, 1)))
    write(source, noise((3, 9, 8)) // 2, (2, 4, 4), zarr_format=zarr_format)
    run(source, output, *steps)
    for step in steps:
        run(source, source := fresh(), step)
    assert_same(read(output), read(source))


def test_a_new_axis_is_computed_once_however_it_is_chunked(source, output, tmp_path):
    @tw.task(halo=0, add_axes={-1: ("class", 5)})
    def spread(tile, *, log: str):
        with open(log, "a") as file:
            print(tile.size, file=file)
        return tile[..., None].repeat(5, -1)

    write(source, data := noise((8, 8)), 4, shards=8)
    run(source, output, spread(log=str(tmp_path / "log")), chunks=(4, 4, 1), shards="none", check=False)
    assert_same(read(output), data[..., None].repeat(5, -1))
    assert sum(map(int, (tmp_path / "log").read_text().split())) == 64


def test_an_edit_recomputes_only_its_column_of_a_projection(source, output):
    array = write(source, noise((12, 40), "float64"), 4)
    run(source, output, project)
    array[9, 21] = 7
    assert run(source, output, project).objects.computed == 3
    np.testing.assert_allclose(read(output), array[...].mean(axis=0))


def test_a_further_input_has_the_shape_that_its_step_is_given(source, output, fresh):
    add = tw.task(halo=0)(lambda tile, other: tile + other)
    write(source, data := noise((8, 8)), 2)
    write(half := fresh(), other := noise((4, 4), seed=1), 3)
    with pytest.raises(tw.RefusedError, match="other has shape 8,8, but its step is given an array of 4,4"):
        run(source, output, tw.ops.downsample(method="max"), add, inputs={"other": source})
    run(source, output, tw.ops.downsample(method="max"), add, inputs={"other": half})
    assert_same(read(output), data.reshape(4, 2, 4, 2).max(axis=(1, 3)) + other)


def test_a_region_and_a_mask_lie_over_the_source(source, fresh):
    write(source, np.ones((16, 16), "u1"), 4)
    write(mask := fresh(), np.pad(np.ones((8, 16), "u1"), ((8, 0), (0, 0))), 4)
    for selection in ({"region": "8:"}, {"mask": mask}):
        run(source, output := fresh(), tw.ops.downsample, chunks=2, **selection)
        assert_same(read(output), np.pad(np.ones((4, 8), "u1"), ((4, 0), (0, 0))))
    with pytest.raises(tw.RefusedError, match="needs all of axis 0"):
        run(source, fresh(), project, region="8:")


@pytest.mark.parametrize("scale", [Fraction(1, 8), Fraction(1, 3), Fraction(3, 2), Fraction(2, 7)], ids=str)
def test_a_mask_selects_what_a_region_of_its_cells_does_at_a_ragged_length(scale, source, fresh):
    write(source, np.ones(100, "u1"), 100)
    for cell in (0, 41, 63, 71, 83, 99):
        write(mask := fresh(), np.arange(100) == cell, 50)
        for selection in ({"mask": mask}, {"region": slice(cell, cell + 1)}):
            run(source, output := fresh(), resample(scale=(scale,)), chunks=4, **selection)
            touched = range(math.floor(cell * scale) // 4, (math.ceil((cell + 1) * scale) + 3) // 4)
            assert np.flatnonzero(read(output)[::4]).tolist() == list(touched)


def test_fixed_tiles_are_those_of_the_result(source, output, fresh):
    ranked = tw.task(halo=None, scale=0.5)(lambda tile: tile[::2] - tile.min())
    write(source, data := np.arange(16, dtype="u1"), 2)
    run(source, output, ranked, tile=4)
    assert_same(read(output), data[::2] % 8)
    with pytest.raises(tw.RefusedError, match="Run downsample as a second job"):
        run(source, fresh(), ranked, tw.ops.downsample, tile=4)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"scale": 0}, "scale must be a ratio"),
        ({"scale": math.pi / 4000}, "scale must be a ratio"),
        ({"scale": (1, 2, 3)}, "scale has 3 values"),
        ({"drop_axes": "z"}, "drop_axes is 'z', but the array's axes are y, x"),
        ({"drop_axes": (0, 1)}, "leaves no axis"),
        ({"add_axes": 0}, "add_axes maps places"),
        ({"add_axes": {3: 2}}, "add_axes maps places"),
        ({"add_axes": {0: 0}}, "length must be a whole number"),
        ({"add_axes": {0: ("y", 2)}}, "cannot name an axis 'y'"),
    ],
)
def test_bad_declarations_are_refused(declared, message, source, output):
    write(source, noise((4, 4)), 2, dimension_names="yx")
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.task(halo=0, **declared)(lambda tile: tile))
    assert not output.exists()


def test_a_result_of_another_shape_than_declared_fails(source, output):
    write(source, noise((4, 4)), 4)
    with pytest.raises(tw.FailedError, match=r"returned 4,4\. Its scale and axes ask for 2,2"):
        run(source, output, tw.task(halo=0, scale=0.5)(lambda tile: tile))


def test_the_context_has_the_no_data_value_of_what_its_task_is_given(source, output):
    told = tw.task(halo=0)(lambda tile, context: tile * 0 + (context.nodata is None))
    write(source, noise(4), 2, attributes={"nodata": 7})
    run(source, output, tw.ops.threshold(level=9), told)
    assert read(output).all()
