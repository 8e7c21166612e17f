"""Steps that are sent to another process make the same job there as in their sender."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same, noise, read, write

STEPS = """
from __future__ import annotations
from pathlib import Path
import numpy as np
import tilewright as tw
from . import helpers

Gain = float
TABLE = "table.npy"

@tw.task(halo=lambda weights: len(np.load(weights)) // 2, dtype="float64")
class Model:
    def __init__(self, weights: Path = Path("weights.npy"), gain: Gain = 2):
        self.gain = gain * np.load(weights)[0]

    def __call__(self, tile):
        return helpers.scale(tile, self.gain)

@tw.task(halo=0, version="1")
def versioned(tile):
    return eval("tile + 1")

@tw.task(halo=0)
def looked_up(tile):
    return tile + np.load(TABLE)
"""
SENDER = """
import sys, pathlib, tilewright as tw
from lab import steps
from tilewright.cluster.submit.step_transport import to_portable
from tilewright.tasks.usercode.shipping import pack

chain = [getattr(steps, name) for name in sys.argv[1:]]
pathlib.Path("../packed").write_bytes(pack(to_portable(chain, ())))
tw.run("../in.zarr", "../out.zarr", *chain, inline=True, device="cpu")
"""
RECEIVER = """
import pathlib, tilewright as tw
from tilewright.tasks.usercode.shipping import unpack

steps = [step.to_step() for step in unpack(pathlib.Path("packed").read_bytes())]
pathlib.Path("out.zarr/c/0").unlink()
try:
    counts = tw.run("in.zarr", "out.zarr", *steps, inline=True, device="cpu").objects
    print(counts.computed, counts.reused)
except tw.RefusedError as error:
    print(error)
"""


@pytest.fixture
def send_and_rerun(tmp_path):
    """Runs tasks in one process, and again in another that was sent them.

    The tasks are in an installed package, which only the sender has.
    """
    (package := tmp_path / "desk" / "site-packages" / "lab").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "steps.py").write_text(STEPS)
    (package / "helpers.py").write_text("def scale(x, by):\n    return x * by\n")
    np.save(tmp_path / "desk/weights.npy", [1.5, 0, 0])
    np.save(tmp_path / "desk/table.npy", np.uint16(1))

    def send_and_rerun(*names):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path])}
        subprocess.run([sys.executable, "-c", SENDER, *names], cwd=tmp_path / "desk", env=environment, check=True)
        return subprocess.check_output([sys.executable, "-c", RECEIVER], cwd=tmp_path, text=True)

    return send_and_rerun


def test_defaults_versions_and_installed_tasks_keep_their_identity(send_and_rerun, source, output):
    write(source, data := noise(4), 1)
    assert send_and_rerun("Model", "versioned") == "1 3\n"
    assert_same(read(output), data * 3.0 + 1)


def test_a_file_that_the_code_names_counts_as_the_cluster_has_it(send_and_rerun, source, tmp_path):
    write(source, noise(4), 1)
    np.save(tmp_path / "table.npy", np.uint16(2))
    assert "the file table.npy changed" in send_and_rerun("looked_up")
