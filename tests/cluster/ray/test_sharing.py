"""Jobs that share a real Ray cluster, ask it for more, and leave its preempted nodes."""

import contextlib
import json
import os
import threading
import time
from collections import Counter

import pytest
from support import assert_same, clouds, lines, nodes, noise, read, recorded, started, wait_until, write

import tilewright as tw
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.pools.preemption import URL_VARIABLE
from tilewright.cluster.ray import connection

pytestmark = pytest.mark.ray

STEPS = """
import os, time
import ray
import tilewright as tw

@tw.task(halo=0)
def gated(tile, context, *, folder: str, pause: float = 0.0):
    with open(f"{folder}/calls", "a") as calls:
        print(ray.get_runtime_context().get_node_id(), context.origin[0], file=calls)
    while os.path.exists(f"{folder}/gate{context.origin[0]}"):
        time.sleep(0.05)
    time.sleep(pause)
    return tile
"""


@pytest.fixture(scope="module")
def head():
    with nodes.cluster() as running:
        yield running


@pytest.fixture
def cluster(head, tmp_path, monkeypatch):
    """With no node but its head."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps.py").write_text(STEPS)
    yield head
    head.kill_added()


def test_a_job_waits_for_room_and_gets_what_another_no_longer_needs(cluster, source, tmp_path):
    write(source, data := noise(3), 1)
    cluster.add(cpus=3)
    for gate in (gates := [tmp_path / f"gate{tile}" for tile in range(3)]):
        gate.touch()
    wait_until(lambda: cluster.free("CPU") == 3)  # Or the first worker might be given every tile.
    options = "--tile", "1", "--address", cluster.address, "--no-check", "--json"  # A check would be one more call.
    with started("run", source, "a.zarr", "steps.py:gated", f"folder={tmp_path}", *options) as first:
        wait_until(lambda: len(lines("calls")) == 3)
        with started("run", source, "b.zarr", "copy", "--workers", "2", *options) as second:
            wait_until(lambda: cluster.demand("CPU") == 2)
            assert (second.poll(), recorded("b.zarr")) == (None, 0)
            gates[0].unlink()
            gates[1].unlink()
            result = json.loads(second.communicate(timeout=100)[0])
        # The first keeps its busy worker. It hands over its stand-in for that too, if the second lasts long enough.
        assert (result["state"], first.poll()) == ("complete", None)
        gates[2].unlink()
        out, said = first.communicate(timeout=100)
    assert (json.loads(out)["state"], "Lost" in said) == ("complete", False)
    assert_same(read("a.zarr"), data)
    assert_same(read("b.zarr"), data)


def test_a_job_alone_keeps_one_idle_worker_to_stand_in_for_a_straggler(cluster, source, tmp_path):
    write(source, noise(3), 1)
    cluster.add(cpus=3)
    for gate in (gates := [tmp_path / f"gate{tile}" for tile in range(3)]):
        gate.touch()
    wait_until(lambda: cluster.free("CPU") == 3)
    options = "--tile", "1", "--address", cluster.address, "--no-check"
    with started("run", source, "a.zarr", "steps.py:gated", f"folder={tmp_path}", *options):
        wait_until(lambda: len(lines("calls")) == 3 and cluster.free("CPU") == 0)
        gates[0].unlink()
        gates[1].unlink()
        wait_until(lambda: cluster.free("CPU"))
        time.sleep(3)  # For a second worker to go, if it would.
        assert cluster.free("CPU") == 1


def test_an_interrupt_while_joining_leaves_no_connection_for_a_later_run(cluster, monkeypatch):
    interrupted = threading.Event()
    monkeypatch.setattr(connection, "offers_gpus", lambda: not interrupted.wait(60))  # Joining may be over in a blink.

    def interrupt():
        wait_until(connection.already_connected)
        interrupted.set()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_pool(interrupt, address=cluster.address)
    wait_until(lambda: not any(thread.name == "close" for thread in threading.enumerate()))
    wait_until(lambda: not connection.already_connected())


@pytest.mark.parametrize("setting", [{}, {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}], ids=["set", "noset"])
def test_fractions_pack_onto_gpus_and_an_autoscaler_sees_what_is_missing(cluster, setting):
    """CUDA is not started, so the GPUs need not exist."""
    import ray
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    config = ClusterConfig(node_group_configs=[{"name": "spot", "resources": {"GPU": 2}, "max_count": 8}])
    client = cluster.head.get_gcs_client()
    client.report_cluster_config(config.SerializeToString())  # As an autoscaler does when it starts.
    try:
        with contextlib.closing(open_pool(lambda: None, address=cluster.address, gpu_fraction=0.4)) as pool:

            def asks_for(workers, tiles=100):
                pool.workers(tiles)
                pool.poll(0.1)
                return cluster.demand() == pytest.approx(0.4 * workers)

            assert pool.gpu
            wait_until(lambda: asks_for(1))
            cluster.add(gpus=2, cpus=0, environment={"CUDA_VISIBLE_DEVICES": "0,1"} | setting)
            wait_until(lambda: asks_for(4) and sum(bool(state.node) for state in pool._actors.values()) == 4)
            working = pool.workers(100)
            assert len(working) == 4

            def place(actor):
                return os.environ["CUDA_VISIBLE_DEVICES"], actor._worker._share

            places = ray.get([pool._actors[worker].actor.__ray_call__.remote(place) for worker in working])
            assert Counter(places) == {("0", 0.4): 2, ("1", 0.4): 2}
            assert len(pool.release(1, idle=working)) == 7
            wait_until(lambda: asks_for(0, tiles=1) and cluster.free() == pytest.approx(1.6))
    finally:
        client.report_cluster_config(ClusterConfig().SerializeToString())


def test_a_notice_drains_a_workers_node_and_suspends_on_the_drivers(cluster, source, output, tmp_path):
    write(source, noise(2000), 1)
    words = "run", source, output, "steps.py:gated", f"folder={tmp_path}", "pause=0.1", "--tile", "1", "--no-check"

    def calls(node):
        return [line.split()[1] for line in lines("calls") if line.startswith(node.node_id)]

    with clouds.cloud() as drivers, clouds.cloud() as spots, clouds.cloud() as others:
        spot, other = (cluster.add(environment={URL_VARIABLE: mock.url}) for mock in (spots, others))
        environment = os.environ | {URL_VARIABLE: drivers.url}
        with started(*words, "--address", cluster.address, "--preemption", "aws", env=environment) as process:
            wait_until(lambda: calls(spot) and calls(other) and spots.answered)
            spots.preempted = True
            wait_until(lambda: not cluster.is_alive(spot))  # Ray ends a draining node once it is idle.
            since = len(calls(other))
            wait_until(lambda: len(calls(other)) > since + 20)  # Beyond its window, to what was handed back.
            drivers.preempted = True
            said = process.communicate(timeout=60)[1]
    assert process.returncode == 75
    for text in ("has a preemption notice from aws", "is draining", "Suspended by a preemption notice"):
        assert text in said
    assert "Lost" not in said
    assert len(set(calls(spot) + calls(other))) == len(lines("calls")) == recorded(output)


def test_a_worker_with_another_version_says_so(cluster, source, output, monkeypatch):
    write(source, noise(1), 1)
    cluster.add()
    monkeypatch.setattr("tilewright.cluster.ray.pool.installed_version", lambda: "0.0.1")
    monkeypatch.setattr("tilewright.cluster.engine.stage_runner._SETUP_FAILURES", 1)
    with pytest.raises(tw.FailedError, match=r"cannot start\. .*but the driver has 0\.0\.1\. Install the same"):
        tw.run(source, output, tw.ops.copy, address=cluster.address)
