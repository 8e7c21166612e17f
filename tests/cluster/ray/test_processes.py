"""Whole commands with a private Ray: signals, kills, and what they leave behind."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import zarr
from support import (
    COMMAND,
    ROOT,
    assert_same,
    chunk_files,
    cli_json,
    lines,
    noise,
    read,
    recorded,
    run,
    started,
    wait_until,
    write,
)

import tilewright as tw

pytestmark = pytest.mark.ray

SLOW = """
import os, time
import tilewright as tw

@tw.task(halo=1)
def slow(tile, context):
    with open("calls", "a") as calls:
        print(context.origin, file=calls)
    while os.path.exists("stall"):
        open(f"stalled-{os.getpid()}", "w").close()
        time.sleep(0.05)
    time.sleep(0.05 * os.path.exists("dawdle"))
    return tw.backend(tile)[1].maximum_filter(tile, 3)
"""
JOB = "run", "in.zarr", "out.zarr", "slow.py:slow", "--tile", "2", "--workers", "2", "--no-check"


@pytest.fixture
def expected(source, tmp_path, monkeypatch, fresh):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "dawdle").touch()
    write(source, noise((40, 40)), 2)
    run(source, clean := fresh(), tw.ops.maximum(size=3))
    return read(clean)


def survivors(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(alive, processes))


def family(process):
    children = psutil.Process(process.pid).children(recursive=True)
    (supervisor,) = (child for child in children if "supervisor.py" in " ".join(child.cmdline()))
    return children, supervisor.cmdline()[-3]


def kill_tree(pid, number):
    """As Slurm signals every process of a job."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_sigkill_half_way_through_an_overwrite_loses_nothing_recorded(expected, source, output, tmp_path):
    run(source, output, tw.ops.copy, chunks=40)
    with started(*JOB, "--overwrite") as process:
        wait_until(lambda: recorded(output) > 40)
        children, folder = family(process)
    wait_until(lambda: not survivors(children) and not os.path.exists(folder), 20)
    status = cli_json("status", output, status=75)
    assert status["state"] == "interrupted"
    assert zarr.open_array(output).attrs["tilewright"]["state"] == "incomplete"

    (tmp_path / "dawdle").unlink()
    (tmp_path / "calls").unlink()
    counts = cli_json(*JOB, "--overwrite")["objects"]
    assert 40 < counts["reused"] == status["objects"]["done"] < 400
    assert counts["computed"] == len(set(lines(tmp_path / "calls"))) == 400 - counts["reused"]
    assert_same(read(output), expected)
    assert not list((output / ".tilewright/tmp").iterdir())


@pytest.mark.parametrize(
    ("number", "send", "stalled"),
    [
        (signal.SIGTERM, os.killpg, True),
        (signal.SIGINT, os.killpg, False),
        (signal.SIGUSR1, os.kill, False),
        (signal.SIGTERM, kill_tree, False),
    ],
)
def test_a_signal_suspends_and_leaves_no_process(number, send, stalled, expected, output, tmp_path):
    with started(*JOB, "--json") as process:
        wait_until(lambda: recorded(output) > 10)
        children, folder = family(process)
        if stalled:  # Tiles that never return must not hold up the exit.
            (tmp_path / "stall").touch()
            wait_until(lambda: len(list(tmp_path.glob("stalled-*"))) == 2)  # One worker may start well after the other.
        send(process.pid, number)
        printed, said = process.communicate(timeout=30)
    assert process.returncode == 75
    assert f"Suspended by {number.name}" in said
    assert "Traceback" not in said
    assert "SIGTERM received" not in said  # Ray's crash report.
    assert not survivors(children)
    assert not os.path.exists(folder)
    result = json.loads(printed)
    assert result["state"] == tw.status(output).state == "suspended"
    assert result["objects"]["done"] == recorded(output) == len(lines(tmp_path / "calls")) - 2 * stalled


def test_a_signal_while_ray_starts_suspends_too(expected, output):
    with started(*JOB) as process:
        wait_until((output / "zarr.json").exists)
        children, folder = family(process)
        process.terminate()
        said = process.communicate(timeout=30)[1]
    assert (process.returncode, "Traceback" in said) == (75, False)
    assert not survivors(children)
    assert not os.path.exists(folder)


