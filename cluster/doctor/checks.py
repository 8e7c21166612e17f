"""What `doctor` checks on one machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.cluster.pools import hardware
from tilewright.core.errors import TilewrightError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import unravel
from tilewright.core.redaction import redact_word
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import scan
from tilewright.storage.locations import source_at, store_at
from tilewright.storage.stores.store import Store

_OLDEST_DRIVER = 525  # For CUDA 12.
_PROBE_SECONDS = 60

# Each runs in a process of its own, since a broken CUDA may crash or hang. It prints what it found.
_CUPY = """
import cupy
assert int(cupy.ElementwiseKernel("int64 x", "int64 y", "y = 3 * x", "triple")(cupy.arange(5)).sum()) == 30
runtime = cupy.cuda.runtime
free, name = runtime.memGetInfo()[0] / 2**30, runtime.getDeviceProperties(0)["name"].decode()
print(f"CuPy {cupy.__version__} compiled and ran a kernel on {name}, which has {free:.0f} GiB free")
"""
_NVCOMP = """
from nvidia import libnvcomp
from tilewright.tasks.gpu import nvcomp
assert nvcomp.library(), f"version {libnvcomp.__version__} is not 6, or its library does not load"
nvcomp.Codec("Zstd").bound(1 << 16)
print(f"nvCOMP {libnvcomp.__version__} loads")
"""


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "failed"]  # With a warning jobs still run, if more slowly.
    detail: str
    remedy: str | None = None
    where: str = "this machine"


def gpus(*, required: bool) -> list[Finding]:
    """Each check builds on the one before, so they stop at the first that is not passed."""
    driver, count = hardware.driver_version(), hardware.gpu_count()
    lacking: Literal["warning", "failed"] = "failed" if required else "warning"
    if driver is None:
        remedy = "To compute on a GPU, install NVIDIA's driver; in a container, pass the GPU in."
        return [Finding("driver", lacking, "`nvidia-smi` is missing or lists no GPU.", remedy)]
    if not count:
        remedy = "Unset CUDA_VISIBLE_DEVICES, or ask your scheduler for a GPU."
        return [Finding("driver", lacking, f"Version {driver}, but CUDA_VISIBLE_DEVICES hides every GPU.", remedy)]
    if int(driver.partition(".")[0]) < _OLDEST_DRIVER:
        return [Finding("driver", "failed", f"Version {driver} is too old.", f"Install {_OLDEST_DRIVER} or later.")]
    found = [Finding("driver", "ok", f"Version {driver}, with {count} GPU{'s' * (count > 1)}.")]
    install = f"Run {hardware.cuda_install_command()}"
    passed, detail = _probe(_CUPY)
    if not passed:
        return [*found, Finding("CuPy", "failed", detail, f"{install}, after uninstalling any other CuPy.")]
    found.append(Finding("CuPy", "ok", detail))
    passed, detail = _probe(_NVCOMP)
    if not passed:
        return [*found, Finding("nvCOMP", "warning", detail, f"{install}. Until then codecs run on the CPU, slowly.")]
    return [*found, Finding("nvCOMP", "ok", detail)]


def _probe(code: str) -> tuple[bool, str]:
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"It hung for {_PROBE_SECONDS} s."
    said = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, f"{said[-1].rstrip('.') if said else f'It crashed with status {done.returncode}'}."


def stores(sources: Sequence[str], output: str | None) -> list[Finding]:
    found = []
    for check, location in [*(("source", source) for source in sources), *([("output", output)] if output else [])]:
        try:
            store = source_at(location) if check == "source" else store_at(location)
            found.append(Finding(check, "ok", _read(store) if check == "source" else _writable(store)))
        except (TilewrightError, OSError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            detail = str(error) if isinstance(error, TilewrightError) else f"{redact_word(location)}: {cause}."
            remedy = (
                "Check the URL, and the credentials and endpoint in that machine's environment."
                if "://" in location and not location.startswith("file://")
                else "Check the path and its permissions. On a cluster, every node must mount it at the same place."
            )
            found.append(Finding(check, "failed", detail, remedy))
    return found


def _read(store: Store) -> str:
    layout = read_metadata(store).layout
    first = next(scan(store, layout, lambda: None), None)
    if first and (reader := store.open(layout.key(unravel(first[0], layout.grid)))):
        with reader:
            reader.read(0, min(reader.version.size, 1))
    contents = f"A {layout.noun} was read" if first else f"It has no stored {layout.noun}"
    return f"{store} is {format_shape(layout.shape)} {layout.dtype}. {contents}."


def _writable(store: Store) -> str:
    store.names()
    if store.remote:
        return f"{store} can be listed. Writing was not tried."
    folder = store.root
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    with tempfile.TemporaryFile(dir=folder) as file:  # It has no name, so nothing is left behind.
        file.write(b"\0")
    return f"{store} can be written."
