"""What this machine offers, found without starting CUDA in the driver."""

import importlib.util
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tilewright.core.cgroups import usable_cores
from tilewright.core.memory import available_memory

_BYTES_PER_CPU_WORKER = 1 << 30


def _query_gpus(field: str) -> list[str]:
    """The words that `nvidia-smi` prints for one field of every GPU. Empty if it is absent or fails."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def gpu_count() -> int:
    """The number of GPUs that this process may use."""
    present = len(_query_gpus("index"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not present or visible is None:
        return present

    def exists(name: str) -> bool:
        return int(name) < present if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    # CUDA stops reading at the first entry that names no device.
    return len(list(itertools.takewhile(exists, visible.split(","))))


def free_gpu_memory() -> int | None:
    """The free bytes of the fullest GPU that this process may use, or None if `nvidia-smi` does not say."""
    with ThreadPoolExecutor() as threads:  # Each call may wait for the GPUs to wake.
        uuids, words = threads.map(_query_gpus, ("uuid", "memory.free"))
    # The words are a number and "MiB" for each GPU that tells.
    sizes = [int(word) << 20 for word, unit in itertools.pairwise(words) if word.isdecimal() and unit == "MiB"]
    if len(sizes) != len(uuids):
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = tuple(visible.split(","))  # A MIG instance matches no GPU.
        sizes = [size for index, size in enumerate(sizes) if str(index) in names or uuids[index].startswith(names)]
    return min(sizes, default=None)


def has_cupy() -> bool:
    """Whether CuPy is installed. It is not imported."""
    return importlib.util.find_spec("cupy") is not None


def driver_version() -> str | None:
    """The version of NVIDIA's driver, or None if `nvidia-smi` does not say."""
    return next((version for version in _query_gpus("driver_version") if version.partition(".")[0].isdecimal()), None)


def default_cpu_workers() -> int:
    """The default number of CPU workers: one for each usable core, as far as memory allows."""
    return max(1, min(usable_cores(), available_memory() // _BYTES_PER_CPU_WORKER))
