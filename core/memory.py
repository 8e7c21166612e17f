"""How much memory this process may still use."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# The file that holds the limit, by the name of the controller. In cgroups version 2 that name is empty.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def available_memory() -> int:
    """The host's available bytes, within the limits of this process, and of its container or batch job."""
    limits = [int(psutil.virtual_memory().available), *_cgroup_limits()]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(address_space - psutil.Process().memory_info().vms, 0))
    return min(limits)


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroups, and of those above them."""
    try:
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controller, path in groups:
        if controller in _LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit is written "max".
                    yield int((_CGROUPS / controller / folder / _LIMIT_FILES[controller]).read_text())
