"""Times whole commands on a file system that takes a millisecond for each call, as one across a network does.

usage: python benchmarks/slow_disk.py audits [--layouts nested flat ...] [--folder DIR]
       python benchmarks/slow_disk.py commits [--workers N] [--milliseconds MS]

slow_disk.c adds the delay, to the calls of Python and of C alike. It needs Linux, glibc 2.33 or later, and `cc`.
A `--folder` keeps the arrays for the next time. By default they lie in memory, so that only the delay counts.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

COMMAND = [sys.executable, "-m", "tilewright"]
CHUNK_SIDE = 4
# The grid of 100,000 chunks, and the Zarr format: 3 has nested keys, and 2 flat ones.
LAYOUTS = {
    "nested": ((40, 50, 50), 3),
    "flat": ((40, 50, 50), 2),
    "planes": ((100_000, 1, 1), 3),
    "line": ((100_000,), 3),
}


class SlowDisk:
    """A folder that is slow for the commands which `timed` runs."""

    def __init__(self, root: Path, scratch: Path, milliseconds: float) -> None:
        self.root = root
        library = scratch / "slow_disk.so"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        self._environment = os.environ | {
            "LD_PRELOAD": str(library),
            "SLOW_DISK_ROOT": str(root),
            "SLOW_DISK_LOCKS": str(scratch / "locks"),
            "SLOW_DISK_MICROSECONDS": str(round(1000 * milliseconds)),
        }
        # A Python that was built for an older glibc calls other functions, which are not delayed.
        stats = f"import os, timeit; print(min(timeit.repeat(lambda: os.stat({str(root)!r}), number=1)))"
        quickest = float(subprocess.check_output([sys.executable, "-c", stats], env=self._environment))
        if 1000 * quickest < milliseconds:
            raise SystemExit("The delay does not reach this Python's calls.")

    def timed(self, *words: object) -> dict[str, float]:
        """Runs a command, which must leave its output complete. The seconds include Python's start."""
        began, cpu_before = time.monotonic(), cpu_seconds()
        printed = subprocess.check_output([*COMMAND, *map(str, words), "--json"], env=self._environment)
        seconds, cpu = time.monotonic() - began, cpu_seconds() - cpu_before
        result = json.loads(printed)
        assert result["state"] == "complete"
        return {
            "seconds": round(seconds, 1),
            "cpu_seconds": round(cpu, 1),
            "load": round(os.getloadavg()[0], 1),
            "computed": result["objects"]["computed"],
        }


def cpu_seconds() -> float:
    """The CPU time of the commands that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_source(path: Path, grid: tuple[int, ...], zarr_format: int) -> None:
    """Makes an array of tiny chunks that all hold ones, unless it is there."""
    if path.exists():
        return
    chunks = (CHUNK_SIDE,) * len(grid)
    shape = tuple(CHUNK_SIDE * length for length in grid)
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="u1", compressors=None, zarr_format=zarr_format)
    for index in np.ndindex(grid):
        file = path / array.metadata.encode_chunk_key(index)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(np.ones(chunks, "u1").tobytes())


def audits(disk: SlowDisk, layouts: list[str]) -> None:
    """A rerun, `status` and `verify` of a finished job."""
    for name in layouts:
        source, output = disk.root / f"{name}.zarr", disk.root / f"{name}-copy.zarr"
        write_source(source, *LAYOUTS[name])
        run = ["run", str(source), str(output), "copy", "--device", "cpu", "--quiet"]
        subprocess.run([*COMMAND, *run, "--inline"], check=True, stdout=subprocess.DEVNULL)
        for words in (run, ["status", str(output)], ["verify", str(output)]):
            print(json.dumps({"layout": name, "command": words[0], **disk.timed(*words)}), flush=True)


def commits(disk: SlowDisk, workers: int) -> None:
    """New outputs, by workers that share one node's locks. Each is also timed at a fifth of the size."""
    cases = {"nested": (3, ["copy"]), "flat": (2, ["copy"]), "all fill": (3, ["rescale", "scale=0"])}
    for name, (zarr_format, step) in cases.items():
        times = []
        for planes in (16, 80):
            source, output = disk.root / f"{planes}-{zarr_format}.zarr", disk.root / "new.zarr"
            write_source(source, (planes, 4, 32), zarr_format)
            shutil.rmtree(output, ignore_errors=True)
            options = ["--chunks", CHUNK_SIDE, "--tile", "4,16,128", "--workers", workers, "--device", "cpu", "--quiet"]
            times.append(disk.timed("run", source, output, *step, *options))
        small, large = times
        rate = (large["computed"] - small["computed"]) / (large["seconds"] - small["seconds"])  # Without the start.
        print(json.dumps({"output": name, "chunks_a_second": round(rate), **large}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["audits", "commits"])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--milliseconds", type=float, default=1.0)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        root = (options.folder or Path(in_memory)).resolve()
        root.mkdir(exist_ok=True)
        disk = SlowDisk(root, Path(scratch), options.milliseconds)
        if options.part == "audits":
            audits(disk, options.layouts)
        else:
            commits(disk, options.workers)


if __name__ == "__main__":
    main()
