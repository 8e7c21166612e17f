"""Times how soon a job gets its workers on a Ray cluster that another job has filled.

usage: python benchmarks/priorities.py [WORKERS]
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr

import tilewright as tw

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support import nodes, recorded, wait_until  # noqa: E402


@contextlib.contextmanager
def running(folder: Path, name: str, address: str, seconds: float, priority: int) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a job whose tiles take so long, and suspends it when the block ends."""
    (log := folder / name).touch()
    step = f"{HERE}/waiting.py:wait", f"seconds={seconds}", f"log={log}"
    options = f"--address={address}", f"--priority={priority}", "--tile=1", "--no-check", "--quiet"
    command = [sys.executable, "-m", "tilewright", "run", "in.zarr", f"{name}.zarr", *step, *options]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def first_tiles(log: Path) -> dict[str, float]:
    """When each of a job's workers began its first tile, by process id."""
    return {row[3]: float(row[0]) for row in map(str.split, reversed(log.read_text().splitlines()))}


def measure(folder: Path, address: str, workers: int, tile_seconds: float, priority: int) -> None:
    """Starts a job of a priority beside one of priority 0, and prints when it has its share."""
    old, new = f"old-{tile_seconds}-{priority}", f"new-{tile_seconds}-{priority}"
    share = workers if priority else workers // 2
    with running(folder, old, address, tile_seconds, 0):
        wait_until(lambda: len(first_tiles(folder / old)) == workers and recorded(folder / f"{old}.zarr"))
        before = recorded(folder / f"{old}.zarr")
        began = time.time()
        with running(folder, new, address, 0.5, priority):
            wait_until(lambda: len(first_tiles(folder / new)) >= share)
    waited = max(first_tiles(folder / new).values()) - began
    after = tw.status(folder / f"{old}.zarr").objects.done
    print(
        f"Priority {priority} beside tiles of {tile_seconds:g} s: {share} of {workers} workers compute {waited:.1f} s "
        f"after the command began. The other job had {before} chunks recorded, and then {after}."
    )


def main() -> None:
    workers = int(sys.argv[1]) if len(sys.argv) > 1 else 4
    with tempfile.TemporaryDirectory() as name, nodes.cluster() as cluster:
        zarr.create_array(Path(name, "in.zarr"), data=np.arange(1, 2001), chunks=(1,))
        cluster.add(cpus=workers)
        for tile_seconds, priority in ((1, 1), (30, 1), (1, 0)):
            wait_until(lambda: cluster.free("CPU") == workers)
            measure(Path(name), cluster.address, workers, tile_seconds, priority)


if __name__ == "__main__":
    main()
