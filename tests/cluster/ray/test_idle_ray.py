"""A private Ray that is kept between a process's runs."""

import os
import subprocess
import sys
import types

import psutil
import pytest
from support import assert_same, noise, wait_until, write

import tilewright as tw
from tilewright.cluster.ray import connection, idle_ray
from tilewright.cluster.ray.node import NodeSettings


@tw.task(halo=0)
def forgetful(tile):
    """Keeps what it has read where only a new process is rid of it."""
    if not hasattr(sys, "step_size"):
        with open("step.txt") as file:
            sys.step_size = int(file.read())
    return tile + sys.step_size


@pytest.mark.ray
def test_later_runs_have_the_same_ray_but_nothing_that_a_task_has_left(source, fresh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(idle_ray.IDLE_VARIABLE, "300")
    write(source, data := noise(4, "uint8") // 2, 2)
    token = os.environ.get("RAY_AUTH_TOKEN")

    def run(step):
        values = tw.run(source, fresh(), step, workers=1).open()[...]
        assert not connection.already_connected() and os.environ.get("RAY_AUTH_TOKEN") == token
        return values, idle_ray._idle.node, *idle_ray._idle.spares

    _, node, worker = run(tw.ops.copy)
    values, *kept = run(tw.ops.rescale(offset=1, dtype="uint8"))
    assert_same(values, data + 1)
    assert kept == [node, worker]
    for size in (2, 3):
        (tmp_path / "step.txt").write_text(str(size))
        values, *kept = run(forgetful)
        assert_same(values, data + size)
        assert kept[0] is node and kept[1] != worker
        worker = kept[1]

    processes = [supervisor := psutil.Process(node._supervisor.pid), *supervisor.children(recursive=True)]
    idle_ray.keep(idle_ray.take(0), 0.1)
    wait_until(lambda: not any(process.is_running() for process in processes))


SCRIPT = """
import os, sys, psutil, tilewright as tw
tw.run("in.zarr", "out.zarr", tw.ops.copy, workers=1)
if not os.fork():
    sys.exit()
os.wait()
print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""


@pytest.mark.ray
def test_it_outlives_a_forked_child_and_ends_with_the_process(source, tmp_path):
    write(source, noise(4), 2)
    environment = os.environ | {idle_ray.IDLE_VARIABLE: "1000"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, timeout=300)
    pids = list(map(int, printed.split()))
    assert len(pids) > 2
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("change", ["none", "variable", "folder", "package", "umask", "GPUs", "death"])
def test_one_that_a_new_ray_would_differ_from_is_stopped(change, tmp_path, monkeypatch, request):
    (packages := tmp_path / "site-packages").mkdir()
    os.utime(packages, (0, 0))
    monkeypatch.syspath_prepend(packages)
    stopped = []
    node = types.SimpleNamespace(cause_of_end=None, stop=lambda: stopped.append(True))
    idle_ray.keep(idle := idle_ray.IdleRay(node, NodeSettings(1, 0), idle_ray.surroundings(), []), 300)
    if change == "variable":
        monkeypatch.setenv("MODEL_SIZE", "large")
    elif change == "folder":
        monkeypatch.chdir(tmp_path)
    elif change == "package":
        (packages / "new").mkdir()
    elif change == "umask":
        before = os.umask(0o070)
        request.addfinalizer(lambda: os.umask(before))
    elif change == "death":
        node.cause_of_end = "it was killed"
    taken = idle_ray.take(gpus=int(change == "GPUs"))
    assert (taken, stopped) == ((idle, []) if change == "none" else (None, [True]))


def test_a_time_that_is_no_number_is_refused(source, output, monkeypatch):
    monkeypatch.setenv(idle_ray.IDLE_VARIABLE, "2m")
    with pytest.raises(tw.RefusedError, match="number of seconds"):
        tw.run(source, output, tw.ops.copy)
