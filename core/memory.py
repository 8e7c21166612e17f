"""How much memory this process may still use."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_memory() -> int:
    """The host's available bytes, within the limits of this process, and of its container or batch job."""
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    unmapped = [] if addresses == resource.RLIM_INFINITY else [max(addresses - psutil.Process().memory_info().vms, 0)]
    return min([int(psutil.virtual_memory().available), *unmapped, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    try:
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controller, path in groups:
        if controller in ("", "memory"):  # Versions 2 and 1.
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit is written "max".
                    yield int((_CGROUPS / controller / folder / name).read_text())
