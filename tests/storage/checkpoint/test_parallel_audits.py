"""Audits, `status` and `verify` keep many file-system calls in flight, whatever the shape of the grid."""

import itertools
import os
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from support import assert_same, job_of, noise, read, run, write
from support.power_cuts import before_each_native_look

import tilewright as tw
from tilewright.storage.arrays.listing.objects import presence_mask, scan
from tilewright.storage.checkpoint import checksums
from tilewright.storage.checkpoint.ledger import Ledger, Record
from tilewright.storage.locations import store_at
from tilewright.storage.native import files
from tilewright.storage.stores import disk, folder_threads
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.folder_staging import FolderStaging

AT_ONCE = 12
CHUNKS = 300


@pytest.fixture
def overlapping(monkeypatch):
    """Holds back a function's first calls until AT_ONCE are under way, and gives a test of whether they were.

    Only the calls that `counts` accepts are held. No time passes unless they are made one after another.
    """

    def watch(owner, name, counts=lambda *_: True):
        original, arrivals, met = getattr(owner, name), itertools.count(1), threading.Event()
        late = threading.Event()

        def held(*arguments):
            if counts(*arguments):
                if next(arrivals) == AT_ONCE:
                    met.set()
                if not met.wait(60):
                    late.set()  # An error would be lost if the C library made this call.
                assert not late.is_set(), f"The calls of {name} do not overlap."
            return original(*arguments)

        monkeypatch.setattr(owner, name, held)
        return lambda: met.is_set() and not late.is_set()

    return watch


@pytest.fixture
def native():
    """Has `stat` and `list`, which are called with a path before each such system call of the C library."""
    calls = SimpleNamespace(stat=lambda _: None, list=lambda _: None)
    with before_each_native_look(lambda call, path: getattr(calls, call)(path)):
        yield calls


def within(folder):
    """Accepts the calls for the chunks of one array."""
    return lambda path: path.is_relative_to(folder)


