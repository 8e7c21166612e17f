"""The digest of what was read for an object: a sum of hashes, one for each source object.

Sums over boxes come from running totals, so a whole grid of digests costs a few array passes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Hashes = NDArray[np.uint64]
Integers = NDArray[np.int64]
# Half-open intervals along one axis. One that starts below 0 or ends past the axis wraps around.
Spans = tuple[Integers, Integers]


def mix(*columns: ArrayLike) -> Hashes:
    """A 64-bit hash of each row of integers, by rounds of the SplitMix64 finaliser."""
    state: Any = np.zeros(1, np.uint64)
    for column in columns:
        state = state + np.asarray(column).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return np.asarray(state)


def source_hashes(source: int, numbers: ArrayLike, sizes: ArrayLike, stamps: ArrayLike) -> Hashes:
    """The hash of each object of the stage's input number `source`. An absent one's is zero."""
    return mix(source, numbers, sizes, stamps) * (np.asarray(sizes) >= 0)


def content_hashes(source: int, chunks: Integers, checksums: ArrayLike) -> Hashes:
    """The hash of each chunk of the stage's input number `source`, from its position and its checksum.

    `chunks` has a row for each. The array's shape plays no part. An absent chunk's checksum and hash are zero.
    """
    return np.where(np.asarray(checksums) == 0, np.uint64(0), mix(source, *chunks.T, checksums))


def object_spans(cells: Spans, length: int, step: int) -> Spans:
    """From spans of cells on an axis of `length` to spans of its objects, `step` cells each."""
    count = -(-length // step)

    def holder(cell: Integers) -> Integers:
        return cell // length * count + cell % length // step

    start, stop = holder(cells[0]), holder(cells[1] - 1) + 1
    whole = stop - start >= count
    return np.where(whole, 0, start), np.where(whole, count, stop)


def box_sums(hashes: Hashes, spans: Sequence[Spans]) -> Hashes:
    """Sums `hashes` over every box made of one span from each axis. Overwrites `hashes`."""
    for axis, (start, stop) in enumerate(spans):
        count = hashes.shape[axis]
        totals = np.cumsum(hashes, axis=axis, out=hashes)
        hashes = totals.take((stop - 1) % count, axis)
        step = max((len(start) << 20) // max(hashes.size, 1), 1)  # In parts, to spare memory.
        for part in (slice(first, first + step) for first in range(0, len(start), step)):
            hashes[(slice(None),) * axis + (part,)] -= totals.take((start[part] - 1) % count, axis)
        laps = ((stop - 1) // count - (start - 1) // count).astype(np.uint64)
        for at in np.flatnonzero(laps):
            row = (slice(None),) * axis + (slice(at, at + 1),)
            hashes[row] += totals.take([-1], axis) * laps[at]
    return hashes
