"""Digests of what was read for each stored object (chunk or shard): a sum of hashes, one for each that it came from.

Sums over boxes come from running totals, so a whole grid of digests costs a few array passes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Integers = NDArray[np.int64]
# The starts and stops of half-open intervals along one axis.
# One that starts below 0 or ends past the axis wraps around.
Spans = tuple[Integers, Integers]

_BATCH_ELEMENTS = 1 << 20  # `box_sums` works on about this many hashes at a time, to spare memory.


def stored_object_spans(elements: Spans, length: int, step: int) -> Spans:
    """Converts spans of elements, on an axis of `length`, to spans of its stored objects, of `step` elements each."""
    count = -(-length // step)

    def object_at(element: Integers) -> Integers:
        return element // length * count + element % length // step

    start = object_at(elements[0])
    stop = object_at(elements[1] - 1) + 1
    whole_axis = stop - start >= count
    return np.where(whole_axis, 0, start), np.where(whole_axis, count, stop)


def box_sums(hashes: Hashes, spans: Sequence[Spans]) -> Hashes:
    """Sums `hashes` over every box made of one span from each axis. Overwrites `hashes`."""
    for axis, (start, stop) in enumerate(spans):
        count = hashes.shape[axis]
        earlier_axes = (slice(None),) * axis
        # A span's sum is the running total at its last place, less the total just before its first.
        totals = np.cumsum(hashes, axis=axis, out=hashes)
        hashes = totals.take((stop - 1) % count, axis)
        step = max(len(start) * _BATCH_ELEMENTS // max(hashes.size, 1), 1)
        for first in range(0, len(start), step):
            batch = slice(first, first + step)
            hashes[(*earlier_axes, batch)] -= totals.take((start[batch] - 1) % count, axis)
        # Each time that it wraps around, it gains the total of the whole axis.
        wraps = ((stop - 1) // count - (start - 1) // count).astype(np.uint64)
        for span in np.flatnonzero(wraps):
            hashes[(*earlier_axes, slice(span, span + 1))] += totals.take([-1], axis) * wraps[span]
    return hashes
