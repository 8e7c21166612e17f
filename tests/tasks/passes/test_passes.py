"""Jobs whose tiles would not fit in memory are split into passes."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, write
from support.commands import invoke
from support.cubes import computed, stage_count, with_gaps

import tilewright as tw
from tilewright.ops import copy, maximum, reduce, select, transpose

MIB = 1 << 20
MEASURED_RECHUNK = """
import sys
import tilewright as tw

def peak_resident():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

options = {"chunks": "-1,90,120", "memory": "128MiB", "device": "cpu", "inline": True, "quiet": True}
tw.run(*sys.argv[1:], tw.ops.copy, dry_run=True, **options)  # Loads the libraries.
before = peak_resident()
tw.run(*sys.argv[1:], tw.ops.copy, **options)
print(peak_resident() - before)
"""


@tw.task(halo=0, drop_axes=0)
def middle(tile):
    return tw.backend(tile)[0].sort(tile, axis=0)[len(tile) // 2]


@tw.task(halo=(10**6, 0, 0))
def above_least(tile, floor):
    return tile - tile.min(axis=0) + floor


@pytest.mark.parametrize("seed", range(2, 8))
def test_opposite_layouts_are_rechunked(seed, source, output):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers((100, 30, 30), (140, 40, 40)).tolist())
    layouts = [(int(random.integers(1, 3)), *shape[1:]), (shape[0], *random.integers(4, 8, 2).tolist())]
    before, after = layouts[:: 1 if seed % 2 else -1]
    data = with_gaps(random, noise(shape, "float64", seed))
    data[:50] = np.nan
    write(source, data, before, fill_value=np.nan, shards=tuple(2 * n for n in before) if seed > 5 else None)
    shards = tuple(2 * n for n in after) if seed in (2, 3) else "none"
    assert stage_count(run(source, output, copy, chunks=after, shards=shards, memory="768KiB")) > 1
    assert_same(read(output), data)
    assert not (output / ".tilewright/temporary").exists()


@pytest.fixture
def cube(source):
    return write(source, noise((128, 48, 48), "float32"), (1, 48, 48))


def test_steps_are_applied_on_the_way(cube, source, output):
    steps = maximum((1, 3, 3)), select(":,8:"), transpose((1, 2, 0))
    assert stage_count(run(source, output, *steps, chunks=(8, 8, -1), memory=MIB)) > 1
    assert_same(read(output), ndimage.maximum_filter(cube[...], (1, 3, 3))[:, 8:].transpose(1, 2, 0))


def test_a_task_gets_whole_time_series_from_time_slices(cube, source, output, fresh):
    run(source, output, middle, memory=MIB)
    assert_same(read(output), np.sort(cube[...], axis=0)[64])
    assert zarr.open_array(output).chunks == (48, 48)
    write(floor := fresh(), noise(cube.shape, "float32", 1), cube.chunks)
    run(source, series := fresh(), above_least, inputs={"floor": floor}, memory=MIB)
    assert_same(read(series), cube[...] - cube[...].min(axis=0) + read(floor))


def test_the_halo_of_a_task_in_a_later_pass_is_checked(cube, source, output):
    centred = tw.task(halo=0)(lambda tile: tile - tile.mean())
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, reduce(0), centred, memory=MIB)


def test_an_edit_recomputes_what_depends_on_it_under_any_budget(cube, source, output):
    first = run(source, output, copy, chunks=(-1, 8, 8), memory=MIB)
    assert run(source, output, copy, chunks=(-1, 8, 8)).objects.computed == 0
    cube[3, 0, 0] = 1
    again = run(source, output, copy, chunks=(-1, 8, 8))
    assert computed(again) < computed(first) / 2
    assert_same(read(output), cube[...])
    assert not (output / ".tilewright/temporary").exists()


def test_temporary_chunks_that_come_out_with_other_bytes_do_no_harm(cube, source, output, monkeypatch):
    options = {"chunks": (-1, 4, 4), "memory": MIB}
    run(source, output, maximum((1, 3, 3)), **options)
    (output / "c/0/0/0").unlink()
    monkeypatch.setitem(tw.storage.arrays.output_layout.COMPRESSORS["blosc"], "shuffle", 2)
    run(source, output, maximum((1, 3, 3)), **options)
    assert_same(read(output), ndimage.maximum_filter(cube[...], (1, 3, 3)))


@pytest.mark.parametrize("words", [["copy", "--chunks", "-1,16,16"], ["reduce", "axis=0"]])
def test_a_dry_run_shows_the_passes_of_ten_years_of_hourly_maps(words, source, output):
    zarr.create_array(source, shape=(87_600, 721, 1440), chunks=(1, 721, 1440), dtype="float32")
    said = invoke("run", source, output, *words, "--inline", "--dry-run", "--memory", "2GiB").output
    assert "GiB in the output, deleted at the end" in said
    assert not output.exists()


@pytest.mark.parametrize(("step", "chunks"), [(reduce(0), None), (copy, (-1, 16, 32))])
def test_a_cube_ten_times_the_budget_stays_within_it(step, chunks, source, output):
    data = noise((320, 256, 256), "float32")
    write(source, data, (1, 256, 256), compressors=None)
    run(source, output, step, chunks=chunks, device="cpu", dry_run=True)  # Loads the libraries.
    tracemalloc.start()
    try:
        run(source, output, step, chunks=chunks, device="cpu", memory=8 * MIB)
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB  # With Python's own objects.
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(read(output), data if chunks else data.mean(0, "float64"), rtol=1e-6)


def test_the_resident_memory_of_a_rechunk_stays_within_the_budget(source, output):
    """It includes what the C library keeps of freed buffers, which tracemalloc does not see."""
    data = noise((144, 360, 720), "uint32")
    write(source, data, (1, 360, 720), compressors=zarr.codecs.BloscCodec(cname="lz4"))
    growth = int(subprocess.check_output([sys.executable, "-c", MEASURED_RECHUNK, source, output]))
    assert 32 * MIB < growth < 128 * MIB
    assert_same(zarr.open_array(output)[:, :90, -120:], data[:, :90, -120:])
