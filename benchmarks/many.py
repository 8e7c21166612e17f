"""Runs many small sources as one job on one worker, through Ray.

usage: python benchmarks/many.py [arrays] [files] [--device auto|gpu|cpu]

`files` needs the tiff and video extras.

The step is `gaussian sigma=2`. `arrays` is 1,000 arrays of 128 x 128 in memory. `files` is 64 TIFFs of 2048 x 2048 and
8 videos of 120 frames of 1280 x 720.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage

import tilewright as tw
from tilewright.cluster.driver.driver import run_jobs
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import SuspendControl
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import with_defaults

RANDOM = np.random.default_rng(0)


def timed(pool: Pool, sources: Path, options: EngineSettings) -> tuple[float, RunStats]:
    """From the glob to the last "complete"."""
    began, control = time.monotonic(), SuspendControl()
    output, steps = f"{sources.parent}-out/{{name}}.zarr", [tw.ops.gaussian(sigma=2)]
    request = ArrayRequest(sources=[sources], output=output, steps=steps, options=with_defaults({}))
    _, stats = run_jobs(request.plan(control.check), pool, options, control, Progress(), began)
    return time.monotonic() - began, stats


def small_arrays(folder: Path, count: int) -> Path:
    for i in range(count):
        zarr.create_array(folder / f"{i}.zarr", data=RANDOM.integers(0, 1000, (128, 128), np.uint16), chunks=(128, 128))
    return folder / "*"


def arrays(pool: Pool, folder: Path) -> dict[str, object]:
    seconds, tally = timed(pool, small_arrays(folder / "arrays", 1000), EngineSettings())
    return {"ms for each": round(seconds, 1), "ms of that computing": round(tally.totals["compute"], 1)}


def files(pool: Pool, folder: Path) -> dict[str, object]:
    """64 images of 2048^2 uint16, and 8 videos of 120 frames of 1280 x 720, under a budget of 2 GiB."""
    import av
    import tifffile

    (folder := folder / "files").mkdir()
    for i in range(64):
        tifffile.imwrite(folder / f"image{i}.tif", RANDOM.integers(0, 1000, (2048, 2048), np.uint16))
    picture = RANDOM.integers(0, 255, (45, 80, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    for i in range(8):
        with av.open(folder / f"video{i}.mp4", "w") as video:
            stream = video.add_stream("mpeg4", 30, width=1280, height=720)
            for frame in range(120):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, i + frame, 1), "rgb24")))
            video.mux(stream.encode())
    seconds, tally = timed(pool, folder / "*", EngineSettings(memory=2 << 30))
    with av.open(folder / "video7.mp4") as video:
        *_, last = video.decode(video=0)
    for name, plane, values in (
        ("image63", ..., tifffile.imread(folder / "image63.tif")),
        ("video7", -1, last.to_ndarray(format="rgb24")),
    ):
        expected = ndimage.gaussian_filter(values.astype(float), 2, axes=(0, 1))
        if np.abs(zarr.open_array(f"{folder}-out/{name}.zarr")[plane] - expected).max() > 0.51:
            raise AssertionError(f"The result for {name} is wrong.")
    return {"seconds": round(seconds, 1), "most MiB held": {kind: held >> 20 for kind, held in tally.memory.items()}}


def main() -> None:
    rows = {"arrays": arrays, "files": files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--folder", default="/dev/shm")
    given = parser.parse_args()
    pool = open_pool(lambda: None, device=given.device, workers=1)
    with contextlib.closing(pool), tempfile.TemporaryDirectory(dir=given.folder) as folder:
        timed(pool, small_arrays(Path(folder, "warm"), 2), EngineSettings())
        for row in given.rows:
            print(row, json.dumps(rows[row](pool, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
