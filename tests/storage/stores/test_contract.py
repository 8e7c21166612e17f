"""What every kind of store must do. The tests run on a folder and on each kind of bucket."""

import contextlib
import os
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash
import zarr
from scipy import ndimage
from support import assert_same, noise, read, recorded, run, run_accepting, wait_until, write

import tilewright as tw
from tilewright.core.errors import FencedError
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stores.remote import staging as bucket_staging
from tilewright.storage.stores.remote import upload
from tilewright.storage.stores.staging import read_checksum
from tilewright.storage.stores.store import ABSENT

ERODE = tw.ops.minimum(size=3)
# Google's stand-in is moto again, so it sits out the longer tests.
long = pytest.mark.parametrize("place", ["folder", "s3", "az", "seaweed"], indirect=True)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "_REMOTE_BEAT_SECONDS", 0.5)


def take(place):
    return lease.Lease(store_at(place), RunStatus(), lambda: None)


@pytest.fixture
def held(place):
    holding = take(place())
    yield holding.staging
    holding.release("complete")


def test_objects_are_read_listed_and_versioned(place):
    here, twin = place(), place()
    for key, data in {"c/0/0": b"0123456789", "c/0/1": b"", "c/1": b"x", "c/.d/0": b"x", "cc/0/0": b"x"}.items():
        here[key] = data
    store = pickle.loads(pickle.dumps(store_at(f"{here}/zarr.json")))
    assert store == store_at(f"{here}/")
    assert store.exists()
    assert store.path_from(store_at(twin)) == "../é0.zarr"
    assert (store.get("c/0/1"), store.get("c/0/2"), store.version("c/0/2")) == (b"", None, ABSENT)
    assert (sorted(store.names("c")), store.names("none")) == ([".d", "0", "1"], [])
    assert dict(store.walk("c", 2)) == {key: store.version(key) for key in ("c/0/0", "c/0/1")}
    for first in (None, (0, 2), (-4, 4), (-40, 40)):
        with store.open("c/0/0", first) as reader:
            reader.prefetch([(1, 2), (5, 3)])
            assert reader.read_into(buffer := memoryview(bytearray(8)), 5) == 5
            assert (reader.read(1, 2), reader.read(0, 99), buffer[:5]) == (b"12", b"0123456789", b"56789")
            assert reader.version == store.version("c/0/0")
    assert read_checksum(store, "c/0/1")[1] == xxhash.xxh3_64_intdigest(b"")
    before = store.version("c/0/0")
    time.sleep(0.01)
    here["c/0/0"] = b"9876543210"
    assert store.version("c/0/0") != before


@pytest.mark.parametrize("size", [10, 11 << 20], ids=["small", "in parts"])
def test_a_draft_appears_whole_or_not_at_all(size, held, monkeypatch):
    monkeypatch.setattr(upload, "MAX_BUFFERED_BYTES", 1 << 20)
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)
    data, store = noise(size, "u1").tobytes(), held.store
    held.put("c/0", b"old")
    for commit in (False, True):
        with contextlib.closing(held.draft("c/0")) as draft:
            for piece in (data[:3], data[3:-3], memoryview(data)[-3:]):
                draft.append(piece)
            assert store.get("c/0") == b"old"
            stored = commit and draft.commit()
    version = stored[0]._replace(ctime=store.version("c/0").ctime)  # Putting a file in place changes that.
    assert (version, stored[1]) == read_checksum(store, "c/0") == (store.version("c/0"), xxhash.xxh3_64_intdigest(data))
    assert dict(store.walk("c", 1)) == {"c/0": version}


def test_a_fenced_writer_changes_nothing(place, monkeypatch):
    monkeypatch.setattr(bucket_staging, "TRUSTED_SECONDS", 0)
    first = take(here := place())
    revoked, other = first.staging.delegate("a"), first.staging.delegate("b")
    revoked.put("kept/0", b"kept")
    first.staging.revoke(revoked)
    other.put("kept/1", b"kept")

    def assert_fenced(writer):
        changes = (
            lambda: writer.put("kept/0", b"late"),
            lambda: writer.add("new", b"late"),
            lambda: writer.remove("kept/0"),
            lambda: writer.remove_folder("kept"),
        )
        for change in changes:
            with pytest.raises(FencedError):
                change()

    assert_fenced(revoked)
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    second = take(here)
    assert_fenced(other)
    assert_fenced(first.staging)
    wait_until(lambda: first.lost)
    first.release("failed")
    second.release("complete")
    assert here.keys() == [".tilewright/lease/2", "kept/0", "kept/1"]
    assert (here["kept/0"], lease.latest_holder(store_at(here)).status.state) == (b"kept", "complete")


