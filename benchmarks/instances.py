"""Times the stages of an instance task whose model costs nothing, on cubes that all touch, and checks their number.

usage: python benchmarks/instances.py [--objects N ...] [--axes 2|3] [--workers N | --inline]

The time runs from the model's first tile to stored labels. The objects have 7 pixels a side, and the halo is 4.
"""

import argparse
import math
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import tilewright as tw

SIDE = 7  # Of an object, in pixels. It divides no tile, so the seams cut objects.
HALO = 4


@tw.task(halo=HALO, instances=True)
def cubes(tile, context):
    """Labels the cubes of a lattice, from 1 in each tile."""
    xp, _ = tw.backend(tile)
    places = [
        xp.arange(start, start + length, dtype=xp.int32) // SIDE - start // SIDE
        for start, length in zip(context.origin, tile.shape, strict=True)
    ]
    labels = 0
    for place in xp.ix_(*places):
        labels = labels * (int(place.max()) + 1) + place
    return labels + 1


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def measure(objects: int, axes: int, options: dict) -> None:
    across = math.ceil(objects ** (1 / axes) - 1e-9)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "empty.zarr"), Path(folder, "labels.zarr")
        chunks = (1024 if axes == 2 else 128,) * axes
        zarr.create_array(source, shape=(across * SIDE,) * axes, chunks=chunks, dtype="uint8")
        began, cpu = time.monotonic(), cpu_seconds()
        tw.run(source, output, cubes, quiet=True, **options)
        seconds, cpu = time.monotonic() - began, cpu_seconds() - cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        labels = zarr.open_array(output)
        found = max(int(np.max(labels.blocks[index])) for index in np.ndindex(labels.cdata_shape))
    if found != across**axes:
        raise SystemExit(f"There are {across**axes:,} objects, but the result has {found:,}.")
    costs = f", {cpu:.1f} CPU seconds and at most {peak} MiB" if options["inline"] else ""
    print(f"{found:,} objects in {axes}-D: {seconds:.1f} s{costs}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--axes", type=int, choices=(2, 3), default=2)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--inline", action="store_true")
    arguments = parser.parse_args()
    for objects in arguments.objects:
        measure(objects, arguments.axes, {"workers": arguments.workers, "inline": arguments.inline})


if __name__ == "__main__":
    main()
