"""Times starting, suspending and resuming, with a private Ray.

usage: python benchmarks/recovery.py [resume] [start] [suspend] [kernel]

`resume` needs 9 GiB in --folder. `kernel` needs a GPU, and is not run unless named.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr

import tilewright as tw

HERE = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-m", "tilewright"]


def start(folder: Path, *words: str) -> subprocess.Popen[bytes]:
    step = words if words and ":" in words[0] else (f"{HERE}/logged.py:copy", "log=log", *words)
    (folder / "log").write_text("")
    return subprocess.Popen(
        [*COMMAND, "run", "in.zarr", "out.zarr", *step, "--quiet", "--no-check"], cwd=folder, process_group=0
    )


def wait_until(process: subprocess.Popen[bytes], condition: Callable[[], object]) -> float:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run exited early, with {process.returncode}.")
        time.sleep(0.01)
    return time.monotonic()


def peak_megabytes(process: subprocess.Popen[bytes]) -> int:
    """Waits for the process, and gives the most memory that it held."""
    peak = 0
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(found[1])
        time.sleep(0.02)
    return round(peak * 1024 / 1e6)


def seconds_of(process: subprocess.Popen[bytes]) -> float:
    """Waits for a process that has just started, and must succeed."""
    began = time.monotonic()
    if process.wait():
        sys.exit(f"The command exited with {process.returncode}.")
    return round(time.monotonic() - began, 1)


def suspension(process: subprocess.Popen[bytes]) -> float:
    began = time.monotonic()
    os.killpg(process.pid, signal.SIGTERM)
    if process.wait() != 75:
        sys.exit(f"The run exited with {process.returncode}.")
    return round(time.monotonic() - began, 2)


def resume(folder: Path) -> dict[str, object]:
    """A finished job of stored chunks, as it is and with one of them deleted."""
    found = {}
    for layers in (10, 100):
        shutil.rmtree(folder / "out.zarr", ignore_errors=True)
        shape = (2 * layers, 200, 200)
        array = zarr.create_array(folder / "in.zarr", shape=shape, chunks=(2, 2, 2), dtype="u1", overwrite=True)
        array[:2] = 1
        for z in range(1, layers):
            shutil.copytree(folder / "in.zarr/c/0", folder / f"in.zarr/c/{z}", copy_function=os.link)
        if start(folder).wait():
            sys.exit("The first run failed.")
        status = seconds_of(subprocess.Popen([*COMMAND, "status", folder / "out.zarr"], stdout=subprocess.DEVNULL))
        unchanged = seconds_of(start(folder))
        (folder / "out.zarr/c/5/5/5").unlink()
        began = time.monotonic()
        peak = peak_megabytes(process := start(folder))
        (first,) = (folder / "log").read_text().splitlines()
        if process.returncode:
            sys.exit("The second run failed.")
        found[f"{layers * 10_000:,} chunks"] = {
            "status": status,
            "unchanged rerun": unchanged,
            "seconds to the first tile": round(float(first.split()[0]) - began, 1),
            "seconds to complete": round(time.monotonic() - began, 1),
            "driver MB": peak,
        }
    return found


def huge(folder: Path) -> dict[str, object]:
    """65536^3 in chunks of 256^3: 16.8 million of them."""
    zarr.create_array(folder / "in.zarr", shape=(65536,) * 3, chunks=(256,) * 3, dtype="u1")
    began, process = time.monotonic(), start(folder)
    first = wait_until(process, (folder / "log").read_text)
    process.terminate()
    return {"seconds from the command to the first tile": round(first - began, 1), "driver MB": peak_megabytes(process)}


def suspend(folder: Path) -> dict[str, object]:
    """Seconds from SIGTERM to the exit, at full speed and with tiles that never end."""
    zarr.create_array(folder / "in.zarr", shape=(8192,) * 3, chunks=(128,) * 3, dtype="u1")
    found = {}
    for name, stall in (("busy", 0), ("stuck", 1000)):
        process = start(folder, f"stall={stall}", "--overwrite")
        wait_until(process, (folder / "log").read_text)
        time.sleep(2)
        found[name] = suspension(process)
    return found


def kernel(folder: Path) -> dict[str, object]:
    """Seconds from SIGTERM to the exit, inside one launch of 10^14 comparisons. The grace period is not the limit."""
    zarr.create_array(
        folder / "in.zarr", data=np.random.default_rng(0).random((512,) * 3, np.float32), chunks=(512,) * 3
    )
    process = start(folder, f"{HERE.parent}/examples/raw_kernel.py:local_rank", "radius=50", "--grace", "600")
    wait_until(process, lambda: (folder / "out.zarr/zarr.json").exists() and tw.status(folder / "out.zarr").devices)
    time.sleep(4)
    busy = subprocess.check_output(["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader"], text=True)
    return {
        "seconds": suspension(process),
        "GPU busy": busy.strip(),
        "done": tw.status(folder / "out.zarr").objects.done,
    }


def main() -> None:
    rows = {"resume": resume, "start": huge, "suspend": suspend, "kernel": kernel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["resume", "start", "suspend"])
    parser.add_argument("--folder", default="/dev/shm")
    given = parser.parse_args()
    for row in given.rows:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            print(row, json.dumps(rows[row](Path(folder))), flush=True)


if __name__ == "__main__":
    main()
