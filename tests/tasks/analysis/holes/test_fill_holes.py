"""Filling holes, against SciPy on the whole array."""

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import assert_same, read, run, run_accepting, write
from support.commands import invoke

import tilewright as tw
from tilewright.tasks.analysis.label.components import Labeller

fill_holes = tw.ops.fill_holes


def expected(mask, axes=None, connectivity=1):
    axes = list(range(mask.ndim) if axes is None else axes)
    last = range(-len(axes), 0)
    slices = np.moveaxis(mask != 0, axes, last).copy()
    for index in np.ndindex(slices.shape[: -len(axes)]):
        slices[index] = ndimage.binary_fill_holes(
            slices[index], ndimage.generate_binary_structure(len(axes), connectivity)
        )
    return np.moveaxis(slices, last, axes).astype("u1")


def porous(shape, seed=0, density=0.65):
    return np.random.default_rng(seed).random(shape) < density


def ring(size=24):
    values = np.zeros((size, size), "u1")
    values[1:-1, 1:-1] = 1
    values[2:-2, 2:-2] = 0
    return values


@pytest.mark.parametrize("seed", range(12))
def test_any_volume_is_filled_as_scipy_fills_it(seed, source, output):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 5))
    shape = random.integers(1, (100, 36, 14, 7)[rank - 1], rank)
    chunks = random.integers(2, (30, 12, 8, 5)[rank - 1], rank)
    axes = sorted(random.choice(rank, random.integers(1, rank + 1), replace=False).tolist()) if seed % 2 else None
    connectivity = int(random.integers(1, len(axes or shape) + 1)) if seed % 5 == 0 else 1
    mask = porous(shape, seed, random.choice([0.5, 0.7, 0.9]))
    mask[tuple(slice(start := random.integers(n), start + n // 2) for n in shape)] = seed % 4 == 3  # Uniform blocks.
    shards = tuple((chunks * random.integers(1, 4, rank)).tolist()) if seed % 3 == 0 else None
    values = (mask * random.integers(1, 100, shape)).astype(random.choice(["bool", "u1", "i4", "f4"]))
    write(source, values, tuple(chunks.tolist()), shards=shards, zarr_format=2 if seed % 3 == 1 else 3)
    run(source, output, *[tw.ops.threshold(0)] * (seed % 7 < 3), fill_holes(axes, connectivity=connectivity))
    assert_same(read(output), expected(mask, axes, connectivity))


@pytest.mark.parametrize(("shape", "value"), [((), 1), ((0, 4), 0), ((5, 5), 0), ((5, 5), 1)])
def test_arrays_with_nothing_much_in_them(shape, value, source, output):
    write(source, values := np.full(shape, value, "u1"), 2)
    run(source, output, fill_holes)
    assert_same(read(output), values)


def test_a_hole_of_absent_chunks_is_filled_and_follows_edits(source, output):
    array = write(source, ring(), 4)
    for value in (1, 0, 1):
        array[1, 9] = value
        run(source, output, fill_holes)
        assert_same(read(output), expected(array[...]))
        assert read(output)[12, 12] == value


def test_absent_chunks_outside_cost_no_labelling(source, output, monkeypatch):
    array = zarr.create_array(source, shape=(1024, 1024), chunks=(64, 64), dtype="u1")
    array[500:524, 500:524] = ring()
    find, found = Labeller.find, []
    monkeypatch.setattr(Labeller, "find", lambda self, values, at: found.append(at) or find(self, values, at))
    run(source, output, fill_holes)
    assert len(set(found)) <= 4
    assert_same(read(output), expected(array[...]))


@pytest.mark.parametrize(("depth", "words", "axes"), [(5, [], [1, 2, 3]), (5, ["axes=y,x"], [2, 3]), (1, [], [2, 3])])
def test_holes_extend_along_space_or_the_named_axes(depth, words, axes, source, output):
    write(source, mask := porous((2, depth, 9, 9), density=0.8), (2, 2, 4, 4), dimension_names="tzyx")
    invoke("run", source, output, "fill_holes", *words, "--inline")
    assert_same(read(output), expected(mask, axes))
    assert read(output).sum() > mask.sum()


def test_missing_pixels_are_background_and_packed_values_are_physical(source, output):
    values = np.random.default_rng(0).choice([0.0, 2.0, np.nan], (12, 12), p=[0.2, 0.65, 0.15])
    packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -99, "chunks": (4, 4)}
    xarray.Dataset({"v": (("y", "x"), values)}).to_zarr(source, encoding={"v": packing}, consolidated=False)
    run(source, output, fill_holes)
    assert_same(read(output / "v"), expected(values == 2))


def filled_labels(labels, background):
    """Each hole of the mask that one label alone borders gets that label."""
    result = labels.copy()
    holes, count = ndimage.label(ndimage.binary_fill_holes(~background) & background)
    for hole in (holes == number for number in range(1, count + 1)):
        walls = np.unique(labels[ndimage.binary_dilation(hole) & ~hole])
        if len(walls) == 1:
            result[hole & (labels == 0)] = walls[0]
    return result


@pytest.mark.parametrize(("dtype", "ids", "rank"), [("i2", [-32768, 3, 32767], 3), ("u8", [2**64 - 1, 2, 1], 2)])
def test_labels_keep_their_numbers_and_gaps_between_them_stay(dtype, ids, rank, source, output, fresh):
    shape = (24,) * 2 if rank == 2 else (12,) * 3
    labels = np.array(ids, dtype)[np.indices(shape).sum(axis=0) // 9 % 3] * porous(shape, density=0.8)
    labels[(slice(4, 7),) * rank] = 0
    labels[(5,) * rank] = 9
    write(source, labels, 4, attributes={"categorical": True, "nodata": 9})
    run(source, output, fill_holes)
    background = (labels == 0) | (labels == 9)
    assert_same(result := read(output), filled_labels(labels, background))
    assert (labels != 0).sum() < (result != 0).sum() < expected(~background).sum()
    assert zarr.open_array(output).attrs["categorical"]
    run(source, mask := fresh(), fill_holes(labels=False))
    assert_same(read(mask), expected(~background))


def test_a_chain_goes_on_after_it_and_catches_up_with_edits(source, output):
    array = write(source, ring().astype("u2") * 500, 4)
    array[10:13, 10:13] = 500
    for value in (500, 0, 500):
        array[1, 9] = value
        run_accepting(source, output, tw.ops.threshold(400), fill_holes, tw.ops.label)
        assert_same(read(output), ndimage.label(expected(array[...]), output=np.uint32)[0])
        assert read(output).max() == (1 if value else 2)
    assert tw.verify(output).state == "complete"


@tw.task(halo=0)
def times(tile, weights):
    return tile * weights


CHAINS = {
    "filter": ([tw.ops.minimum(2)], {}),
    "twice": ([fill_holes((0, 2)), tw.ops.minimum((1, 1, 2)), fill_holes((0, 1)), tw.ops.label], {}),
    "projection": ([tw.ops.reduce(0, "sum")], {"tile": (12, 6)}),
    "crop": ([tw.ops.select("3,2:"), tw.ops.label], {}),
    "input": ([times()], {}),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_equals_separate_jobs(name, source, output, fresh):
    later, options = CHAINS[name]
    write(source, porous((7, 12, 12)).astype("f4"), (4, 6, 6))
    if name == "input":
        write(weights := fresh(), porous((7, 12, 12), 1).astype("u1"), 5)
        options = {"inputs": {"weights": weights}}
    first = [tw.ops.threshold(0.5), fill_holes((1, 2))]
    run(source, output, *first, *later, **options)
    run(source, previous := fresh(), *first)
    for step in later:
        run(previous, previous := fresh(), step, **options)
    assert_same(read(output), read(previous))


def test_the_halo_of_a_later_task_is_checked(source, output):
    @tw.task(halo=0)
    def erode(tile):
        return tw.backend(tile)[1].minimum_filter(tile, 3)

    write(source, porous((32, 32), density=0.9), 8)
    with pytest.raises(tw.RefusedError, match="halo"):
        run(source, output, fill_holes, erode)


@pytest.mark.parametrize("labels", [False, True])
def test_what_is_not_selected_is_background(labels, source, output):
    write(source, mask := porous((16, 16)).astype("u1"), 4)
    run(source, output, fill_holes(labels=labels), region="4:12,4:")
    mask[:4] = mask[12:] = mask[:, :4] = 0
    assert_same(read(output), expected(mask))


def test_an_image_gets_its_order_of_axes_and_its_pyramid(source, tmp_path):
    write(source, mask := porous((12, 12, 2)), (4, 4, 2), dimension_names="yxc")
    run(source, tmp_path / "out.ome.zarr", fill_holes, pyramid=1)
    assert_same(read(tmp_path / "out.ome.zarr/0"), np.moveaxis(expected(mask, [0, 1]), 2, 0))


def test_a_source_may_grow(source, output):
    array = write(source, ring()[:16], 4)
    run(source, output, tw.ops.threshold(0), fill_holes, tw.ops.label)
    array.append(ring()[16:])
    run(source, output, tw.ops.threshold(0), fill_holes, tw.ops.label)
    assert_same(read(output), expected(ring()).astype("u4"))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"axes": "q"}, "axes"),
        ({"axes": (0, 0)}, "each once"),
        ({"axes": 0, "connectivity": 2}, "from 1, by faces, to 1"),
        ({"labels": True}, "labels are integers"),
    ],
)
def test_refusals(parameters, message, source, output):
    write(source, np.ones((4, 4), "f4"), 2)
    with pytest.raises(tw.RefusedError, match=f"fill_holes: .*{message}"):
        run(source, output, fill_holes(**parameters))
    assert not output.exists()
