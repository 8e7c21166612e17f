"""Real Ray actors on a private cluster."""

import os
import time

import numpy as np
import pytest
from support import GPU, assert_same, job_of, lines, noise, read, run_job, write

import tilewright as tw
from tilewright.storage.checkpoint.ledger import REWRITING, Ledger
from tilewright.tasks.worker.messages import Drop

pytestmark = pytest.mark.ray


@pytest.mark.parametrize("tile", [None, (2, 2), (4, 2), (6, 6)])
def test_four_workers_never_share_a_shard(tile, four_workers, source, fresh):
    write(source, np.arange(1, 65, dtype="u2").reshape(8, 8), 2, shards=4)
    for _ in range(5):
        result, _ = run_job(job_of(source, output := fresh(), tw.ops.copy), four_workers, tile=tile)
        assert (read(output).sum(), result.objects.total) == (2080, 4)


def test_a_set_up_that_raises_gives_the_real_cause_after_few_tries(four_workers, source, output, tmp_path):
    @tw.task(halo=0)
    class Model:
        def __init__(self, log: str):
            with open(log, "a") as file:
                print(file=file)
            raise FileNotFoundError("no licence server")

        def __call__(self, tile):
            return tile

    write(source, noise(8), 1)
    with pytest.raises(tw.FailedError, match=r"(?s)cannot start. FileNotFoundError: no licence server.*in __init__"):
        run_job(job_of(source, output, Model(log=str(tmp_path / "log"))), four_workers)
    assert len(lines(tmp_path / "log")) <= 6


@tw.task(halo=0)
def treacherous(tile, context, *, how: str, log: str):
    if context.origin == (5,):
        with open(log, "a") as file:
            print(file=file)
        if how == "exits":
            os._exit(1)
        if how == "hangs" or (how == "hangs once" and len(lines(log)) == 1):
            time.sleep(1000)
        if how == "poisons once" and len(lines(log)) == 1:  # A trap poisons the context, and touches no memory.
            tw.backend(tile)[0].RawKernel('extern "C" __global__ void trap() { __trap(); }', "trap")((1,), (1,), ())
    return tile


@pytest.mark.parametrize(("how", "cause"), [("exits", "process died"), ("hangs", "--tile-timeout")])
def test_only_the_tile_that_kills_its_worker_is_blamed(how, cause, four_workers, source, output, tmp_path):
    write(source, noise(24), 1)
    job = job_of(source, output, treacherous(how=how, log=str(tmp_path / "log")))
    with pytest.raises(tw.FailedError, match=rf"Tile \[5:6\]: .*{cause}") as caught:
        run_job(job, four_workers, tile=(1,), tile_timeout=4 if how == "hangs" else None)
    assert (caught.value.result.objects.done, caught.value.result.objects.failed) == (23, 1)
    assert len(lines(tmp_path / "log")) <= 4


@pytest.mark.parametrize("how", ["hangs once", pytest.param("poisons once", marks=pytest.mark.gpu)])
def test_a_straggler_or_a_poisoned_worker_does_not_hold_up_the_end(how, four_workers, source, output, tmp_path):
    write(source, data := noise(24), 1)
    run_job(job_of(source, output, treacherous(how=how, log=str(tmp_path / "log"))), four_workers, tile=(1,))
    assert_same(read(output), data)
    assert len(lines(tmp_path / "log")) == 2


def test_a_straggler_skips_what_others_recorded_before_the_driver_says_so(
    four_workers, source, output, tmp_path, monkeypatch
):
    @tw.task(halo=0)
    def waits_for_the_rest(tile, context, *, log: str, folder: str):
        with open(log, "a") as file:
            print(*context.origin, file=file)
        if context.origin == (0,):
            time.sleep(1000 * (lines(log).count("0") - 1))  # So that the straggler wins this one, and goes on.
            while tw.status(folder).objects.done < 23:
                time.sleep(0.1)
        return tile

    send, withheld = four_workers.send, []
    monkeypatch.setattr(four_workers, "send", lambda w, c: withheld.append(c) if isinstance(c, Drop) else send(w, c))
    publish, announced = Ledger.publish, set()

    def watched(ledger, staging, entries):
        announced.update(entries["number"][entries["size"] == REWRITING].tolist())
        publish(ledger, staging, entries)

    monkeypatch.setattr(Ledger, "publish", watched)
    write(source, data := noise(24), 1)
    step = waits_for_the_rest(log=str(log := tmp_path / "log"), folder=str(output))
    run_job(job_of(source, output, step), four_workers, tile=(1,))
    assert_same(read(output), data)
    assert Drop(1) in withheld
    assert {0, 1} <= announced  # Or the second copy of one could pass for an edit.
    assert sorted(int(line) for line in lines(log) if line != "0") == list(range(1, 24))


def test_workers_have_the_users_home_and_their_prints_reach_the_driver(four_workers, source, output, capsys):
    @tw.task(halo=0)
    def chatty(tile):
        print("home is", os.path.expanduser("~"), "on a GPU:", not isinstance(tile, np.ndarray))
        return tile

    write(source, noise(4), 4)
    run_job(job_of(source, output, chatty), four_workers)
    assert f"home is {os.path.expanduser('~')} on a GPU: {GPU}" in capsys.readouterr().err
