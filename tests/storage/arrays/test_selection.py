"""Chunks that need no computing: outside a region or mask, or with no stored source."""

import shutil

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, chunk_files, job_of, noise, read, run, run_job, write

import tilewright as tw

ERODE = tw.ops.minimum(size=3)


def test_a_coarse_mask_set_only_in_its_last_cell_selects_the_last_chunk(source, output, fresh):
    write(source, data := noise(1000) | 1, 100)
    write(mask := fresh(), np.arange(25) == 24, 10)
    result = run(source, output, tw.ops.copy, mask=mask)
    assert (result.objects.total, result.objects.computed) == (1, 1)
    assert_same(read(output), np.where(np.arange(1000) < 900, 0, data).astype("u2"))
    assert tw.verify(output).objects.done == 1


@pytest.mark.parametrize("seed", range(8))
def test_just_the_chunks_under_the_mask_and_in_the_region_are_read_and_computed(seed, source, output, fresh):
    random = np.random.default_rng(seed)
    factors, cells = random.integers(1, 5, 2), random.integers(4, 10, 2)
    write(
        source,
        data := noise((2, *factors * cells), seed=seed) | 1,
        (1, 5, 3),
        shards=(2, 5, 6) if seed % 4 == 0 else None,
    )
    coarse = random.random(cells) < 0.08
    write(mask := fresh(), coarse.astype("f4"), 3, fill_value=np.nan if seed % 2 else 1)
    chosen = np.kron(coarse, np.ones((2, *factors), bool))
    chosen[:, :, -2:] = False
    # The region and the mask each select whole objects.
    expected, objects = np.zeros_like(data), zarr.open_array(source).shards or (1, 5, 3)
    whole = np.kron(coarse, np.ones((2, *factors), bool))
    for index in np.ndindex(*(-(-n // c) for n, c in zip(data.shape, objects, strict=True))):
        box = tuple(slice(i * c, (i + 1) * c) for i, c in zip(index, objects, strict=True))
        if whole[box].any() and box[2].start < data.shape[2] - 2:
            expected[box] = ndimage.minimum_filter(data, (1, 3, 1))[box]
        elif seed % 4 and not whole[box[0], :, box[2]].any():
            (source / "c" / "/".join(map(str, index))).write_bytes(b"reading this would fail")
    run(source, output, tw.ops.minimum(size=(1, 3, 1)), mask=mask, region=np.s_[:, :, :-2])
    assert_same(read(output), expected)
    assert expected[chosen].all()


def test_a_mask_binned_by_a_factor_that_does_not_divide_still_covers_its_cells(source, output, fresh):
    write(source, np.ones(101, "u1"), 1)
    write(mask := fresh(), np.arange(11) == 9, 11)
    run(source, output, tw.ops.copy, mask=mask)
    assert read(output)[90:100].all()
    assert not read(output)[:80].any()


def test_an_edited_mask_adds_and_removes_chunks_but_a_narrower_region_is_another_job(source, output, fresh):
    write(source, data := noise(8) | 1, 2)
    array = write(mask := fresh(), np.array([1, 1, 0, 0], "u1"), 2)
    run(source, output, tw.ops.copy, mask=mask)
    array[:] = 0, 1, 1, 0
    assert run(source, output, tw.ops.copy, mask=mask).objects.computed == 1
    assert_same(read(output), data * np.repeat(array[:], 2))
    for changed in ({}, {"mask": mask, "region": "2:"}):
        with pytest.raises(tw.RefusedError, match="different job"):
            run(source, output, tw.ops.copy, **changed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "3"}, "START:STOP"),
        ({"region": np.s_[::2]}, "START:STOP"),
        ({"region": "9:12"}, "selects nothing"),
        ({"region": ":,:,:"}, "selects nothing"),
        ({"mask": (9, 2)}, "as many pixels or fewer"),
        ({"mask": (1, 2, 2)}, "spans the source's axes"),
        ({"nodata": -1}, "a value of uint16"),
    ],
)
def test_a_selection_that_does_not_fit_is_refused(options, message, source, output, fresh):
    write(source, noise((8, 8)), 4)
    if "mask" in options:
        write(mask := fresh(), np.ones(options["mask"], bool), 1)
        options = {"mask": mask}
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, ERODE, **options)
    assert not output.exists()


def test_absent_chunks_cost_no_tile_and_stay_checked(source, output):
    array = zarr.create_array(source, shape=(4000, 4000), chunks=(4, 4), dtype="u2")
    array[8:12, 8:12] = 1000
    result, tally = run_job(job_of(source, output, tw.ops.gaussian(0.5), tw.ops.threshold(1)))
    assert (result.objects.computed, result.objects.total) == (10**6, 10**6)
    assert tally.totals["tiles"] <= 9
    assert_same(
        zarr.open_array(output)[:20, :20], (ndimage.gaussian_filter(array[:20, :20] * 1.0, 0.5) > 1.5).view("u1")
    )
    assert tw.status(output).objects.done == 10**6

    (output / "c/500").mkdir()
    shutil.copy(output / "c/2/2", output / "c/500/500")
    with pytest.raises(tw.FailedError, match="c/500/500"):
        tw.verify(output)
    array[8:12, 8:12], array[-1, -1] = 0, 1000
    run(source, output, tw.ops.gaussian(0.5), tw.ops.threshold(1), accept=["missing-source", "lost-edits"])
    assert list(chunk_files(output)) == ["c/999/999"]
    (output / ".tilewright/omitted/0").write_bytes(b"damaged")
    assert tw.status(output).state != "complete"
    run(source, output, tw.ops.gaussian(0.5), tw.ops.threshold(1))
    assert tw.verify(output).state == "complete"


@pytest.mark.parametrize("step", [tw.ops.rescale(offset=1), tw.ops.maximum(3, mode="constant", cval=1)], ids=str)
def test_absent_chunks_are_computed_if_fill_does_not_give_fill(step, source, output):
    zarr.create_array(source, shape=(8,), chunks=(2,), dtype="u1")
    run(source, output, step)
    assert read(output)[0] == 1


def test_the_no_data_value_can_be_given_or_denied(source, fresh):
    write(source, np.array([5, 0, 7, 9], "u1"), 2, attributes={"nodata": 0})
    for nodata, expected in [(None, [5, 0, 7, 7]), ("none", [0, 0, 0, 7]), ("7", [0, 0, 7, 9])]:
        run(source, output := fresh(), ERODE, nodata=nodata)
        assert read(output).tolist() == expected
        run(source, chain := fresh(), ERODE, ERODE, nodata=nodata)
        run(output, again := fresh(), ERODE)
        assert_same(read(again), read(chain))
