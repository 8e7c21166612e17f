"""A source is unchanged if its content is, whatever its times say."""

import errno
import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, snapshot, write

import tilewright as tw
from tilewright.storage.arrays.listing import local as local_listing
from tilewright.storage.arrays.source import Source
from tilewright.storage.stores import disk
from tilewright.tasks.worker import visibility

ERODE = tw.ops.minimum(size=3)


def keeping_times(root, edit):
    """Makes an edit and sets every modification time back, as unpacking an archive does."""
    times = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    edit()
    for path, time in times.items():
        os.utime(path, ns=(time, time))


def stored_arrays(root):
    return {key: file for key, file in snapshot(root).items() if ".tilewright" not in key and "zarr.json" not in key}


def touch_all(root):
    for path in root.rglob("*"):
        os.utime(path, ns=(7, 7))


@pytest.mark.parametrize("shards", [None, 8])
def test_an_edit_that_keeps_size_and_time_is_seen(shards, source, output):
    array = write(source, data := noise((16, 16)), 4, shards=shards, compressors=None)
    run(source, output, ERODE, shards="none")
    data[1, 1] = 0
    keeping_times(source, lambda: array.__setitem__((1, 1), 0))
    assert run(source, output, ERODE, shards="none").objects.computed == 4  # Not all around its shard.
    assert_same(read(output), ndimage.minimum_filter(data, 3))


@pytest.mark.parametrize("kind", ["npy", "tiff", "slices"])
def test_such_an_edit_of_a_file_is_seen(kind, tmp_path, output):
    (root := tmp_path / "files").mkdir()
    path, data = {"npy": root / "a.npy", "tiff": root / "a.tif", "slices": root}[kind], noise((5, 8, 8))
    savers = {
        "npy": lambda: np.save(path, data),
        "tiff": lambda: tifffile.imwrite(path, data),
        "slices": lambda: [tifffile.imwrite(root / f"z{z}.tif", plane) for z, plane in enumerate(data)],
    }
    savers[kind]()
    run(path, output, tw.ops.copy)
    touch_all(root)
    assert run(path, output, tw.ops.copy).objects.computed == 0
    data[2, 2, 2] += 1
    keeping_times(root, savers[kind])
    run(path, output, tw.ops.copy)
    assert_same(read(output), data)


@pytest.mark.parametrize("seed", range(10))
def test_a_copy_that_loses_the_times_costs_one_read(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    shape, chunks = (tuple(random.integers(2, most, 2).tolist()) for most in (24, 6))
    data = noise(shape) * (random.random(shape[0]) < 0.7)[:, None]
    write(tmp_path / "a/in", data, chunks, shards=(2 * chunks[0], chunks[1]) if seed % 2 else None)
    steps = [
        [tw.ops.maximum(size=(3, 6), mode="wrap")],
        [tw.ops.downsample(factor=3), tw.ops.uniform(size=3)],
        [tw.ops.label],
        [tw.ops.threshold(level=30000), tw.ops.label],
        [tw.task(halo=1, drop_axes=0)(lambda tile: tile.max(axis=0))],
    ][seed // 2]
    options = {"chunks": 3, "shards": 6 if seed % 3 else "none", "pyramid": 1 if seed // 2 < 4 else False}
    run(tmp_path / "a/in", tmp_path / "a/out", *steps, **options)
    shutil.copytree(tmp_path / "a", copy := tmp_path / "b", copy_function=shutil.copyfile)
    before = stored_arrays(copy / "out")
    assert run(copy / "in", copy / "out", *steps, **options, tile=6).objects.computed == 0
    assert stored_arrays(copy / "out") == before
    monkeypatch.setattr(Source, "read", lambda *_: pytest.fail("The new times were not recorded."))
    assert run(copy / "in", copy / "out", *steps, **options).objects.computed == 0


def test_a_dry_run_says_what_it_would_compare(source, output):
    write(source, noise((8, 8)), 4)
    run(source, output, tw.ops.copy)
    os.utime(source / "c/0/0")
    assert run(source, output, tw.ops.copy, dry_run=True).plan["compare"] == 1


def test_an_output_that_cannot_be_written_is_compared_all_the_same(source, output, monkeypatch):
    array = write(source, noise((8, 8)), 4)
    run(source, output, ERODE)

    def read_only(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(disk, "make_folder", read_only)
    touch_all(source)
    assert run(source, output, ERODE).objects.reused == 4
    array[0, 0] += 1
    with pytest.raises(tw.FailedError, match="Read-only"):
        run(source, output, ERODE)


def test_a_saved_iteration_is_for_the_content_that_it_was_made_from(source, output, monkeypatch):
    monkeypatch.setattr("tilewright.tasks.compute.context.SAVE_SECONDS", 0)
    monkeypatch.setenv("STEPS_ALLOWED", "2")

    @tw.task(halo=0)
    def count_up(tile, context):
        def step(state):
            assert int(state[1]) < int(os.environ["STEPS_ALLOWED"])
            return state[0] + 1, state[1] + 1

        return context.iterate(step, (tile, tw.backend(tile)[0].zeros((), int)), 4)[0]

    array = write(source, np.arange(1, 5, dtype="u1"), 4, compressors=None)
    with pytest.raises(tw.FailedError):
        run(source, output, count_up)
    assert list(output.glob(".tilewright/partial/*/*"))
    keeping_times(source, lambda: array.__setitem__(0, 100))
    monkeypatch.setenv("STEPS_ALLOWED", "4")
    run(source, output, count_up)
    assert read(output).tolist() == [104, 6, 7, 8]


def test_ctimes_that_move_by_themselves_are_given_up(source, output, monkeypatch, capsys):
    write(source, data := noise((8, 8)), 4)
    ticks, original = iter(range(1, 10**6)), local_listing._completed

    def with_new_ctimes(*arguments):
        chunks = original(*arguments)
        chunks["ctime"] = next(ticks)
        return chunks

    monkeypatch.setattr(local_listing, "_completed", with_new_ctimes)
    assert run(source, output, tw.ops.copy).objects.computed == 4
    assert "ctimes no longer count" in capsys.readouterr().err
    run(source, output, tw.ops.copy)
    assert "Comparing" not in capsys.readouterr().err
    zarr.open_array(source)[0, 0] = data[0, 0] = 5
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)


def test_ctimes_that_nodes_disagree_on_are_given_up(source, output, monkeypatch, capsys):
    write(source, noise((8, 8)), 4)
    original = visibility._require_same_source

    def on_another_node(array, sample):
        return original(array, {key: [size, stamp, ctime + 1] for key, (size, stamp, ctime) in sample.items()})

    monkeypatch.setattr(visibility, "_require_same_source", on_another_node)
    run(source, output, tw.ops.copy)
    assert "nodes disagree" in capsys.readouterr().err
    keeping_times(source, lambda: None)
    run(source, output, tw.ops.copy)
    assert "Comparing" not in capsys.readouterr().err
