"""Times jobs other than one filter of a Zarr array, with stores in memory. Needs the bench and tiff extras.

usage: python benchmarks/pipelines.py [tiff] [objects] [tiny] [ray] [small_chunks] [--results FILE]
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from harness import Timed, machine, remove, timed
from volumes import GPU, Kind, blosc, open_array, repeated, volume

import tilewright as tw
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.pools.pool import Pool
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.tables.summary_request import MeasureRequest

Figures = dict[str, Any]
REPEATS = 3


def warm_and_time(pool: Pool, source: Path, output: Path, *steps: Any, **options: Any) -> Timed:
    """Runs a job once to compile its kernels, and then times it."""
    request = ArrayRequest(sources=[source], output=output, steps=steps, options=with_defaults(options))
    timed(pool, request, repeats=1)
    return timed(pool, request, REPEATS)


def figures(run: Timed) -> Figures:
    return {"GB/s": run.rate(4), "seconds": run.seconds, "bottleneck": run.result.bottleneck}


def median_seconds(output: Path, work: Callable[[], object], repeats: int = REPEATS) -> float:
    """The median time of work that makes an output."""
    seconds = []
    for _ in range(repeats):
        remove(output)
        began = time.monotonic()
        work()
        seconds.append(time.monotonic() - began)
    return statistics.median(seconds)


def tiff(folder: Path) -> Figures:
    """An uncompressed stack of 4 GiB."""
    values = open_array(volume(folder, "blosc", 4)).read().result()
    stack, output = folder / "stack.tif", folder / "out.zarr"
    tifffile.imwrite(stack, values, bigtiff=True, metadata={"axes": "ZYX"})
    with contextlib.closing(open_pool(lambda: None)) as pool:
        smooth = warm_and_time(pool, stack, output, tw.ops.gaussian(sigma=2))
        pyramid = warm_and_time(pool, stack, output, tw.ops.copy, pyramid=True)
    if not np.array_equal(open_array(output / "0").read().result(), values):
        raise AssertionError("The copy differs from the stack.")
    return {"gaussian": figures(smooth), "copy --pyramid": figures(pyramid)}


def objects(folder: Path) -> Figures:
    """From a volume of 4 GiB to a pyramid of labels, and then to a table of the objects."""
    source, labels, table = volume(folder, "blosc", 4), folder / "labels.zarr", folder / "objects.csv"
    steps = tw.ops.gaussian(sigma=2), tw.ops.threshold(level=400), tw.ops.label
    request = MeasureRequest(sources=[labels], image=source, output=table, options=with_defaults({}))
    measured = []
    with contextlib.closing(open_pool(lambda: None)) as pool:
        labelled = warm_and_time(pool, source, labels, *steps, pyramid=True)
        for _ in range(1 + REPEATS):
            table.unlink(missing_ok=True)
            remove(table.with_name(f"{table.name}.checkpoint"))
            measured += timed(pool, request, repeats=1).seconds
    rows = len(table.read_text().splitlines()) - 1
    return {"label --pyramid": figures(labelled), "measure": statistics.median(measured[1:]), "objects": rows}


def tiny(folder: Path) -> Figures:
    """Seconds for the whole command, through Ray, on 16 chunks."""
    source, output = folder / "tiny.zarr", folder / "out.zarr"
    open_array(source, Kind(blosc(), objects=(16, 16), shape=(64, 64))).write(np.eye(64, dtype="uint16")).result()
    command = [sys.executable, "-m", "tilewright", "run", str(source), str(output), "gaussian", "sigma=2", "--quiet"]
    return {"seconds": median_seconds(output, lambda: subprocess.run(command, check=True))}


def ray(folder: Path) -> Figures:
    """Seconds for a program that only starts Ray, and has one actor answer: the floor under `tiny`."""
    command = [sys.executable, str(Path(__file__).with_name("ray_floor.py")), *(["--gpu"] if GPU else [])]
    return {"seconds": median_seconds(folder / "out.zarr", lambda: subprocess.run(command, check=True))}


def small_chunks(folder: Path) -> Figures:
    """A `copy` of 16^3 chunks on the CPU, beside tensorstore's: of 128 MiB, where fixed costs count, and of 4 GiB."""
    kind, source = Kind(blosc(), objects=(16, 16, 16), shape=(256, 512, 512)), folder / "small-chunks.zarr"
    open_array(source, kind).write(np.random.default_rng(0).poisson(100, kind.shape).astype(kind.dtype)).result()
    large = repeated(source, folder / "many-chunks.zarr", 32)
    return {
        "128 MiB": race_copies(source, folder / "out.zarr", kind, turns=3 * REPEATS),
        "4 GiB": race_copies(large, folder / "out.zarr", replace(kind, shape=open_array(large).shape), turns=REPEATS),
    }


def race_copies(source: Path, output: Path, kind: Kind, turns: int) -> Figures:
    """The median seconds of tensorstore's copy, which does not sync, and of Tilewright's in this process."""
    copies = (
        lambda: open_array(output, kind).write(open_array(source)).result(),
        lambda: tw.run(source, output, tw.ops.copy, device="cpu", inline=True, quiet=True),
    )
    # They take turns, since each varies with whatever else the machine does. The first turn warms them up.
    seconds = [[median_seconds(output, copy, repeats=1) for copy in copies] for _ in range(1 + turns)]
    theirs, own = map(statistics.median, zip(*seconds[1:], strict=True))
    for start in range(0, kind.shape[0], 256):
        if not np.array_equal(*(open_array(path)[start : start + 256].read().result() for path in (source, output))):
            raise AssertionError("The copy differs from its source.")
    return {"ours": own, "tensorstore": theirs, "ratio": theirs / own}


def main() -> None:
    rows = {row.__name__: row for row in (tiff, objects, tiny, ray, small_chunks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--memory-folder", default="/dev/shm")
    parser.add_argument("--results", type=Path, default=Path("pipelines.json"))
    given, results = parser.parse_args(), machine()
    with tempfile.TemporaryDirectory(dir=given.memory_folder) as folder:
        for row in given.rows:
            results[row] = rows[row](Path(folder))
            print(row, results[row], flush=True)
            given.results.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
