"""Jobs with drivers of their own that compete for the CPUs of a real Ray cluster."""

import contextlib
import json
import signal
from pathlib import Path

import pytest
from support import assert_same, lines, nodes, noise, read, recorded, started, wait_until, write

pytestmark = pytest.mark.ray

STEPS = """
import os, time
import tilewright as tw

@tw.task(halo=0)
def dawdle(tile, context, *, name: str):
    with open(f"{name}.calls", "a") as calls:
        print(os.getpid(), context.origin[0], file=calls)
    while os.path.exists(f"{name}.stuck"):
        time.sleep(0.05)
    time.sleep(0 if os.path.exists(f"{name}.hurry") else 1)
    return tile
"""


@pytest.fixture(scope="module")
def cluster():
    with nodes.cluster() as running:
        running.add(cpus=2)
        yield running


@pytest.fixture
def start(cluster, source, tmp_path, monkeypatch):
    """Starts a job of a name."""
    monkeypatch.chdir(tmp_path)
    Path("steps.py").write_text(STEPS)
    write(source, noise(200), 1)
    wait_until(lambda: cluster.free("CPU") == 2)
    options = "--tile=1", f"--address={cluster.address}", "--no-check", "--json"
    with contextlib.ExitStack() as stack:
        yield lambda name, *more: stack.enter_context(
            started("run", source, f"{name}.zarr", "steps.py:dawdle", f"name={tmp_path / name}", *options, *more)
        )


def workers(name):
    """The job's workers that have begun a tile, and still run."""
    return sum(Path("/proc", pid).exists() for pid in {line.split()[0] for line in lines(f"{name}.calls")})


def finish(name, process, source):
    Path(f"{name}.hurry").touch()
    out, said = process.communicate(timeout=200)
    assert (json.loads(out)["state"], "Lost" in said) == ("complete", False), said
    assert_same(read(f"{name}.zarr"), read(source))
    return [line.split()[1] for line in lines(f"{name}.calls")]


def test_equals_share_and_a_higher_priority_takes_what_it_can_use(start, source):
    first = start("first")
    wait_until(lambda: workers("first") == 2)
    second = start("second")
    wait_until(lambda: (workers("first"), workers("second")) == (1, 1))
    urgent = start("urgent", "--priority=1")
    wait_until(lambda: (workers("first"), workers("second"), workers("urgent")) == (0, 0, 2))
    finish("urgent", urgent, source)
    wait_until(lambda: (workers("first"), workers("second")) == (1, 1))
    assert len(finish("second", second, source)) == 200  # Workers were handed over between tiles.
    wait_until(lambda: workers("first") == 2)
    assert len(finish("first", first, source)) == 200


def test_a_long_tile_makes_way_for_a_higher_priority_whose_claim_ends_with_its_driver(start, source):
    patient = start("patient", "--grace=1")
    wait_until(lambda: workers("patient") == 2 and recorded("patient.zarr"))
    Path("patient.stuck").touch()
    urgent = start("urgent", "--priority=5")
    wait_until(lambda: (workers("patient"), workers("urgent")) == (0, 2))
    kept, begun_by_then = recorded("patient.zarr"), len(lines("patient.calls"))
    Path("patient.stuck").unlink()
    urgent.send_signal(signal.SIGKILL)
    wait_until(lambda: workers("patient") == 2)
    begun = finish("patient", patient, source)
    assert len(begun) - begun_by_then == 200 - kept  # No recorded tile was begun again.


def test_jobs_share_what_other_programs_leave(cluster, start, source):
    import ray

    from tilewright.cluster.ray import shared_connection

    extra = cluster.add(cpus=2)
    with shared_connection.connected(cluster.address):
        foreign = ray.util.placement_group([{"CPU": 2}])
        ray.get(foreign.ready(), timeout=100)
        first = start("first")
        wait_until(lambda: workers("first") == 2)
        second = start("second")
        wait_until(lambda: (workers("first"), workers("second")) == (1, 1))
        finish("second", second, source)
        finish("first", first, source)
    cluster.kill(extra)
