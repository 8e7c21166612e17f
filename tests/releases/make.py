"""Writes the checkpoints that pin a release. Run it with that release installed: python make.py ARCHIVE.tar.xz

Each job has a folder with its sources, its output and `command.json`. The archive keeps the files' times, which
checkpoints record and git does not.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray
import zarr

# Kills the run in one stage, after it has recorded half of that and stored a little more.
DYING = """
import os, signal, sys
from tilewright._cli import main
from tilewright.storage.sink import Sink

def publish(self, committed, original=Sink.publish, recorded=[]):
    if self.ledger.stage != int(os.environ["STAGE"]):
        return original(self, committed)
    part = committed[: self.ledger.total // 2 - len(recorded)]
    original(self, part)
    recorded += part
    if len(part) < len(committed):
        os.kill(os.getpid(), signal.SIGKILL)

Sink.publish = publish
main()
"""
TASK = "steps.py:brighten offset=offset.npy api_key=sk-pinned-4711 url=https://me:pw-pinned@host/a?sig=sig-pinned"
# Each command, and the stage in which its half-finished copy is killed.
JOBS = {
    "plain": ("run in.zarr out.zarr minimum size=3", 0),
    "sharded": ("run sharded.zarr out.zarr minimum size=3", 0),
    "sparse": ("run sparse.zarr out.zarr minimum size=3 --region :12", 0),
    "npy": ("run in.npy out.zarr minimum size=3 --chunks 4", 0),
    "group": ("run dataset.zarr/v out.zarr minimum size=3", 0),
    "label": ("run in.zarr out.zarr threshold level=150 label --pyramid 1", 3),
    "measure": ("measure labels.zarr in.zarr --to out.csv", 0),
    "task": (f"run in.zarr out.zarr {TASK}", 0),
}


def prepare(folder, command):
    """Makes the sources that a command names."""
    folder.mkdir()
    values = np.random.default_rng(0).integers(1, 256, (16, 16), dtype="u1")
    sparse = np.where(np.arange(16) < 8, values, 0).astype("u1")
    writers = {
        "in.zarr": lambda path: zarr.create_array(path, data=values, chunks=(4, 4)),
        "sharded.zarr": lambda path: zarr.create_array(path, data=values, chunks=(4, 4), shards=(8, 8)),
        "sparse.zarr": lambda path: zarr.create_array(path, data=sparse, chunks=(4, 4)),
        "labels.zarr": lambda path: zarr.create_array(path, data=values // 64, chunks=(4, 4)),
        "in.npy": lambda path: np.save(path, values),
        "dataset.zarr": lambda path: xarray.Dataset(
            {"v": (("y", "x"), values.astype("f4"))}, {"y": np.arange(16.0), "x": np.arange(16.0)}
        ).to_zarr(path, zarr_format=2, encoding={"v": {"chunks": (4, 4)}}),
        "steps.py": lambda path: shutil.copy(Path(__file__).with_name("steps.py"), path),
        "offset.npy": lambda path: (np.save(path, 5), np.save(path.with_name("gain.npy"), 2)),
    }
    for name, write in writers.items():
        if name in command:
            write(folder / name)
    (folder / "command.json").write_text(json.dumps(command.split()))


def run(folder, command, status, **environment):
    prepare(folder, command)
    start = ["-c", DYING] if "STAGE" in environment else ["-m", "tilewright"]
    words = [sys.executable, "-B", *start, *command.split(), "--inline", "--device", "cpu"]
    assert subprocess.run(words, cwd=folder, env=os.environ | environment).returncode == status


with tempfile.TemporaryDirectory(prefix="release-") as root:
    for name, (command, stage) in JOBS.items():
        run(Path(root, f"{name}-finished"), command, 0)
        run(Path(root, f"{name}-half"), command, -9, STAGE=str(stage))
    run(Path(root, "task-failed"), JOBS["task"][0], 1, DENIED="1")
    run(Path(root, "iteration-half"), "run in.zarr out.zarr steps.py:count_up --tile 16", 75, SUSPEND="1")
    anonymous = ["--owner=0", "--group=0", "--numeric-owner"]
    subprocess.run(
        ["tar", "--format=posix", "--sort=name", *anonymous, "-cJf", sys.argv[1], "-C", root, "."], check=True
    )
