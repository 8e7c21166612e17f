"""What `doctor` checks on one machine."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.cluster.pools import hardware
from tilewright.core.cuda_support import CudaSupport
from tilewright.core.errors import TilewrightError
from tilewright.core.formatting import format_shape, plural
from tilewright.core.grid import unravel
from tilewright.core.redaction import redact_word
from tilewright.storage.arrays.listing.objects import scan
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.locations import store_at
from tilewright.storage.stores.probe import probe_output
from tilewright.storage.stores.retry import UnsupportedStore
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.array_pairs import arrays_at

_OLDEST_DRIVER = 525  # The oldest NVIDIA driver that CUDA 12 runs on.
_PROBE_TIMEOUT_SECONDS = 60

# Each probe runs in a process of its own, since a broken CUDA may crash or hang. It prints what it found.
_CUPY_PROBE = """
import cupy
assert int(cupy.ElementwiseKernel("int64 x", "int64 y", "y = 3 * x", "triple")(cupy.arange(5)).sum()) == 30
runtime = cupy.cuda.runtime
free, name = runtime.memGetInfo()[0] / 2**30, runtime.getDeviceProperties(0)["name"].decode()
print(f"CuPy {cupy.__version__} compiled and ran a kernel on {name}, which has {free:.0f} GiB free")
"""
_NVCOMP_PROBE = """
from nvidia import libnvcomp
from tilewright.tasks.gpu import nvcomp
assert nvcomp.library(), f"version {libnvcomp.__version__} is not 6, or its library does not load"
nvcomp.ZSTD.workspace(1, 1 << 16, 1 << 16)
print(f"nvCOMP {libnvcomp.__version__} loads")
"""


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. `doctor --json` prints its fields."""

    check: str  # What was checked, such as "driver" or "source".
    state: Literal["ok", "warning", "failed"]  # With a warning jobs still run, if more slowly.
    detail: str
    remedy: str | None = None
    where: str = "this machine"  # Or "the cluster", or a node's name.


def check_gpu(*, required: bool) -> list[Finding]:
    """Checks NVIDIA's driver, CuPy and nvCOMP. Each builds on the one before, so it stops at the first problem.

    To have no GPU is a failure if one is `required`, and otherwise a warning.
    """
    driver = _check_driver(required=required)
    if driver.state != "ok":
        return [driver]
    support = CudaSupport.of_this_machine()
    install = f"Run {support.install_command()}"
    passed, detail = _run_probe(_CUPY_PROBE)
    if not passed:
        return [driver, Finding("CuPy", "failed", detail, f"{install}, after uninstalling any other CuPy.")]
    cupy = Finding("CuPy", "ok", detail)
    if not support.has_codecs:
        detail = "It needs a GPU of compute capability 7.0 or later, so codecs run on the CPU, slowly."
        return [driver, cupy, Finding("nvCOMP", "warning", detail, "Use a newer GPU, or uncompressed arrays.")]
    passed, detail = _run_probe(_NVCOMP_PROBE)
    if not passed:
        remedy = f"{install}. Until then codecs run on the CPU, slowly."
        return [driver, cupy, Finding("nvCOMP", "warning", detail, remedy)]
    return [driver, cupy, Finding("nvCOMP", "ok", detail)]


def _check_driver(*, required: bool) -> Finding:
    version = hardware.driver_version()
    count = hardware.gpu_count()
    no_gpu_state: Literal["warning", "failed"] = "failed" if required else "warning"
    if version is None:
        remedy = "To compute on a GPU, install NVIDIA's driver; in a container, pass the GPU in."
        return Finding("driver", no_gpu_state, "`nvidia-smi` is missing or lists no GPU.", remedy)
    if not count:
        remedy = "Unset CUDA_VISIBLE_DEVICES, or ask your scheduler for a GPU."
        return Finding("driver", no_gpu_state, f"Version {version}, but CUDA_VISIBLE_DEVICES hides every GPU.", remedy)
    if int(version.partition(".")[0]) < _OLDEST_DRIVER:
        return Finding("driver", "failed", f"Version {version} is too old.", f"Install {_OLDEST_DRIVER} or later.")
    return Finding("driver", "ok", f"Version {version}, with {count} {plural(count, 'GPU')}.")


def _run_probe(code: str) -> tuple[bool, str]:
    """Runs Python code in a new process. Returns whether it succeeded, and its last line of output as a sentence."""
    command = [sys.executable, "-c", code]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"It hung for {_PROBE_TIMEOUT_SECONDS} s."
    passed = process.returncode == 0
    lines = (process.stdout if passed else process.stderr).strip().splitlines()
    if not lines:
        return passed, f"It crashed with status {process.returncode}."
    return passed, f"{lines[-1].rstrip('.')}."


def check_stores(sources: Sequence[str], output: str | None) -> list[Finding]:
    """Checks that each source can be read, and that the output can be written. It leaves them as they were."""
    findings = [_check_store("source", source, _try_reading) for source in sources]
    if output:
        findings.append(_check_store("output", output, _try_writing))
    return findings


def _check_store(check: str, location: str, attempt: Callable[[str], str]) -> Finding:
    """Makes a finding of the sentence that `attempt` returns for a location, or of the error that it raises."""
    try:
        return Finding(check, "ok", attempt(location))
    except TilewrightError as error:
        detail = str(error)
    except UnsupportedStore as error:
        cause, _, remedy = str(error.strerror).partition(". ")
        return Finding(check, "failed", f"{redact_word(location)}: {cause}.", f"{remedy}.")
    except OSError as error:
        cause = str(error.strerror or error).rstrip(".")
        detail = f"{redact_word(location)}: {cause}."
    if "://" in location and not location.startswith("file://"):
        remedy = "Check the URL, and the credentials and endpoint in that machine's environment."
    else:
        remedy = "Check the path and its permissions. On a cluster, every node must mount it at the same place."
    return Finding(check, "failed", detail, remedy)


def _try_reading(location: str) -> str:
    """Tries each array that a source stands for, and describes the first."""
    first, *others = map(_try_array, arrays_at(location))
    return f"{first} {len(others):,} more {plural(len(others), 'array')} can be read too." if others else first


def _try_array(store: Store) -> str:
    """Reads an array's metadata and one byte of its data, and describes the array."""
    layout = read_metadata(store).layout
    summary = f"{store} is {format_shape(layout.shape)} {layout.dtype}."
    first_stored = next(scan(store, layout, lambda: None), None)
    if not first_stored:
        return f"{summary} It has no stored {layout.noun}."
    key = layout.key(unravel(first_stored[0], layout.grid))
    if reader := store.open(key):
        with reader:
            reader.read(0, min(reader.version.size, 1))
    return f"{summary} A {layout.noun} was read."


def _try_writing(location: str) -> str:
    """Probes an output's store as a run does at its start."""
    store = store_at(location)
    probe_output(store)
    return f"{store} can be written."
