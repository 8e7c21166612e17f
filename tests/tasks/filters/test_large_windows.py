"""Windows far larger than the array or the tile, and long chains: the right values, at a cost that follows the job."""

import contextlib
import functools
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from support import GPU, MODES, assert_same, lines, noise, read, run, write

import tilewright as tw
from tilewright.tasks.compute.padding import Padding
from tilewright.tasks.filters import windows as filters

PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


def padded(data, widths, mode, cval=0):
    return np.pad(data, widths, PADDING[mode], **({"constant_values": cval} if mode == "constant" else {}))


def windows(data, size, mode, cval=0):
    """The values of each window, along the last axis. SciPy misreads an array that is shorter than a window."""
    widths = [(n // 2, (n - 1) // 2) for n in size]
    return sliding_window_view(padded(data, widths, mode, cval), size).reshape(*data.shape, -1)


@contextlib.contextmanager
def at_most(size):
    """Options that hold a run to so many bytes on a GPU. On a CPU its allocations are measured."""
    tracemalloc.start()
    try:
        yield {"memory": size, "compressor": "none"}
        assert GPU or tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "parameters", "oracle"),
    [
        ("gaussian", {"sigma": 100}, ndimage.gaussian_filter),
        ("gaussian", {"sigma": 100, "order": 1, "mode": "constant", "cval": 9}, ndimage.gaussian_filter),
        ("gradient_magnitude", {"sigma": 100, "mode": "nearest"}, ndimage.gaussian_gradient_magnitude),
        ("uniform", {"size": 800, "mode": "wrap"}, ndimage.uniform_filter),
        ("maximum", {"size": (801, 2, 800)}, ndimage.maximum_filter),
        ("closing", {"size": (4, 800, 801), "mode": "mirror"}, ndimage.grey_closing),
    ],
)
def test_a_window_of_800_on_256_kib_takes_little_memory(name, parameters, oracle, source, output):
    write(source, data := noise((32, 32, 64), "float32") + np.arange(64, dtype="f4"), 16, compressors=None)
    with at_most(48 << 20) as options:
        run(source, output, getattr(tw.ops, name)(**parameters), **options)
    expected = oracle(data.astype(float), **parameters)
    np.testing.assert_allclose(read(output), expected, rtol=0, atol=4e-6 * np.abs(data).max())


