"""Each analysis is killed in every stage, and resumes to what an undisturbed run gives."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage
from support import noise, snapshot, write

# Runs a call again and again, in children. The first is killed in stage 0 with half a batch recorded, the next in
# stage 1, and so on. The last one's result is printed.
KILLER = """
import itertools, json, os, signal, sys
import scipy.ndimage, scipy.sparse.csgraph, zarr  # Once, or each child would.
import tilewright as tw
from tilewright.storage.checkpoint.sink import Sink
{imports}

@tw.task(halo=1, table=True, version=1)
def bright(tile):
    return dict(zip("yx", (tile > 20).nonzero()))

def call(name):
    return {call}

def dying(self, committed, publish=Sink.publish):
    if self.ledger.stage != stage:
        return publish(self, committed)
    publish(self, committed[: len(committed) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

Sink.publish = dying
for stage in itertools.count():
    if not os.fork():
        result = call("killed/" + sys.argv[1])
        call("clean/" + sys.argv[1])
        print(json.dumps([stage, result.to_dict()]), flush=True)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
    assert tw.status("killed/" + sys.argv[2]).state == "interrupted"
"""
MODEL = "torch.manual_seed(0) and torch.nn.Conv2d(1, 2, 3, padding=1)"
INSTANCES = "tw.task(halo=2, instances=True, min_size=2, version=1)(lambda tile: tile)"
CALLS = {
    "label": ("out", "tw.run('image', name, tw.ops.gaussian(1), tw.ops.threshold(5), tw.ops.label, pyramid=2, {})", 6),
    "holes": ("out", "tw.run('image', name, tw.ops.threshold(-30), tw.ops.fill_holes, tw.ops.label, {})", 7),
    "instances": ("out", f"tw.run('labels', name, {INSTANCES}, tile=6, region='0:20', pyramid=1, {{}})", 6),
    "infer": ("out", f"tw.run('image', name, tw.ops.infer({MODEL}, window=8, batch=1), pyramid=1, {{}})", 2),
    "reduce": ("out", "tw.run('cube', name, tw.ops.gaussian(1), tw.ops.reduce(0, 'std'), memory='400KiB', {})", 3),
    "rechunk": ("out", "tw.run('cube', name, tw.ops.copy, chunks=(-1, 8, 8), memory='512KiB', {})", 2),
    "deconvolve": ("out", "tw.run('image', name, tw.ops.deconvolve([1, 2, 1], 2, block=8), tw.ops.affine(0.7), {})", 2),
    "measure": ("t.csv", "tw.measure('labels', 'image', to=name, {})", 2),
    "table": ("t.csv", "tw.run('image', name, tw.ops.gaussian(1), bright, {})", 2),
    "stats": ("s.json", "tw.stats('image', to=name, {})", 4),
}


def results(folder):
    files = {key: value[0] for key, value in snapshot(folder).items() if ".tilewright" not in key}
    return {key: b'"complete"' in data if b"job_id" in data else data for key, data in files.items()}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.exhaustive
def test_a_kill_in_every_stage(kind, tmp_path):
    name, call, stages = CALLS[kind]
    if kind == "infer":
        pytest.importorskip("torch")
    write(tmp_path / "image", image := noise((24, 24), "float32"), 4)
    write(tmp_path / "cube", noise((160, 32, 32), "float32"), (1, 32, 32))
    write(tmp_path / "labels", ndimage.label(image > 30, output=np.uint16)[0], 4)
    script = KILLER.format(imports="import torch" * (kind == "infer"), call=call.format("inline=True, quiet=True"))
    words = sys.executable, "-c", script, name, name + ".checkpoint" * ("." in name)
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    kills, result = json.loads(done.stdout)
    assert (kills, result["state"]) == (stages, "complete")
    *earlier, last = (stage["objects"]["computed"] for stage in result["outputs"][0]["stages"])
    assert (earlier, last > 0) == ([0] * (kills - 1), True)
    assert results(tmp_path / "killed") == results(tmp_path / "clean")
