"""Times `measure` on ever more objects, and finds its peak memory. Needs the parquet extra.

usage: python benchmarks/objects.py [MILLIONS ...] [--shuffled] [--csv] [--folder FOLDER]

Each object is 2 x 2 pixels. The job runs inline in a process of its own, so the peak covers the driver and the worker.

The peak follows the size of a block, which grows with the array until it has 2**24 pixels.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from pyarrow import parquet

CHUNK = 1024
PRIME = 2_654_435_761  # Multiples of it, modulo any smaller number, are a permutation.


def write_labels(path: Path, side: int, shuffled: bool) -> None:
    """Stores side x side objects, numbered row by row as `label` does, or else so that every block has all ranges."""
    array = zarr.create_array(path, shape=(2 * side,) * 2, dtype="uint32", chunks=(CHUNK, CHUNK))
    for row in range(0, side, CHUNK // 2):
        numbers = np.arange(row * side, min(row + CHUNK // 2, side) * side).reshape(-1, side)
        labels = (numbers * PRIME % side**2 if shuffled else numbers).astype(np.uint32) + 1
        array[2 * row : 2 * row + CHUNK] = labels.repeat(2, 0).repeat(2, 1)


def check(table: Path, count: int) -> None:
    """Fails unless the file has a row for each object. Of Parquet, it checks their order and sizes too."""
    rows = 0
    if table.suffix == ".csv":
        with table.open("rb") as file:
            rows = sum(piece.count(b"\n") for piece in iter(lambda: file.read(1 << 24), b"")) - 1
    else:
        for batch in parquet.ParquetFile(table).iter_batches(1 << 20, columns=["label", "size"]):
            assert np.array_equal(batch["label"], np.arange(rows, rows + len(batch)) + 1)
            assert (batch["size"].to_numpy() == 4).all()
            rows += len(batch)
    assert rows == count


def measure(folder: Path, millions: float, shuffled: bool, suffix: str) -> dict[str, Any]:
    """The figures of one run."""
    side, labels, table = math.isqrt(int(millions * 1e6)), folder / "labels.zarr", folder / f"objects{suffix}"
    write_labels(labels, side, shuffled)
    began = time.monotonic()
    words = ["measure", labels, "--to", table, "--inline", "--device", "cpu", "--quiet"]
    process = subprocess.Popen([sys.executable, "-m", "tilewright", *words])
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.monotonic() - began, os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    check(table, side**2)
    return {
        "objects": side**2,
        "seconds": round(seconds, 1),
        "CPU seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak MiB": usage.ru_maxrss >> 10,
        "file MiB": table.stat().st_size >> 20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("millions", nargs="*", type=float, default=[1, 10, 100])
    parser.add_argument("--shuffled", action="store_true", help="number the objects in no order")
    parser.add_argument("--csv", action="store_true", help="write CSV in place of Parquet")
    parser.add_argument("--folder", help="where to put the stores, by default in the temporary folder")
    given = parser.parse_args()
    for millions in given.millions:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            figures = measure(Path(folder), millions, given.shuffled, ".csv" if given.csv else ".parquet")
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