# It lingers after Ray's C++ destructors, as a process on a busy machine may.
SLOW_TO_EXIT = """
import ctypes
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(10), None)
from tilewright._cli.app import main
main()
"""


def test_a_signal_while_connecting_to_a_silent_head_does_not_end_in_a_crash(source, output, monkeypatch):
    write(source, noise(4), 1)
    monkeypatch.setattr("support.COMMAND", [sys.executable, "-c", SLOW_TO_EXIT])
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Or Ray swaps loopback for this host's address.
    with socket.create_server(("127.0.0.1", 0)) as head:
        head.settimeout(40)
        words = "run", source, output, "copy", "--address", f"127.0.0.1:{head.getsockname()[1]}"
        with started(*words) as process, head.accept()[0], head.accept()[0]:  # Tilewright's probe, then Ray.
            process.terminate()
            said = process.communicate(timeout=60)[1]
    assert process.returncode == 75, said


def test_signals_to_a_run_that_is_ending_leave_its_exit_status(expected, output):
    with started(*JOB, "--quiet") as process:
        wait_until(lambda: recorded(output) > 10)
        while process.poll() is None:
            process.terminate()
            time.sleep(0.001)
    assert process.returncode == 75


def test_a_frozen_run_that_wakes_after_a_takeover_stops_itself(expected, source, output, monkeypatch):
    monkeypatch.setattr("tilewright.storage.checkpoint.lease.TAKEOVER_SECONDS", 2)
    with started(*JOB) as process:
        wait_until(lambda: recorded(output) > 10)
        with pytest.raises(tw.SuspendedError, match=f"process {process.pid} on"):
            run(source, output, tw.ops.copy, overwrite=True)
        process.send_signal(signal.SIGSTOP)  # Its workers go on with what they were given.
        run(source, output, tw.ops.copy, overwrite=True)
        before = chunk_files(output)
        process.send_signal(signal.SIGCONT)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "taken over" in said) == (75, True)
    assert chunk_files(output) == before
    assert_same(read(output), read(source))
    assert tw.verify(output).state == "complete"


SCRIPT = """
import signal, sys
import tilewright as tw

GAIN = 3

@tw.task(halo=0, dtype="int64")
class Scale:
    def __call__(self, tile):
        return GAIN * tile.astype("i8")

before = signal.getsignal(signal.SIGTERM)
for name in sys.argv[1:]:
    assert tw.run("in.zarr", name, Scale, workers=1).objects.computed == 4
assert signal.getsignal(signal.SIGTERM) == before
"""


def test_a_script_runs_its_own_class_twice(source, tmp_path):
    write(source, data := noise((4, 4)), 2)
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py", "a.zarr", "b.zarr"], cwd=tmp_path, check=True)
    for name in ("a.zarr", "b.zarr"):
        assert_same(read(tmp_path / name), 3 * data.astype("i8"))


def test_a_notebooks_task_resumes_in_the_script_made_of_it(source, tmp_path):
    pytest.importorskip("IPython")
    write(source, data := noise((4, 4)), 2)
    (tmp_path / "script.py").write_text(SCRIPT.replace("computed == 4", "reused == 4"))
    shell = "from IPython import InteractiveShell as S; s = S.instance()\n"
    cells = "".join(f"s.run_cell({cell!r}).raise_error()\n" for cell in SCRIPT.split("\n\n"))
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", shell + cells, "a.zarr"], cwd=tmp_path, env=environment, check=True)
    assert_same(read(tmp_path / "a.zarr"), 3 * data.astype("i8"))
    subprocess.run([sys.executable, "script.py", "a.zarr"], cwd=tmp_path, check=True)


PINNING = """
import os, ray
from tilewright.cluster.ray.pool import RayPool

pool = RayPool.private(gpus=2, workers=2)
while len(pool.workers(10)) < 2:
    pool.poll(0.1)
actors = [state.actor for state in pool._actors.values()]
calls = [actor.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for actor in actors]
print(sorted(ray.get(calls)))
pool.close()
"""


def test_workers_are_pinned_to_the_gpus_that_slurm_gave():
    """CUDA is not started, so the GPUs need not exist."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert subprocess.check_output([sys.executable, "-c", PINNING], env=environment, text=True) == "['2', '3']\n"


LATE_PINNING = """
import os, sys
import tilewright.cluster.ray.preload

