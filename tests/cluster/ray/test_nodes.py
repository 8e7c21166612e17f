"""A job on a real Ray of several nodes, which come and go."""

import json
import threading

import numpy as np
import pytest
from support import assert_same, lines, nodes, noise, read, recorded, started, wait_until, write

import tilewright as tw

pytestmark = pytest.mark.ray

MODEL = """
import os, time
from pathlib import Path
import numpy as np, ray
import tilewright as tw

@tw.task(halo=0, dtype="float64")
class Model:
    def __init__(self, weights: Path, folder: str):
        self.weights, self.folder = np.load(weights), folder

    def __call__(self, tile, context):
        with open(f"{self.folder}/calls", "a") as calls:
            print(ray.get_runtime_context().get_node_id(), context.origin[0], file=calls)
        time.sleep(0.25 * os.path.exists(f"{self.folder}/dawdle"))
        return tile * self.weights[-1]
"""


def test_nodes_join_die_drain_and_go_silent_and_the_job_goes_on(source, output, tmp_path):
    write(source, data := noise(1000), 1)
    (tmp_path / "model.py").write_text(MODEL)
    np.save(tmp_path / "weights.npy", np.full(1 << 17, 1.5))  # 1 MB, so Ray passes it through its object store.
    (tmp_path / "dawdle").touch()
    step = f"{tmp_path}/model.py:Model", f"weights={tmp_path}/weights.npy", f"folder={tmp_path}"
    said = []

    def calls(node):
        return [line.split()[1] for line in lines(tmp_path / "calls") if line.startswith(node.node_id)]

    def heard(text):
        wait_until(lambda: any(text in line for line in said))

    with nodes.cluster() as cluster:
        first = cluster.add()
        options = "--tile", "1", "--address", cluster.address, "--no-check", "--json"
        with started("run", source, output, *step, *options) as process:
            listener = threading.Thread(target=lambda: [said.append(line) for line in process.stderr])
            listener.start()
            wait_until(lambda: recorded(output) > 3)
            cluster.kill(first)
            heard("Lost worker 0")
            heard("No worker is ready. Waiting")

            drained, silent = cluster.add(), cluster.add()
            wait_until(lambda: len(calls(drained)) > 3 and len(calls(silent)) > 3)
            frozen = cluster.processes(silent)
            try:
                for each in frozen:
                    each.suspend()
                cluster.drain(drained)
                heard("is draining")
                last = cluster.add()
                wait_until(lambda: calls(last))
                heard("did not answer")
                (tmp_path / "dawdle").unlink()
                result = json.loads(process.stdout.read())
                listener.join()
            finally:
                for each in frozen:
                    each.kill()

    assert (result["state"], result["objects"]["computed"]) == ("complete", 1000)
    assert_same(read(output), data * 1.5)
    assert not set(calls(drained)) & set(calls(last))  # A draining node commits all that it computes.
    assert len(lines(tmp_path / "calls")) < 1010
    assert tw.verify(output).state == "complete"


def test_a_suspension_ends_although_the_cluster_died_with_the_signal(source, output):
    write(source, noise(5000), 1)
    with nodes.cluster() as cluster:
        cluster.add()
        with started("run", source, output, "copy", "--tile", "1", "--address", cluster.address) as process:
            wait_until(lambda: recorded(output))
            cluster.kill_all()
            process.terminate()
            process.communicate(timeout=30)
    assert (process.returncode, tw.status(output).state) == (75, "suspended")
