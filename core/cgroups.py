"""Reads the limits that a container or a batch job puts on this process, from Linux's cgroups of version 1 and 2.

The tightest limit of its own group and those above it counts. The CPU quota, rounded up to cores, decides the default
number of CPU workers, and the threads of a GPU worker and of `export`. The memory limit, or `memory.high`, less what
the group's processes hold, decides the number of CPU workers and their budgets. Cached files count as free.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_OWN_CGROUPS = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")


def usable_cores() -> int:
    """How many cores this process can keep busy: those that it may run on, within its quota of CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # No quota is written "max" or -1.
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def memory_allowances() -> Iterator[int]:
    """The bytes that are left under each limit on this process's memory."""
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        # Cached files are left out, since they make way. Version 1's totals include the groups below, as all of 2's do.
        names = ("total_rss", "total_shmem") if "total_rss" in statistics else ("anon", "shmem")
        used = sum(int(statistics.get(name, 0)) for name in names)
        limits = [
            *_words(group / "memory.max"),
            *_words(group / "memory.high"),  # Beyond it, a process all but stops.
            *_words(group / "memory.limit_in_bytes"),
            statistics.get("hierarchical_memory_limit", ""),  # Of the groups above, even those that are not mounted.
        ]
        yield from (max(int(limit) - used, 0) for limit in limits if limit.isdecimal())


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups for a controller, and of all that can be seen above them."""
    paths = {}  # By the type of file system that shows them.
    for _, controllers, path in (line.split(":", 2) for line in _text(_OWN_CGROUPS).splitlines()):
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    for fields in map(str.split, _text(_MOUNTS).splitlines()):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind == "cgroup2" or controller in options:
            mounted_group, mount_point = fields[3:5]
            if own := paths.get(kind):
                # A container is often shown just its own group, under which its processes may have others.
                inner = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
                yield from (Path(mount_point, folder) for folder in (inner, *inner.parents))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """A file's text, which is empty if it cannot be read."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
