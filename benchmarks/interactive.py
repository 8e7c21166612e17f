"""How long a notebook waits: for a preview of a huge array, and for the first chunk of each of several runs.

python benchmarks/interactive.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import tilewright as tw

PAUSE_SECONDS = 10  # For an edit of the notebook.


@tw.task(halo=0)
def add(tile, *, amount: int):
    return tile + amount


def time_previews(folder: Path) -> None:
    array = zarr.create_array(folder / "huge.zarr", shape=(4096, 32768, 32768), chunks=(64, 256, 256), dtype="uint16")
    array[64:128, :512, :512] = np.random.default_rng(0).integers(0, 1000, (64, 512, 512), "uint16")
    for name in ("first", "second"):
        for steps in ([tw.ops.gaussian(2)], [tw.ops.gaussian(2), tw.ops.threshold(500), tw.ops.label()]):
            began, cpu = time.monotonic(), time.process_time()
            tw.preview(folder / "huge.zarr", *steps, region=np.s_[96:97, 128:384, 128:384], quiet=True)
            seconds = f"{time.monotonic() - began:.2f} s, {time.process_time() - cpu:.2f} CPU s"
            print(f"{name} preview of 256 x 256 in 8 TiB, up to {steps[-1].type.name}: {seconds}")


def time_runs(folder: Path) -> None:
    zarr.create_array(folder / "small.zarr", data=np.ones((256, 256), "uint16"), chunks=(64, 64))
    runs = [
        ("first run", 0, tw.ops.gaussian(1)),
        ("at once after a built-in step", 0, tw.ops.gaussian(2)),
        ("a task, at once after a built-in step", 0, add(amount=1)),
        ("at once after a task", 0, add(amount=2)),
        (f"{PAUSE_SECONDS} s after a task", PAUSE_SECONDS, add(amount=3)),
    ]
    for number, (name, pause, step) in enumerate(runs):
        time.sleep(pause)
        print(
            f"{name}: first chunk after {first_chunk_seconds(folder / 'small.zarr', folder / str(number), step):.2f} s"
        )


def first_chunk_seconds(source: Path, output: Path, step: object) -> float:
    began, moments = time.monotonic(), []
    tw.run(source, output, step, quiet=True, progress=lambda update: update.done and moments.append(time.monotonic()))
    return moments[0] - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        time_previews(Path(temporary))
        time_runs(Path(temporary))