os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1]
import cupy

print(cupy.cuda.is_available())
"""


@pytest.mark.gpu
def test_what_a_worker_imports_early_does_not_settle_its_gpu():
    """CUDA reads the variable once, as it starts. If that came before Ray's choice, all would share the first GPU."""
    choices = os.environ.get("CUDA_VISIBLE_DEVICES", "0"), ""
    seen = [subprocess.check_output([sys.executable, "-c", LATE_PINNING, choice], text=True) for choice in choices]
    assert seen == ["True\n", "False\n"]


def test_sixteen_million_chunks_start_at_once_in_little_memory(source, output, tmp_path):
    zarr.create_array(source, shape=(65536,) * 3, chunks=(256,) * 3, dtype="u1")
    with started("run", source, output, "rescale", "offset=1", "--workers", "1") as process:  # Fill must be computed.
        wait_until(lambda: recorded(output) > 2)
        peak = re.search(r"VmHWM:\s*(\d+)", open(f"/proc/{process.pid}/status").read())  # noqa: SIM115
        process.terminate()
        process.communicate()
    assert tw.status(output).objects.total == 256**3
    assert int(peak[1]) < 500_000


def test_a_private_ray_touches_neither_the_network_nor_home(source, output, tmp_path):
    isolated = ["unshare", "--net", "--map-root-user"]
    if not (shutil.which("strace") and shutil.which("ip")) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs strace, ip and network namespaces")
    write(source, noise(4), 2)
    (home := tmp_path / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
    trace = ["strace", "-f", "--seccomp-bpf", "-o", tmp_path / "trace", "-e", "connect,bind,sendto,sendmsg,sendmmsg"]
    job = [*COMMAND, "run", source, output, "copy", "--device", "cpu", "--workers", "1"]
    command = [*isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "-", *trace, *job]
    subprocess.run(command, env=environment | {"HOME": str(home)}, check=True)
    calls = [line for line in lines(tmp_path / "trace") if "AF_INET" in line]
    assert len(calls) > 10
    # Port 0 on any address is how Ray finds a free port. Nothing listens there.
    outside = [call for call in calls if not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"|bind\(.*htons\(0\)', call)]
    assert outside == []
    assert list(home.iterdir()) == []


@pytest.mark.gpu
def test_a_kernel_of_minutes_yields_to_a_suspension(source, output):
    write(source, noise((256, 256, 256)), 256, compressors=None)
    with started(
        "run", source, output, f"{ROOT}/examples/raw_kernel.py:local_rank", "radius=120", "--grace", "200"
    ) as process:
        wait_until(lambda: (output / "zarr.json").exists() and tw.status(output).devices)
        time.sleep(3)
        process.terminate()
        process.communicate(timeout=30)
    assert (process.returncode, recorded(output)) == (75, 0)
    assert not (output / "c").exists()


FRACTIONS = """
import gc, os, time
import tilewright as tw
from tilewright.tasks.compute.device import Device

@tw.task(halo=0)
def meet(tile, *, log: str):
    import cupy

    (device,) = (each for each in gc.get_objects() if issubclass(type(each), Device))
    with open(log, "a") as file:  # What the budget is taken from, as a part of the whole GPU.
        print(os.getpid(), device.free_memory() / cupy.cuda.runtime.memGetInfo()[1], file=file)
    deadline = time.monotonic() + 60
    while len({line.split()[0] for line in open(log)}) < 4 and time.monotonic() < deadline:
        time.sleep(0.05)
    return tile
"""


@pytest.mark.gpu
def test_four_workers_take_a_quarter_of_a_gpu_each(source, output, tmp_path):
    write(source, data := noise(4), 1)
    (tmp_path / "steps.py").write_text(FRACTIONS)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    words = "run", source, output, "steps.py:meet", f"log={tmp_path}/log", "--tile", "1", "--gpu-fraction", "0.25"
    result = cli_json(*words, cwd=tmp_path, env=environment)
    assert len(result["devices"]) == 4
    assert all(0 < float(line.split()[1]) <= 0.25 for line in lines(tmp_path / "log"))
    assert_same(read(output), data)