def test_to_remove_what_is_absent_is_no_error(held):
    held.put("c/1", b"")
    held.remove_all(["c/0", "c/1", "c/2"])
    held.remove("c/1")
    held.remove_folder("none")
    assert held.store.names("c") == []


def test_of_many_contenders_one_wins(place):
    here = place()

    def contend(_):
        with contextlib.suppress(tw.SuspendedError):
            return take(here)

    with ThreadPoolExecutor(6) as threads:
        (winner,) = filter(None, threads.map(contend, range(6)))
    winner.staging.put("proof", b"")
    winner.release("complete")


@long
@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": 8}], ids=str)
def test_a_rerun_computes_just_what_changed(layout, place, source, fresh):
    array = write(source, noise((8, 32)) | 1, 8 if "zarr_format" in layout else 2, **layout)
    there, output = place().upload(source), place()
    key = "c/0/{}".format if "shards" in layout else "0.{}".format

    def computed():
        count = run_accepting(there, output, ERODE).objects.computed
        assert_same(read(output.download(fresh())), ndimage.minimum_filter(array[...], 3))
        return count

    assert computed() == 4
    output[key(1)] = output[key(1)]  # A new stamp at most, so its checksum vouches for it.
    del output[key(2)]
    output[key(3)] = output[key(3)][::-1]
    with pytest.raises(tw.FailedError, match=f"{key(2)}, {key(3)}. Run"):
        tw.verify(output)
    assert (tw.status(output).state, computed()) == ("failed", 2)
    array[:, :8] = 0
    del there[key(0)]
    assert computed() == 2
    assert key(0) not in output.keys()  # noqa: SIM118
    assert tw.verify(output).state == "complete"


def test_overwrite_replaces_a_zarr_store_and_nothing_else(place, source, fresh):
    write(source, data := noise((8, 8)), 4)
    run(source, group := fresh(), tw.ops.copy, pyramid=1)
    output = place().upload(group)
    for stray in ("thesis.tex", "0/c/0/notes.txt"):
        output[stray] = b"precious"
        with pytest.raises(tw.RefusedError, match=f"it holds {stray}"):
            run(source, output, ERODE, overwrite=True)
        del output[stray]
    run(source, output, ERODE, zarr_format=2, overwrite=True)
    with pytest.raises(tw.RefusedError, match="holds a different job"):
        run(source, output, tw.ops.copy)
    assert [run(source, output, tw.ops.copy, overwrite=True).objects.computed for _ in range(2)] == [4, 0]
    assert {key.split("/")[0] for key in output.contents()} == {".tilewright", "c", "zarr.json"}
    assert_same(read(output.download(fresh())), data)


def test_overwrite_knows_a_group_that_lists_its_arrays_for_a_group(place, source, fresh):
    write(source, data := noise((4, 4)), 4)
    run(source, group := fresh(), tw.ops.copy, pyramid=1)
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(group)
    output = place().upload(group)
    output["2024/06"] = b"precious"  # In an array, this would pass for a chunk.
    with pytest.raises(tw.RefusedError, match="it holds 2024/06"):
        run(source, output, tw.ops.copy, overwrite=True)
    del output["2024/06"]
    run(source, output, tw.ops.copy, overwrite=True)
    assert_same(read(output.download(fresh())), data)


@long
def test_pause_keeps_finished_tiles_and_partial_results(place, source, fresh, tmp_path):
    @tw.task(halo=0)
    def count_up(tile, context, *, folder: str):
        def step(values):
            with open(f"{folder}/steps", "a") as log:
                log.write(".")
            time.sleep(0.05 * (context.origin != (0,) and not os.path.exists(f"{folder}/hurry")))
            return values + 1

        return context.iterate(step, tile, 1000)

    write(source, np.arange(2), 1)
    output, step = place(), count_up(folder=str(tmp_path))
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(run, source, output, step, tile=1, check=False)
        wait_until(lambda: recorded(output) or running.done())
        assert tw.status(output).state == "running"
        with pytest.raises(tw.SuspendedError, match="held by another run"):
            run(source, output, step)
        paused = tw.pause(output)
        assert isinstance(running.exception(), tw.SuspendedError)
    assert (paused.state, paused.objects.done, len(output.keys(".tilewright/partial"))) == ("suspended", 1, 1)
    (tmp_path / "hurry").touch()
    run(source, output, step)
    assert len((tmp_path / "steps").read_text()) == 2000
    assert read(output.download(fresh())).tolist() == [1000, 1001]
    assert not output.keys(".tilewright/partial") + output.keys(".tilewright/tmp")