def test_a_median_that_holds_each_value_equally_often_is_the_arrays_own(source, output):
    write(source, data := noise((32, 32, 64), "float32"), 16, compressors=None)
    with at_most(48 << 20) as options:
        run(source, output, tw.ops.median(size=1024), **options)
    assert_same(read(output), np.full_like(data, np.sort(data, None)[data.size // 2]))


@pytest.mark.parametrize("nodata", ["none", 7])
@pytest.mark.parametrize("mode", MODES)
def test_padding_one_axis_at_a_time_changes_no_bit(mode, nodata, source, fresh, monkeypatch):
    data = noise((5, 15, 20), "float32")
    data[noise(data.shape, "uint8", seed=1) < 20] = 7
    write(source, data, (4, 8, 16))
    edge = {"mode": mode, "cval": 7 if nodata == 7 else 3}
    steps = [
        tw.ops.gaussian(sigma=(7, 1, 3), **edge),
        tw.ops.gaussian(sigma=(7, 0, 9), order=(1, 0, 2), **edge),
        tw.ops.gradient_magnitude(sigma=(7, 2, 0), **edge),
        tw.ops.uniform(size=(50, 4, 1), **edge),
        tw.ops.opening(size=(12, 10, 64), **edge),
        tw.ops.median(size=(30, 12, 13), **edge),
    ]
    for step in steps:
        results = []
        for unpadded in (True, False):
            monkeypatch.setattr(Padding, "is_mostly_padding", unpadded)
            run(source, output := fresh(), step, nodata=nodata, tile=(4, 8, 16))
            results.append(read(output))
        assert_same(*results)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("dtype", "shape", "size"),
    [
        ("float32", (31, 40), (70, 65)),
        ("uint8", (6, 9, 11), (17, 16, 31)),
        ("int64", (150, 3), (21, 200)),
        ("float16", (900,), (4100,)),
        ("bool", (12, 12), (65, 65)),
    ],
)
def test_a_large_median_is_the_middle_of_its_sorted_window(dtype, shape, size, mode, source, output, monkeypatch):
    monkeypatch.setattr("tilewright.tasks.filters.large_median._BLOCK_SIZE", 64)
    monkeypatch.setattr("tilewright.tasks.filters.large_median._MIN_TABLE_SIZE", 1)
    data = noise(shape, dtype)
    if dtype == "float32":
        data[:12] = np.nan  # The largest value.
    write(source, data, tuple(-(-n // 2) for n in shape))
    run(source, output, tw.ops.median(size=size, mode=mode, cval=1))
    ranked = np.sort(windows(data, size, mode, 1))
    np.testing.assert_array_equal(read(output), ranked[..., ranked.shape[-1] // 2], strict=True)


def test_a_large_median_ranks_only_valid_values(source, output):
    data = noise((20, 30), "int16")
    data[:9], data[12, 5:] = -1, -1
    write(source, data, 16)
    run(source, output, tw.ops.median(size=(61, 71)), nodata=-1)
    each = windows(data, (61, 71), "reflect").reshape(data.size, -1)
    expected = np.reshape([np.sort(row[row != -1])[(row != -1).sum() // 2] for row in each], data.shape)
    assert_same(read(output), np.where(data == -1, data, expected))


def test_a_median_too_large_to_count_is_refused(source, output):
    write(source, noise((2, 2, 2, 2)), 2)
    with pytest.raises(tw.RefusedError, match=r"its window holds [\d,]+ values, and the limit is"):
        run(source, output, tw.ops.median(size=65535))


def test_convolution_with_weights_larger_than_the_array(source, output, monkeypatch):
    monkeypatch.setattr(filters, "_CALL_COST", 0)  # So that it goes row by row.
    write(source, data := noise((6, 7, 9), "float64"), 4)
    weights = np.random.default_rng(0).uniform(-1, 1, (15, 21, 61))
    run(source, output, tw.ops.convolve(weights=weights))
    np.testing.assert_allclose(read(output), windows(data, weights.shape, "reflect") @ weights.ravel()[::-1], atol=1e-8)


def test_tiles_grow_to_the_reach_of_a_wide_filter(source, output):
    write(source, np.zeros((512, 512), "u1"), 16)
    tiles = [run(source, output, tw.ops.gaussian(sigma=sigma), dry_run=True).plan["tile"] for sigma in (2, (2, 100))]
    assert tiles[0][1] <= 128
    assert tiles[1][1] == 512


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_chain_of_a_hundred_steps(mode, source, output):
    write(source, data := noise((300, 24), "float64"), (75, 24), compressors=None)
    with at_most(16 << 20) as options:
        run(source, output, *[tw.ops.uniform(size=3, mode=mode)] * 100, tile=(75, 24), **options)
    expected = functools.reduce(lambda x, _: ndimage.uniform_filter(x, 3, mode=mode), range(100), data)
    np.testing.assert_allclose(read(output), expected, atol=1e-9)


def test_a_chain_that_wraps_calls_each_step_once_for_each_part(source, output, tmp_path):
    @tw.task(halo=1, mode="wrap")
    def shifted(tile, *, log: str):
        with open(log, "a") as file:
            print(tile.shape, file=file)
        tile[...] = tw.backend(tile)[0].roll(tile, (1, -1), (0, 1))  # In place, which no other part may see.
        return tile

    write(source, data := noise((128, 128)), 64)
    run(source, output, *[shifted(log=str(tmp_path / "log"))] * 20, tile=64)
    assert_same(read(output), np.roll(data, (20, -20), (0, 1)))
    assert len(lines(tmp_path / "log")) < 2 * 4 * 4 * 20  # Four tiles of four parts, and the halo's check.


def test_a_chain_of_tasks_whose_tiling_matters(source, output):
    @tw.task(halo=None)
    def from_least(tile):
        return tile - tile.min()

    write(source, expected := noise((24, 24), "uint8"), 8)
    run(source, output, *[tw.ops.maximum(size=3), from_least] * 12, tile=8)
    for _ in range(12):
        tiles = ndimage.maximum_filter(expected, 3).reshape(3, 8, 3, 8)
        expected = (tiles - tiles.min(axis=(1, 3), keepdims=True)).reshape(24, 24)
    assert expected.any()
    assert_same(read(output), expected)


def test_a_thousand_steps_run_and_one_more_is_refused(source, output, fresh):
    write(source, data := noise((4, 6), "int16").astype("int32"), 4)
    steps = [tw.ops.rescale(offset=1), tw.ops.maximum(size=(1, 1))] * 500
    run(source, output, *steps)
    assert_same(read(output), data + 500)
    assert tw.status(output).state == "complete"
    with pytest.raises(tw.RefusedError, match="1,001 steps, and the limit is 1,000"):
        run(source, fresh(), *steps, tw.ops.copy)
