"""Runs on several threads of one process, which has one connection to Ray."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import assert_same, lines, noise, read, wait_until, write

import tilewright as tw
from tilewright.cluster.ray import connection, shared_connection
from tilewright.cluster.ray.pool import RayPool

pytestmark = pytest.mark.ray


@tw.task(halo=0)
def gated(tile, *, folder: str):
    """Leaves its process id in the folder, and waits until that is gone."""
    with contextlib.suppress(FileNotFoundError):
        os.mkdir(f"{folder}/{os.getpid()}")
    while os.path.exists(folder):
        time.sleep(0.02)
    return tile


def supervisors():
    return [child for child in psutil.Process().children() if "supervisor.py" in " ".join(child.cmdline())]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_overlapping_runs_share_one_private_ray_until_the_last_ends(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(source, data := noise(8, "uint8") % 3, 1)
    token = os.environ.get("RAY_AUTH_TOKEN")
    gates = {name: tmp_path / name for name in ("first", "second")}

    def start(name, workers):
        gates[name].mkdir()
        step = gated(folder=str(gates[name]))
        return threads.submit(tw.run, source, f"{name}.zarr", step, workers=workers, device="cpu", tile=1)

    def open_gate(name):
        with contextlib.suppress(FileNotFoundError):
            gates[name].rename(f"{name}-open")

    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        for name in gates:
            stack.callback(open_gate, name)
        first = start("first", 1)
        (worker,) = (psutil.Process(int(pid)) for pid in wait_until(lambda: os.listdir("first")))
        second = start("second", 2)  # More than the first one started Ray with.
        wait_until(lambda: len(os.listdir("second")) == 2)
        (supervisor,) = supervisors()
        processes = [supervisor, *supervisor.children(recursive=True)]

        open_gate("first")
        assert first.result().devices == ["CPU"]
        wait_until(lambda: not is_alive(worker))
        # On a GPU these two would wait for the second run to end, since its Ray was started for CPUs.
        table = threads.submit(tw.measure, source, to="objects.csv", workers=1, device="cpu")
        assert tw.stats(source, workers=1, device="cpu").statistics[0]["mean"] == data.mean()
        assert table.result().state == "complete"
        open_gate("second")
        assert second.result().devices == ["CPU", "CPU"]
    for name in gates:
        assert_same(read(f"{name}.zarr"), data)
    assert [int(line.split(",")[1]) for line in lines("objects.csv")[1:]] == np.bincount(data)[1:].tolist()
    assert not any(map(is_alive, processes))
    wait_until(lambda: not connection.already_connected() and os.environ.get("RAY_AUTH_TOKEN") == token)


def test_runs_that_start_together_or_need_another_ray_all_get_their_workers(monkeypatch, said):
    """CUDA is not started, so the GPU need not exist."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    leaver, on_cpu, on_gpu, also_on_gpu, also_on_cpu = pools = [
        RayPool.private(gpus=gpus, workers=1) for gpus in (0, 0, 1, 1, 0)
    ]

    def has_worker(pool):
        pool.workers(1)
        pool.poll(0.05)
        return any(state.node for state in pool._actors.values())

    with contextlib.ExitStack() as stack:
        for pool in pools:
            stack.callback(pool.close)
        with ThreadPoolExecutor() as threads:
            list(threads.map(RayPool.prepare, (leaver, on_cpu)))
        leaver.close()  # While Ray is starting.
        assert len(supervisors()) == 1
        wait_until(lambda: not has_worker(on_gpu) and has_worker(on_cpu) and said)
        assert not shared_connection.caller_is_connected()
        assert shared_connection.acquire("127.0.0.1:1") is None  # Nor does it pass for a cluster with an address.
        on_cpu.close()

        wait_until(lambda: has_worker(on_gpu))
        wait_until(lambda: not has_worker(also_on_gpu) and has_worker(also_on_cpu))
        assert not has_worker(also_on_gpu)
        on_gpu.close()  # Its GPU is free now.
        wait_until(lambda: has_worker(also_on_gpu))

        also_on_cpu._refresh_nodes = lambda: 1 / 0
        with pytest.raises(tw.FailedError, match="ZeroDivisionError"):
            wait_until(lambda: not has_worker(also_on_cpu))
    assert "Waiting for this process's other runs" in said[0]
    assert not supervisors()


def test_a_cluster_that_cannot_be_reached_refuses_each_run_that_wants_it(source, fresh, closed_address):
    write(source, noise(4), 2)
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(tw.run, source, fresh(), tw.ops.copy, address=closed_address) for _ in range(3)]
    for each in runs:
        with pytest.raises(tw.RefusedError, match="Cannot use the Ray cluster"):
            each.result()
