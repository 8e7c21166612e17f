"""Tiles that are queued behind each other, on a CPU that finishes its work late as a GPU does."""

import contextlib
import threading
import time

import numpy as np
import pytest
from support import assert_same, job_of, noise, read, run_job, write

import tilewright as tw
from tilewright.cluster.pools.pool import InlinePool
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.device import Device
from tilewright.tasks.worker.messages import Dropped
from tilewright.tasks.worker.pipeline import Pipeline


@pytest.fixture
def copy(source, output, monkeypatch):
    """Runs a copy of eight tiles, whose device is done with each when `work(number)` returns."""

    def copy(work, **options):
        done, pending, split = [], [], Device.split

        def late(device, *arguments):
            result = split(device, *arguments)
            done.append(threading.Event())
            pending.append((result.block, result.block.copy()))
            result.block[...] = 0
            return result

        def mark(device):
            number = len(done) - 1

            def wait():
                assert number == 0 or done[number - 1].wait(30)
                work(number)
                np.copyto(*pending[number])
                done[number].set()

            return wait

        monkeypatch.setattr(Chain, "runs_ahead", True)
        monkeypatch.setattr(Device, "split", late)
        monkeypatch.setattr(Device, "record_event", mark)
        write(source, data := noise((8, 512, 512), "float32"), (1, 512, 512))
        with contextlib.closing(InlinePool(gpu=False)) as pool:
            tally = run_job(job_of(source, output, tw.ops.copy), pool, tile=(1, 512, 512), **options)[1]
        assert_same(read(output), data)
        return tally

    return copy


@pytest.mark.parametrize("memory", [5 << 20, 64 << 20])
def test_each_tile_is_waited_for_and_timed_once(memory, copy):
    tally = copy(lambda _: time.sleep(0.05), memory=memory)
    assert 0.4 <= tally.totals["compute"] <= tally.working_seconds


def test_a_dropped_unit_is_reported_only_when_the_device_is_done_with_it(copy, monkeypatch):
    pipelines, reports, early, start = [], [], [], Pipeline.__init__

    def watched(pipeline, *arguments):
        pipelines.append(pipeline)
        start(pipeline, *arguments[:-1], lambda report: (reports.append(report), arguments[-1](report)))

    def work(number):
        if number == 7:
            time.sleep(0.1)  # The computing thread has moved on.
            pipelines[0].drop(7)
            early.append(Dropped(7) in reports)

    monkeypatch.setattr(Pipeline, "__init__", watched)
    copy(work)
    assert early == [False]
    assert Dropped(7) in reports
