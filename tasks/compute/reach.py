"""Arithmetic on many boxes at once. They are held as spans for each axis, in arrays that broadcast together."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.core.digest import Hashes, Spans, box_sums
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import in_result_order


def whole_axis(length: int) -> Spans:
    """The one span that is all of an axis."""
    return np.array(0), np.array(length)


def parts_of(box: Box, step: Shape, shape: Shape) -> list[Spans]:
    """The boxes of the shape `step` that cover a box, up to the edge of an array of `shape`."""
    starts = np.ix_(*map(np.arange, box.start, box.stop, step))
    return [(start, np.minimum(start + n, length)) for start, n, length in zip(starts, step, shape, strict=True)]


def only_box(spans: Sequence[Spans]) -> Box:
    """The box of spans that hold just one."""
    return Box(tuple(int(start.item()) for start, _ in spans), tuple(int(stop.item()) for _, stop in spans))


def without_wrapping(spans: Spans, length: int) -> Spans:
    """The spans, with all of the axis for each that wraps around it."""
    start, stop = spans
    wraps = (start < 0) | (stop > length)
    return np.where(wraps, 0, start), np.where(wraps, length, stop)


def sums_in_boxes(hashes: Hashes, spans: Sequence[Spans], rank: int) -> Hashes:
    """Sums `hashes` over each box, in an array of `rank` axes that broadcasts as the spans do. Overwrites `hashes`.

    Any axes that `hashes` has beyond those of the spans are kept, and come last.
    """
    edges = [np.broadcast_arrays(start, stop) for start, stop in spans]
    shape = np.broadcast_shapes((1,) * rank, *(start.shape for start, _ in edges))
    varying = [[axis for axis, length in enumerate(start.shape) if length != 1] for start, _ in edges]
    if any(len(axes) > 1 for axes in varying) or sum(map(len, varying)) > len(set().union(*varying)):
        sums = _corner_sums(hashes, spans, shape)
    else:  # Each axis follows one of its own, so they can be summed one by one.
        flat = [(start.ravel(), stop.ravel()) for start, stop in edges]
        sums = in_result_order(box_sums(hashes, flat), [axes[0] if axes else None for axes in varying])
    return sums.reshape(*shape, *hashes.shape[len(spans) :])


def _corner_sums(hashes: Hashes, spans: Sequence[Spans], shape: Shape) -> Hashes:
    """The sums over any boxes, from a table of running totals at their corners."""
    edges = []
    for axis, (start, stop) in enumerate(spans):
        count = hashes.shape[axis]
        start, stop = start % count, start % count + stop - start
        if stop.max() > count:  # Some wrap around.
            hashes = np.concatenate([hashes, hashes], axis)
        edges.append((start, stop))
    extra_shape = hashes.shape[len(spans) :]
    totals = np.pad(hashes, [(1, 0)] * len(spans) + [(0, 0)] * len(extra_shape))
    for axis in range(len(spans)):
        np.cumsum(totals, axis, out=totals)
    sums = np.zeros((*shape, *extra_shape), np.uint64)
    for sides in itertools.product((0, 1), repeat=len(spans)):
        corner = totals[tuple(edge[side] for edge, side in zip(edges, sides, strict=True))]
        if math.prod(2 * side - 1 for side in sides) > 0:
            sums += corner
        else:
            sums -= corner
    return sums
