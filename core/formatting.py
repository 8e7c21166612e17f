"""Shapes, sizes, rates and lists as messages show them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any


def format_shape(shape: Iterable[Any]) -> str:
    """A shape as it is typed on the command line."""
    return ",".join(map(str, shape))


def format_bytes(size: float) -> str:
    """A size in binary units, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


def format_devices(devices: Sequence[str]) -> str:
    """How many devices there are of each name, such as "2 x H100, 1 x CPU"."""
    return ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())


def format_first_few(names: Sequence[str], total: int, most: int = 20) -> str:
    """The first few names, and how many more of the `total` there are."""
    listed = ", ".join(names[:most])
    return f"{listed} and {total - most:,} more" if total > most else listed


def format_rate(per_second: float) -> str:
    """Bytes a second in decimal units, such as "5.8 GB/s"."""
    if per_second >= 1e9:
        unit, scale = "GB", 1e9
    elif per_second >= 1e6:
        unit, scale = "MB", 1e6
    else:
        unit, scale = "kB", 1e3
    if per_second < 999.5 * scale:
        return f"{per_second / scale:.3g} {unit}/s"
    return f"{per_second / scale:.0f} {unit}/s"  # Three significant digits would need an exponent.


def plural(count: int, noun: str) -> str:
    """The noun in the form that follows this count, such as "chunk" or "chunks"."""
    return noun if count == 1 else f"{noun}s"


def format_nouns(nouns: Iterable[str]) -> str:
    """What a count of things of these kinds is a count of, such as "chunks and tables"."""
    return " and ".join(f"{noun}s" for noun in sorted(set(nouns)))
