"""The engine, with a worker in this process: stages, failures and suspension."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, job_of, lines, noise, read, recorded, run, run_job, wait_until, write

import tilewright as tw
from tilewright.core.control import SuspendControl
from tilewright.core.grid import Box
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.consent import AcceptOption
from tilewright.tasks.compute.computation import Computation
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.planning.assemble import assemble


@dataclass(frozen=True)
class BelowPeak(Computation):
    """A global merge: every result depends on all of the first stage."""

    shape: tuple

    def reach(self, name, axis, spans):
        return spans if name == "source" else (0 * spans[0], 0 * spans[1] + self.shape[axis])

    def start(self, device):
        return lambda box, read, run: read("eroded", Box.whole(self.shape)).max() - read("source", box) // 4


def two_stages(source, output):
    plain = job_of(source, output, tw.ops.minimum(size=3))
    (erode,), folder = plain.stages, ".tilewright/eroded"
    layout, store = erode.target.layout, plain.output.store
    inputs = {**erode.inputs, "eroded": Source(store.child(folder), layout, is_intermediate=True)}
    stages = (
        replace(erode, target=Target(layout, folder)),
        Stage("merge", inputs, BelowPeak(layout.shape), erode.target),
    )
    return assemble(store, plain.output.metadata, stages, {"steps": {}}, False, AcceptOption())


def test_a_two_stage_job_recomputes_just_what_an_edit_reaches(source, output, fresh):
    array = write(source, noise((16, 16)) | 0x8000, 4)

    def computed(output):
        result, _ = run_job(two_stages(source, output))
        assert_same(read(output), ndimage.minimum_filter(array[...], 3).max() - array[...] // 4)
        assert [stage.name for stage in tw.verify(output).outputs[0].stages] == ["minimum", "merge"]
        return [stage.objects.computed for stage in result.outputs[0].stages]

    assert computed(output) == [16, 16]
    assert computed(output) == [0, 0]
    (output / ".tilewright/eroded/c/1/1").unlink()
    assert computed(output) == [1, 0]  # It came out the same, so its checksum did.
    array[:4, :4] = 65535
    assert computed(output) == [4, 16]
    assert computed(shutil.copytree(output, fresh(), copy_function=shutil.copyfile)) == [0, 0]


def test_a_tile_that_raises_is_set_aside_and_alone_tried_again(source, output, tmp_path):
    @tw.task(halo=0)
    def picky(tile, context, *, folder: str):
        with open(f"{folder}/calls", "a") as calls:
            print(context.origin, file=calls)
        if context.origin == (4, 2) and Path(folder, "broken").exists():
            raise ValueError("a speck of dust")
        return tile

    write(source, data := noise((8, 8)), 2)
    (tmp_path / "broken").touch()
    for _ in range(2):
        (tmp_path / "calls").write_text("")
        with pytest.raises(tw.FailedError, match=r"(?s)Tile \[4:6, 2:4\]: ValueError: a speck.*in picky") as caught:
            run(source, output, picky(folder=str(tmp_path)), tile=2)
    assert set(lines(tmp_path / "calls")) == {"(4, 2)"}
    for result in (caught.value.result, tw.status(output)):
        assert (result.state, result.objects.done, result.objects.failed) == ("failed", 15, 1)
        (failure,) = result.outputs[0].failures
        assert (failure.start, failure.stop) == ([4, 2], [6, 4])
        assert 'raise ValueError("a speck of dust")' in failure.traceback
    (tmp_path / "broken").unlink()
    assert run(source, output, picky(folder=str(tmp_path))).objects.computed == 1
    assert_same(read(output), data)
    assert tw.status(output).outputs[0].failures == []


def test_a_job_whose_every_tile_fails_stops_early(source, output):
    zarr.create_array(source, shape=(1000, 1000), chunks=(1, 1), dtype="u1")
    with pytest.raises(tw.FailedError, match=r"(?s)stopped early.*ZeroDivisionError") as caught:
        run(source, output, tw.task(halo=0)(lambda tile: 1 / 0), tile=1)
    assert caught.value.result.objects.failed < 300


@tw.task(halo=0, dtype="float32")
def count_up(tile, context, *, folder: str, flag: bool):
    """Adds 1 to a tile 40 times, in place, slowly while there is a file named slow."""

    def step(state):
        values, steps = state
        with open(f"{folder}/steps", "a") as log:
            print(int(steps), file=log)
        values[:1] += 1
        time.sleep(0.05 * Path(folder, "slow").exists())
        if not (flag and context.stop[0]):
            values[1:] += 1
        return values, steps + 1

    return context.iterate(step, (tile.astype("f4"), tw.backend(tile)[0].zeros((), int)), 40)[0]


def suspend_when(condition, job, **options):
    control = SuspendControl()
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(run_job, job, control=control, **options)
        wait_until(lambda: condition() or running.done())
        control.suspend("a test")
        with pytest.raises(tw.SuspendedError, match="Suspended by a test") as caught:
            running.result()
    return caught.value.result


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("edited", [False, True])
def test_an_iteration_continues_from_where_it_was_suspended(flag, edited, source, output, tmp_path):
    array, step = write(source, noise((4, 4)), 4), count_up(folder=str(tmp_path), flag=flag)
    (tmp_path / "slow").touch()
    result = suspend_when(lambda: len(lines(tmp_path / "steps")) > 5, job_of(source, output, step))
    assert (result.state, result.objects.done, tw.status(output).state) == ("suspended", 0, "suspended")
    (tmp_path / "slow").unlink()
    before = len(lines(tmp_path / "steps"))
    if edited:
        array[0, 0] = 5
    run(source, output, step)
    assert_same(read(output), array[...].astype("f4") + 40)
    # A step that may have been cut short is done again. A saved state is of no use once the source differs.
    assert int(lines(tmp_path / "steps")[before]) in ([0] if edited else [before - flag, before])
    assert not (output / ".tilewright/partial").exists()


def test_an_iteration_is_saved_on_a_timer_so_a_retry_continues_it(source, output, tmp_path, monkeypatch):
    @tw.task(halo=0)
    def stumble(tile, context, *, log: str):
        def step(values):
            with open(log, "a") as file:
                print(file=file)
            assert len(lines(log)) != 7
            return values + 1

        return context.iterate(step, tile, 10)

    monkeypatch.setattr("tilewright.tasks.compute.context.SAVE_SECONDS", 0)
    write(source, data := noise(4) // 2, 4)
    run(source, output, stumble(log=str(tmp_path / "log")), check=False)
    assert_same(read(output), data + 10)
    assert len(lines(tmp_path / "log")) == 11


def test_diffusion_suspended_inside_a_tile_ends_bit_identical(source, output, fresh, monkeypatch):
    monkeypatch.setattr("tilewright.tasks.compute.context.SAVE_SECONDS", 0)
    write(source, noise((64, 64), "float32"), 64)
    steps = tw.ops.gaussian(sigma=1), tw.ops.diffuse(iterations=3000, kappa=5)
    suspend_when((output / ".tilewright/partial").exists, job_of(source, output, *steps))
    assert recorded(output) == 0
    monkeypatch.undo()
    run(source, output, *steps)
    run(source, clean := fresh(), *steps)
    assert_same(read(output), read(clean))


def test_a_result_cut_short_by_the_stop_flag_is_never_committed(source, output, tmp_path):
    @tw.task(halo=0)
    def patient(tile, context, *, folder: str):
        Path(folder, "begun").touch()
        while not Path(folder, "go").exists():
            if context.stop[0]:
                return 0 * tile + 13
            time.sleep(0.01)
        return tile

    write(source, data := noise(4), 4)
    step = patient(folder=str(tmp_path))
    suspend_when((tmp_path / "begun").exists, job_of(source, output, step))
    assert not (output / "c").exists()
    (tmp_path / "go").touch()
    run(source, output, step)
    assert_same(read(output), data)


def test_pause_suspends_from_outside_and_a_second_run_is_turned_away(source, output):
    @tw.task(halo=0)
    def slow(tile):
        time.sleep(0.05)
        return tile

    zarr.create_array(source, shape=(10_000,), chunks=(1,), dtype="u1")
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(run, source, output, slow, tile=1)
        wait_until(lambda: recorded(output))
        assert tw.status(output).state == "running"
        for attempt in (lambda: run(source, output, slow), lambda: tw.verify(output)):
            with pytest.raises(tw.SuspendedError, match="held by another run"):
                attempt()
        paused = tw.pause(output)
        with pytest.raises(tw.SuspendedError, match="tilewright pause") as caught:
            running.result()
    assert paused.state == "suspended"
    assert paused.objects.done == caught.value.result.objects.computed > 0


def test_nested_iterations_resume_right(source, output, tmp_path, monkeypatch):
    @tw.task(halo=0)
    def nested(tile, context, *, log: str):
        def inner(values):
            with open(log, "a") as file:
                print(file=file)
            assert len(lines(log)) != 6
            return values + 1

        return context.iterate(lambda values: context.iterate(inner, 2 * values, 2), tile, 4)

    monkeypatch.setattr("tilewright.tasks.compute.context.SAVE_SECONDS", 0)
    write(source, np.ones(2, "i4"), 2)
    run(source, output, nested(log=str(tmp_path / "log")), check=False)
    assert read(output).tolist() == [46, 46]


def test_the_tile_timeout_covers_a_set_up_that_hangs(source, output, monkeypatch):
    @tw.task(halo=0)
    class Stuck:
        def __init__(self):
            time.sleep(30)

        def __call__(self, tile):
            return tile

    monkeypatch.setattr("tilewright.cluster.engine.stage_runner._SETUP_SECONDS", 0)
    write(source, noise(2), 2)
    with pytest.raises(tw.FailedError, match="set-up took over"):
        run(source, output, Stuck, tile_timeout=0.3)


def test_a_signal_too_late_to_suspend_reaches_the_callers_handler(source, output, monkeypatch):
    write(source, noise(2), 2)
    monkeypatch.setattr(
        "tilewright.cluster.driver.summary.closing_lines", lambda *_: signal.raise_signal(signal.SIGINT) or []
    )
    with pytest.raises(KeyboardInterrupt):
        run(source, output, tw.ops.copy)
    assert tw.status(output).state == "complete"
