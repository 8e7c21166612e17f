"""Times a mean over time, a rechunk, `deskew` and `deconvolve`, each beside two peers. Needs the bench extra.

usage: python benchmarks/arrays.py [mean] [rechunk] [deskew] [deconvolve] [scaling] [--repeats N] [--results FILE]

The second peer is stopped, and gets infinite seconds, once it has taken half as long again as the first, plus 10 s.

`scaling` runs the first two on cubes of one and ten times the budget, and notes each one's time and memory.

The cubes are float32 maps in Blosc, of 720 x 1440 with a GPU and 360 x 720 without. `scaling` uses one worker.
Its "host MiB" is the growth in peak resident memory, which should stay within the budget. That counts the freed memory
that the C library keeps, too.
"""

import argparse
import contextlib
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import array_peers
import numpy as np
import zarr
from harness import machine, ours, remove
from volumes import GPU, Kind, blosc, free_memory, microscope, open_array, repeated

import tilewright as tw
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.pools.pool import Pool
from tilewright.tasks.compute.arrays import to_host

MAP = (720, 1440) if GPU else (360, 720)
# Each worker's budget, and for a peer as much for each of our workers. On a GPU only the rechunk is held to it.
MEMORY = 8 << 30 if GPU else 128 << 20
MAPS = 4096 if GPU else 512
SERIES = "-1,24,48"
SCALING_MEMORY = 2 << 30 if GPU else 128 << 20
MEASURED_RUN = """
import json, sys, time
import tilewright as tw
source, output, memory, chunks = sys.argv[1:]
step = tw.ops.copy if chunks else tw.ops.reduce(0)
options = {"memory": memory, "chunks": chunks or None, "inline": True, "quiet": True}
tw.run(source, output, step, dry_run=True, **options)
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
before, began, cpu = peak(), time.monotonic(), time.process_time()
passes = len(tw.run(source, output, step, **options).outputs[0].stages)
times = {"seconds": time.monotonic() - began, "cpu seconds": time.process_time() - cpu}
print(json.dumps(times | {"passes": passes, "host MiB": peak() - before}))
"""


class Row(NamedTuple):
    step: Any
    peers: tuple[str, str]
    tolerance: float  # How far a peer's result may lie from ours, as a part of its largest value.
    shape: tuple[int, ...] | None = None  # Of a volume. Otherwise the source is a cube of maps.
    chunks: str | None = None


ROWS = {
    "mean": Row(tw.ops.reduce(0), ("script", "dask"), 1e-5),
    "rechunk": Row(tw.ops.copy, ("script", "cubed"), 0, chunks=SERIES),
    "deskew": Row(
        tw.ops.deskew(array_peers.ANGLE, array_peers.STEP, pixel_size=array_peers.PIXEL),
        ("script", "dask"),
        2e-3,
        (512, 2048, 2048) if GPU else (128, 512, 256),
    ),
    "deconvolve": Row(
        tw.ops.deconvolve(array_peers.PSF, array_peers.ITERATIONS, halo=array_peers.HALO, block=array_peers.BLOCK),
        ("script", "dask"),
        2e-2,
        (512, 1024, 1024) if GPU else (128, 128, 256),
    ),
}


def store(path: Path, length: int, chunks: tuple[int, ...], slab: Any, content: str = "microscope") -> Path:
    """An array in Blosc's LZ4 that repeats a slab along its first axis."""
    base = path.with_name("slab.zarr")
    remove(base)
    remove(path)
    kind = Kind(blosc(typesize=slab.itemsize), chunks, slab.shape, slab.dtype.name, content)
    open_array(base, kind).write(slab).result()
    return repeated(base, path, length / len(slab))


def cube(folder: Path, count: int) -> Path:
    """Temperatures in time slices, a tenth of them missing."""
    random = np.random.default_rng(0)
    slab = (280 + 20 * np.sin(np.linspace(0, 9, MAP[1])) + random.normal(size=(16, *MAP))).round(2).astype("float32")
    slab[random.random(slab.shape) < 0.1] = np.nan
    return store(folder / "source.zarr", count, (1, *MAP), slab, "climate")


def volume(folder: Path, shape: tuple[int, ...]) -> Path:
    """Blobs with shot noise."""
    slab = to_host(microscope((128, *shape[1:])).astype("uint16"))
    free_memory()
    return store(folder / "source.zarr", shape[0], (128,) * 3, slab)


def compare(name: str, pool: Pool, folder: Path, repeats: int) -> dict[str, Any]:
    """The median seconds of each side, and how many times as fast Tilewright is as the faster peer."""
    row, output, theirs = ROWS[name], folder / "ours.zarr", folder / "theirs.zarr"
    source = volume(folder, row.shape) if row.shape else cube(folder, MAPS)
    memory = MEMORY if row.chunks or not GPU else None
    planning = {"chunks": row.chunks, "memory": memory}
    timed = ours(pool, source, output, row.step, repeats + 1, planning=planning, memory=memory)
    seconds = {"tilewright": statistics.median(timed.seconds[1:])}
    expected = zarr.open_array(output, mode="r")
    sample = tuple(slice(n // 4, n // 4 + 96) for n in expected.shape)
    limit = None
    for peer in row.peers:
        remove(theirs)
        theirs.mkdir()
        shutil.copy(output / "zarr.json", theirs)
        words = source, theirs, name, peer, MEMORY * len(timed.result.devices), repeats
        command, began = [sys.executable, array_peers.__file__, *map(str, words)], time.monotonic()
        try:
            printed = subprocess.check_output(command, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            seconds[peer] = math.inf
            continue
        limit = 1.5 * (time.monotonic() - began) + 10
        seconds[peer] = statistics.median(json.loads(printed.splitlines()[-1]))
        slack = row.tolerance * np.nanmax(expected[sample])
        np.testing.assert_allclose(zarr.open_array(theirs, mode="r")[sample], expected[sample], rtol=0, atol=slack)
    ratio = min(seconds[peer] for peer in row.peers) / seconds["tilewright"]
    return {
        "MiB": zarr.open_array(source).nbytes >> 20,
        "seconds": seconds,
        "ratio": ratio,
        "bottleneck": timed.result.bottleneck,
    }


def scaling(folder: Path) -> dict[str, Any]:
    """Each run is one worker in a process of its own, whose peak memory is taken beyond that of a dry run."""
    found: dict[str, Any] = {"budget MiB": SCALING_MEMORY >> 20}
    for times in (1, 10):
        source = cube(folder, times * SCALING_MEMORY // (4 * MAP[0] * MAP[1]))
        for name, chunks in (("mean", ""), ("rechunk", SERIES)):
            remove(folder / "ours.zarr")
            words = [sys.executable, "-c", MEASURED_RUN, source, folder / "ours.zarr", SCALING_MEMORY, chunks]
            found[f"{name} x{times}"] = json.loads(subprocess.check_output(list(map(str, words)), text=True))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*ROWS, "scaling"])
    parser.add_argument("--memory-folder", default="/dev/shm")
    parser.add_argument("--repeats", type=int, default=3, help="of each side, with its kernels compiled")
    parser.add_argument("--results", type=Path, default=Path("arrays.json"))
    given, results = parser.parse_args(), machine()
    with contextlib.closing(open_pool(lambda: None)) as pool:
        for name in given.rows:
            with tempfile.TemporaryDirectory(dir=given.memory_folder) as temporary:
                folder = Path(temporary)
                results[name] = scaling(folder) if name == "scaling" else compare(name, pool, folder, given.repeats)
            print(name, results[name], flush=True)
            given.results.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
