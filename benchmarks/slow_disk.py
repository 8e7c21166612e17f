"""Times audits and commits on a file system that takes a while for each call, as one across a network does.

usage: python benchmarks/slow_disk.py audits [--layouts nested flat ...] [--folder DIR]
       python benchmarks/slow_disk.py commits --milliseconds 5

slow_disk.c adds the delay, to the calls of Python and of C alike. It needs Linux, glibc 2.33 or later, and `cc`.
A `--folder` keeps the arrays for the next time. By default they lie in memory, so that only the delay counts.

The delay also applies to each 100 entries of a listing. An audit, `status` and `verify` keep 64 calls in flight, and
read chunks over 1 MiB 8 at a time.

Linux does one rename between folders at a time for each mounted file system, and Lustre for all of its clients
together. That is why a new chunk is linked into place, which locks only its own folder. `commits` imitates both kinds
of lock, and gives each thread a row of 32 chunks at a time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr

from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.ledger import RECORD, Ledger
from tilewright.storage.checkpoint.sink import Sink
from tilewright.storage.native.chunks import new_chunks
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.folder_staging import FolderStaging

COMMAND = [sys.executable, "-m", "tilewright"]
CHUNK_SIDE = 4
# The grid of 100,000 chunks, and the Zarr format: 3 has nested keys, and 2 flat ones.
LAYOUTS = {
    "nested": ((40, 50, 50), 3),
    "flat": ((40, 50, 50), 2),
    "planes": ((100_000, 1, 1), 3),
    "line": ((100_000,), 3),
}
WORKERS, THREADS_PER_WORKER = 8, 16  # As on a node of eight GPUs.
PLANES_PER_WORKER, CHUNKS_PER_ROW = 2, 32


class SlowDisk:
    """A folder that is slow for the programs which have its `environment`."""

    def __init__(self, root: Path, scratch: Path, milliseconds: float) -> None:
        self.root = root
        library = scratch / "slow_disk.so"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        self.environment = os.environ | {
            "LD_PRELOAD": str(library),
            "SLOW_DISK_ROOT": str(root),
            "SLOW_DISK_LOCKS": str(scratch / "locks"),
            "SLOW_DISK_MICROSECONDS": str(round(1000 * milliseconds)),
        }
        # A Python that was built for an older glibc calls other functions, which are not delayed.
        stats = f"import os, timeit; print(min(timeit.repeat(lambda: os.stat({str(root)!r}), number=1)))"
        quickest = float(subprocess.check_output([sys.executable, "-c", stats], env=self.environment))
        if 1000 * quickest < milliseconds:
            raise SystemExit("The delay does not reach this Python's calls.")

    def timed(self, *words: object) -> dict[str, float]:
        """Runs a command, which must leave its output complete. The seconds include Python's start."""
        began, cpu_before = time.monotonic(), cpu_seconds()
        printed = subprocess.check_output([*COMMAND, *map(str, words), "--json"], env=self.environment)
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


def commits(disk: SlowDisk) -> None:
    """The rate at which one node's writers store chunks. It is the workers' own code, with nothing to compute."""
    for case in ("new, nested", "replacing, nested", "new, flat", "all fill, nested"):
        program = [sys.executable, "-c", f"import slow_disk; slow_disk.commit_chunks({str(disk.root)!r}, {case!r})"]
        subprocess.run(program, env=disk.environment, cwd=Path(__file__).parent, check=True)


def commit_chunks(root: str, case: str) -> None:
    """Has each worker commit and record its planes, with a row at a time for each of its threads."""
    name = "flat" if "flat" in case else "nested"
    grid = (WORKERS * PLANES_PER_WORKER, THREADS_PER_WORKER, CHUNKS_PER_ROW)
    target = Target(Layout.plain(grid, np.dtype("u1"), (1, 1, 1), b"\0", 2 if name == "flat" else 3))
    store = FolderStore(f"{root}/{name}")
    if not case.startswith("replacing"):
        subprocess.run(["rm", "-rf", store.root], env={"PATH": os.environ["PATH"]}, check=True)  # Without the delay.
    staging = FolderStaging(store, f"staging/{os.getpid()}")
    staging.open()

    def work(worker: int) -> None:
        sink = Sink(target, staging.delegate(str(worker)), Ledger(store, "00" * 16, 0, grid))

        def commit_row(numbers: np.ndarray) -> None:
            chunks = new_chunks(numbers)
            chunks["length"] = -1 if "fill" in case else 1
            sink.commit_batch(chunks, b"x")
            assert chunks["served"].all()

        planes = np.arange(target.layout.total).reshape(WORKERS, -1, *grid[1:])[worker]
        with ThreadPoolExecutor(THREADS_PER_WORKER) as writers, ThreadPoolExecutor(1) as ledger_lane:
            published = []
            for plane in planes:
                list(writers.map(commit_row, plane))
                records = np.zeros(plane.size, RECORD)
                records["number"] = plane.ravel()
                published.append(ledger_lane.submit(sink.publish, records))
        assert not any(batch.exception() for batch in published)

    began, cpu_before = time.monotonic(), time.process_time()
    with ThreadPoolExecutor(WORKERS) as workers:
        list(workers.map(work, range(WORKERS)))
    rate, cpu = target.layout.total / (time.monotonic() - began), time.process_time() - cpu_before
    figures = {"chunks_a_second": round(rate), "cpu_seconds": round(cpu, 1), "load": round(os.getloadavg()[0], 1)}
    print(json.dumps({"chunks": case, **figures}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["audits", "commits"])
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
            commits(disk)


if __name__ == "__main__":
    main()
