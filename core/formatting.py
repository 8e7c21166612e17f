"""Shapes, sizes, rates and lists as messages show them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any


def format_shape(shape: Iterable[Any]) -> str:
    """A shape as it is typed on the command line."""
    return ",".join(map(str, shape))


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


def format_devices(devices: Sequence[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())


def format_some(names: Sequence[str], total: int, most: int = 20) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {total - most:,} more" if total > most else "")


def format_rate(per_second: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if per_second >= s), ("kB", 1e3))
    return f"{per_second / scale:.3g} {unit}/s" if per_second < 999.5 * scale else f"{per_second / scale:.0f} {unit}/s"


def plural(count: int, noun: str) -> str:
    """The noun in the form that follows this count, such as "chunk" or "chunks"."""
    return noun if count == 1 else f"{noun}s"