@pytest.mark.parametrize(
    ("grid", "zarr_format"), [((CHUNKS,), 3), ((CHUNKS, 1, 1), 3), ((2, CHUNKS // 2), 3), ((15, 20), 2)], ids=str
)
def test_a_rerun_and_verify_look_at_many_chunks_at_once(grid, zarr_format, source, output, overlapping, native):
    write(source, noise(grid) | 1, 1, zarr_format=zarr_format)
    run(source, output, tw.ops.copy, chunks=1)
    overlapped = [overlapping(native, "stat", within(array)) for array in (source, output)]
    assert run(source, output, tw.ops.copy, chunks=1).objects.computed == 0
    overlapped.append(overlapping(files, "read_files"))
    assert tw.verify(output).state == "complete"
    assert all(met() for met in overlapped)


@pytest.mark.parametrize("axis", [1, 2])
def test_status_lists_many_folders_at_once_at_every_depth(axis, source, output, overlapping, native):
    write(source, noise((60, 1, 5)) | 1, 1)
    run(source, output, tw.ops.copy, chunks=1)
    (output / "c/41/0/3").unlink()
    overlapped = overlapping(native, "list", lambda path: path.parents[axis] == output)
    assert tw.status(output).outputs[0].missing == ["c/41/0/3"]
    assert overlapped()


def test_a_folder_for_each_plane_is_not_listed(source, output, monkeypatch):
    write(source, noise((20, 1, 2)) | 1, 1)
    listed, original = [], files.list_folders
    monkeypatch.setattr(files, "list_folders", lambda *given: listed.append(len(given[2])) or original(*given))
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    assert presence_mask(array.store, array.layout).all()
    assert listed == [1]


@pytest.mark.parametrize("grid", [(9, 1, 1), (9, 2, 2), (9, 3, 5)], ids=str)
@pytest.mark.parametrize("key", ["c/4", "c/4/0", "c/4/0/0"])
def test_a_broken_link_at_any_depth_does_not_pass_for_fill(grid, key, source, output):
    write(source, noise(grid) | 1, 1)
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    shutil.move(source / key, away := source.with_name("away"))
    absent = set(range(array.layout.total)) - set(dict(scan(array.store, array.layout, lambda: None)))
    assert absent == {n for n, at in enumerate(np.ndindex(grid)) if f"{array.layout.key(at)}/".startswith(f"{key}/")}
    (source / key).symlink_to(away)
    assert len(list(scan(array.store, array.layout, lambda: None))) == array.layout.total
    away.rename(source.with_name("gone"))
    with pytest.raises(tw.FailedError, match=f"{key} is a link to something that is missing"):
        list(scan(array.store, array.layout, lambda: None))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_folders_that_the_library_cannot_list_are_listed_by_the_store(zarr_format, source, output, monkeypatch):
    keys = {"chunk_key_encoding": {"name": "v2", "separator": "/"}} if zarr_format == 2 else {}
    write(source, data := noise((3, 4, 5)) % 3, 1, zarr_format=zarr_format, **keys)
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    monkeypatch.setattr(files, "list_folders", lambda *_: np.zeros(0, np.int64))
    assert_same(presence_mask(array.store, array.layout), data.ravel() != 0)


def test_verify_finds_damage_in_files_of_every_size(source, output, monkeypatch):
    monkeypatch.setattr(checksums, "_SMALL_BYTES", 200)
    data = noise((40, 128)) | 1
    data[::2] = 1  # These compress to a small file, and the others do not.
    write(source, data, (1, 128))
    run(source, output, tw.ops.copy, chunks=(1, 128))
    for row, extra in {4: b"", 7: b"", 20: b"x" * 5000}.items():
        status = (file := output / f"c/{row}/0").stat()
        file.write_bytes(file.read_bytes()[::-1] + extra)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(tw.FailedError) as raised:
        tw.verify(output)
    assert raised.value.result.outputs[0].damaged == ["c/4/0", "c/7/0", "c/20/0"]
    assert run(source, output, tw.ops.copy, chunks=(1, 128)).objects.computed == 3
    assert_same(read(output), data)


def test_the_batches_of_a_ledger_are_read_and_removed_many_at_once(tmp_path, overlapping):
    (staging := FolderStaging(store_at(tmp_path), "staging")).open()
    ledger = Ledger(staging.store, "00" * 16, 0, (CHUNKS,))
    for number in range(CHUNKS):
        ledger.publish(staging, [Record(number, 1, 1, 1)])
    overlapped = [overlapping(FolderStore, "version"), overlapping(FolderStore, "get"), overlapping(disk, "rename")]
    ledger.compact(staging, ledger.batch_names())
    assert all(met() for met in overlapped)
    assert (len(ledger.batch_names()), ledger.recorded().all()) == (1, True)


def test_a_walk_looks_at_many_folders_and_files_at_once(tmp_path, overlapping):
    write(tmp_path, noise((20, 2)) | 1, 1)
    overlapped = [overlapping(FolderStore, "names", lambda _, key: key != "c"), overlapping(FolderStore, "version")]
    assert len(dict(store_at(tmp_path).walk("c", 2))) == 40
    assert all(met() for met in overlapped)


def test_many_slices_are_looked_at_at_once(tmp_path, output, overlapping, monkeypatch):
    monkeypatch.setattr("tilewright.storage.formats.array_file.CHUNK_BYTES", 1)
    (folder := tmp_path / "slices").mkdir()
    for number in range(CHUNKS):
        tifffile.imwrite(folder / f"z{number}.tif", np.ones((2, 2), "u1"))
    array = job_of(folder, output, tw.ops.copy).stages[0].inputs["source"]
    overlapped = overlapping(array.store.reader_class, "file_stamps")
    assert len(list(scan(array.store, array.layout, lambda: None))) == CHUNKS
    assert overlapped()


def test_maps_within_maps_finish_and_give_their_threads_back(monkeypatch):
    monkeypatch.setattr(folder_threads, "_spare_threads", spare := threading.BoundedSemaphore(3))
    sums = folder_threads.threaded_map(lambda n: sum(folder_threads.threaded_map(abs, range(n))), range(70))
    assert list(sums) == [sum(range(n)) for n in range(70)]
    with pytest.raises(ZeroDivisionError):
        list(folder_threads.threaded_map(lambda n: 1 / n, range(-80, 80)))
    assert all(spare.acquire(blocking=False) for _ in range(3))
