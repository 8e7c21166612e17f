"""One live run for each output, and no harm from one that was replaced."""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_same, noise, read, run, snapshot, wait_until, write

import tilewright as tw
from tilewright.core.errors import FencedError
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stores import disk


def take(path):
    return lease.Lease(store_at(path), RunStatus(), lambda: None)


def test_a_live_holder_is_named_and_a_released_one_replaced_at_once(output):
    first = take(output)
    with pytest.raises(tw.SuspendedError, match=f"held by another run .process {os.getpid()} on"):
        take(output)
    first.release("suspended")
    second = take(output)
    assert second.epoch == first.epoch + 1
    with pytest.raises(FencedError):
        first.staging.put("late", b"")
    second.release("complete")


def test_the_heartbeat_outlasts_an_unexpected_error_and_warns_once(output, monkeypatch):
    def encode(status):
        if faults:
            raise faults.pop()
        return original(status)

    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.01)
    held = take(output)
    original, faults, warnings = RunStatus.encode, [RuntimeError("a passing fault")] * 3, []
    monkeypatch.setattr(lease.log, "warning", warnings.append)
    monkeypatch.setattr(RunStatus, "encode", encode)
    wait_until(lambda: not faults, seconds=10)
    lease.request_pause(store_at(output), lease.latest_holder(store_at(output)))
    wait_until(lambda: held.pause_requested, seconds=10)
    held.release("suspended")
    assert len(warnings) == 1
    assert "a passing fault" in warnings[0]


def test_a_release_fences_the_writers_even_if_it_cannot_store_the_state(output, monkeypatch):
    held = take(output)
    held.stop()
    monkeypatch.setattr(RunStatus, "encode", lambda status: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        held.release("complete")
    with pytest.raises(FencedError):
        held.staging.put("late", b"")


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize(("frozen_at", "frozen_in"), [("c/0/0", "link"), ("zarr.json", "rename")])
def test_a_writer_frozen_before_its_move_cannot_harm_the_job_that_overwrote_it(
    frozen_at, frozen_in, source, output, monkeypatch
):
    write(source, data := noise((4, 4)), 2, compressors=None)
    frozen, thaw, old_epoch = threading.Event(), threading.Event(), "/tmp/1-"

    def freezing(move, old, new):
        late = frozen_at != "zarr.json" or (output / "c").exists()  # As it marks the output complete.
        # The takeover's own renames pass: their targets are in its staging folder.
        is_old_run = old_epoch in old.partition(".tilewright")[2] and "/tmp/2-" not in new
        if is_old_run and (frozen.is_set() or (new.endswith(frozen_at) and late and move.__name__ == frozen_in)):
            frozen.set()
            thaw.wait()
        move(old, new)

    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 1.5)
    with ThreadPoolExecutor(1) as threads:
        for name in ("link", "rename"):
            monkeypatch.setattr(disk, name, functools.partial(freezing, getattr(disk, name)))
        old_run = threads.submit(run, source, output, tw.ops.rescale(scale=0.5))
        try:
            wait_until(frozen.is_set)
            run(source, output, tw.ops.copy, overwrite=True)
            before = snapshot(output)
        finally:
            thaw.set()
        with pytest.raises(tw.SuspendedError, match="taken over"):
            old_run.result()
    assert snapshot(output) == before
    assert_same(read(output), data)
    assert tw.verify(output).state == "complete"
