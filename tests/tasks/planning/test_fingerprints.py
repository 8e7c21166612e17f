"""Each job keeps its identity, since a checkpoint with another one would be refused.

Release 0.1.0 gave these fingerprints. One changes only with a step's version, or with a migration.
"""

import json
import sys

import numpy as np
import pytest
from support import run, write
from support.commands import invoke
from xxhash import xxh3_64_hexdigest

import tilewright as tw

TASKS = """
import dataclasses, enum, functools
import numpy as np
import tilewright as tw
from scipy import special
from tilewright import backend

TABLE = {"gain": 2, "weights": np.arange(3.0), "names": {"a", "b"}}

class Mode(enum.Enum):
    PLAIN = 1

@dataclasses.dataclass(frozen=True)
class Settings:
    offset: int = 1
    mode: Mode = Mode.PLAIN

@functools.cache
def gain():
    return TABLE["gain"] * int(special.comb(2, 1))

@tw.task(halo=lambda size: size // 2, dtype="float32", mode="nearest")
def function(tile, *, size: int = 3):
    xp, ndi = backend(tile)
    return ndi.maximum_filter(tile, size).astype(xp.float32) * gain()

@tw.task(halo=0)
class Class:
    def __init__(self, times: int):
        self.settings = Settings(times)
    def __call__(self, tile):
        return tile + self.settings.offset

@tw.task(halo=0, version="2")
def versioned(tile):
    return tile

@tw.task(halo=0, drop_axes=0)
def project(tile):
    return tile.max(axis=0)

@tw.task(halo=0)
def add(tile, more):
    return tile + more

from tilewright import Context, FailedError, RefusedError, Result, SuspendedError, TilewrightError
from tilewright import measure, ops, pause, run, stats, status, submit, task, verify

@task(halo=0)
def public_names(tile):
    classes = Context, FailedError, RefusedError, Result, SuspendedError, TilewrightError
    functions = measure, pause, run, stats, status, submit, task, verify
    return tile + len([classes, functions, ops, tw.backend, tw.Context, tw.ops])

SETTINGS = {"gain": 2, "before": [ops.gaussian(sigma=2), ops.label(), ops.copy]}

@task(halo=0)
def names_steps(tile):
    return tile * SETTINGS["gain"] + len([ops.median, tw.ops.downsample])
"""
FINGERPRINTS = {
    "copy": "eb1e8f1e426565d0",
    "copy --chunks 2 --shards 8": "7898211bdc1c3a37",
    "copy --zarr-format 2 --compressor zstd": "90ee8eb450e0a9d5",
    "copy --region :8": "8d5d81c0fd6e6dc4",
    "copy --mask in.zarr": "2dc445b913233759",
    "copy --pyramid 2": "6b1a7b97a9f396da",
    "cast dtype=int16": "823fc9f82dd98c9f",
    "rescale scale=2 offset=1": "c4c0185f557ea78f",
    "rescale in_range=0,255 out_range=0,1 dtype=float32": "8df065c435fbf8c1",
    "threshold level=9": "86f5aa6f15133d7f",
    "gaussian sigma=1.5": "bbe4c65723ee5353",
    "gaussian sigma=1,2 order=1 mode=constant cval=3 dtype=uint8": "cfe318690f609010",
    "gaussian sigma=1 --nodata 0": "b4ae8310b631bf3f",
    "gradient_magnitude": "24d10565edad4264",
    "uniform size=5": "2c74a60c7a2d4a81",
    "median size=3": "b66f4d737e3248ac",
    "minimum size=3": "16d42e2008f7166b",
    "maximum size=3,5": "029bff699eb77867",
    "opening size=3": "8a0e5915b1b3732d",
    "closing size=3": "9c120171aa2f36fc",
    "laplace": "54e4f03941c76c43",
    "convolve weights=weights.npy": "edc77fad76b6cfbc",
    "diffuse iterations=2 kappa=9": "8c48c39cef486b37",
    "downsample factor=2": "37b14b3d982f66b9",
    "select index=2:9,3": "4faf85942b7d25c1",
    "transpose": "811ae8516062d072",
    "reduce axis=0 method=std": "c9d921122fe09459",
    "affine matrix=0.5,2 offset=1": "c3b57c6b3fd7404b",
    "tophat size=3": "6b527552d5dcd823",
    "deconvolve psf=weights.npy iterations=2": "a97a199eda4da059",
    "label": "7b5ece98732f8a34",
    "gaussian sigma=1 threshold level=9 label connectivity=full min_size=2": "3a01347cebf72a5f",
    "threshold level=9 fill_holes label": "9465c2761c7fe726",
    "measure in.zarr --to out.csv": "5aa402095743e634",
    "stats --to out.json": "2a72c14211dd968a",
    "pinned.py:function size=5": "284c44965d6670e7",
    "pinned.py:Class times=3": "b9444c6da8f9f418",
    "pinned.py:public_names": "1dab92cf3645bb5b",
    "pinned.py:names_steps": "5b20857b9c853eb6",
    "pinned.py:versioned": "ee3f4d15f4334ef9",
    "pinned.py:project": "0f59c35ee4828383",
    "pinned.py:add --input more=in.zarr": "1794ad59c024c10b",
}


@pytest.fixture(autouse=True)
def files(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(source, np.arange(256, dtype="u1").reshape(16, 16), 4)
    np.save("weights.npy", np.arange(9.0).reshape(3, 3))
    (tmp_path / "pinned.py").write_text(TASKS)


@pytest.mark.parametrize("job", FINGERPRINTS)
def test_a_job_keeps_its_fingerprint(job, tmp_path):
    name, *words = job.split()
    if name in ("measure", "stats"):
        invoke(name, "in.zarr", *words, "--inline")
    else:
        invoke("run", "in.zarr", "out.zarr", name, *words, "--inline")
    assert fingerprint(tmp_path) == FINGERPRINTS[job]


def test_deskew_keeps_its_fingerprint(source, tmp_path):
    write(source, np.zeros((4, 4, 4), "u1"), 2)
    run("in.zarr", "out.zarr", tw.ops.deskew(30, 2, pixel_size=1))
    assert fingerprint(tmp_path) == "5d60babd38cf5adf"


def test_passes_keep_their_fingerprint(source, tmp_path):
    write(source, np.zeros((160, 32, 32), "f4"), (1, 32, 32))
    run("in.zarr", "out.zarr", tw.ops.copy, chunks=(-1, 8, 8), memory="512KiB")
    run("in.zarr", "mean/out.zarr", tw.ops.reduce(0), memory="1MiB")
    assert (fingerprint(tmp_path / "out.zarr"), fingerprint(tmp_path / "mean")) == (
        "97e1ed19d9c8dfe3",
        "7cc631239649876a",
    )


def doubled(batch):
    return 2 * batch


def test_inference_keeps_its_fingerprint(tmp_path):
    pytest.importorskip("torch")
    run("in.zarr", "out.zarr", tw.ops.infer(doubled, window=8, activation="sigmoid"))
    assert fingerprint(tmp_path) == "efd54aea9425fd2e"


def fingerprint(folder):
    """A hash of the identity and the stages in the one job record under a folder."""
    (file,) = folder.rglob("job.json")
    record = json.loads(file.read_text())
    stages = [(stage["name"], stage["folder"], stage["layout"]) for stage in record["stages"]]
    described = json.dumps([record["identity"], stages], sort_keys=True)
    print(described)  # Shown if the test fails.
    return xxh3_64_hexdigest(described.encode())
