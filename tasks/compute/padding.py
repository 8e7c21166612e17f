"""Padding at an array's edge, in SciPy's modes: what to read for a box that sticks out, and how to fill the rest."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Shape
from tilewright.tasks.compute.arrays import Array, array_module, take_along_axes

Interval = tuple[int, int]  # A start and a stop along one axis.
# For each axis of a tile that was left unpadded, the index in it of each position of the padded tile.
Indices = tuple[Integers, ...]


@dataclass(frozen=True)
class Padding:
    """A box that overlaps an array of `shape` and may stick out of it, and the way to fill what sticks out."""

    box: Box
    shape: Shape
    mode: str | None
    cval: Any = 0  # The value that the mode "constant" pads with.

    @cached_property
    def intervals(self) -> list[list[Interval]]:
        """For each axis, the parts of the array that the box's values come from. Only `wrap` gives two."""
        edges = zip(self.box.start, self.box.stop, self.shape, strict=True)
        return [_source_intervals(start, stop, length, self.mode) for start, stop, length in edges]

    @property
    def read_shape(self) -> Shape:
        """The shape of what is read: the `intervals` of each axis, laid end to end."""
        return tuple(sum(stop - start for start, stop in axis) for axis in self.intervals)

    @property
    def is_mostly_padding(self) -> bool:
        """Whether the box is more than twice as large as what is read for it."""
        return self.box.size > 2 * math.prod(self.read_shape)

    def padded(self, get: Callable[[Box], Array]) -> Array:
        """The values of the whole box. `get` gives those of a box within the array."""
        values = self._read(get)
        # Two intervals, end to end, are the box's values already.
        edges = enumerate(zip(self.intervals, self.box.start, self.box.stop, strict=True))
        axes_to_pad = [axis for axis, (parts, start, stop) in edges if len(parts) == 1 and parts[0] != (start, stop)]
        if axes_to_pad and self.mode == "constant":
            return self._bordered(values, self.box)
        return take_along_axes(values, {axis: self._indices(axis) for axis in axes_to_pad})

    def unpadded(self, get: Callable[[Box], Array]) -> tuple[Array, Indices]:
        """Each value of the box once, and the indices that would pad them."""
        values = self._read(get)
        if self.mode != "constant":
            return values, tuple(map(self._indices, range(values.ndim)))
        # One layer of the constant stands for all of it.
        kept = self.box.overlap(Box.whole(self.shape).grown((1,) * values.ndim))
        edges = zip(self.box.start, self.box.stop, kept.start, kept.stop, strict=True)
        indices = tuple(np.arange(start, stop).clip(low, high - 1) - low for start, stop, low, high in edges)
        return self._bordered(values, kept), indices

    def _read(self, get: Callable[[Box], Array]) -> Array:
        """Reads the `intervals` into one array of `read_shape`."""
        parts = box_product(self.intervals)
        if len(parts) == 1:
            return get(parts[0])
        places = box_product([_end_to_end(axis) for axis in self.intervals])
        values = None
        for part, place in zip(parts, places, strict=True):
            part_values = get(part)
            if values is None:
                values = array_module(part_values).empty(self.read_shape, part_values.dtype)
            values[place.slices()] = part_values
        return values

    def _bordered(self, values: Array, box: Box) -> Array:
        """The values of a box: these where it lies within the array, and `cval` around them."""
        bordered = array_module(values).full(box.shape, self.cval, values.dtype)
        bordered[box.clipped(self.shape).slices(box)] = values
        return bordered

    def _indices(self, axis: int) -> Integers:
        """For each position of the box along an axis, the index of its value in what was read."""
        positions: Integers = np.arange(self.box.start[axis], self.box.stop[axis])
        first = self.intervals[axis][0][0]  # Where what was read begins.
        length = self.shape[axis]
        if self.mode == "wrap":
            return (positions - first) % length
        if self.mode == "nearest" or length == 1:
            positions = positions.clip(0, length - 1)
        else:
            repeats_edge = self.mode == "reflect"  # Whereas "mirror" turns on the value at the edge.
            period = 2 * length if repeats_edge else 2 * length - 2
            positions %= period
            reflected = (period - 1 if repeats_edge else period) - positions
            positions = np.minimum(positions, reflected)
        return positions - first


def box_product(intervals: list[list[Interval]]) -> list[Box]:
    """Every box that is made of one interval from each axis."""
    return [Box(*zip(*edges, strict=True)) for edges in itertools.product(*intervals)]


def merge_intervals(intervals: list[Interval]) -> list[Interval]:
    """The union of intervals, as the fewest that are disjoint."""
    union: list[Interval] = []
    for start, stop in sorted(intervals):
        if union and start <= union[-1][1]:
            union[-1] = union[-1][0], max(union[-1][1], stop)
        else:
            union.append((start, stop))
    return union


def _source_intervals(start: int, stop: int, length: int, mode: str | None) -> list[Interval]:
    """The parts of an axis of `length` whose values fill the positions from `start` to `stop`."""
    low, high = max(start, 0), min(stop, length)
    if (low, high) == (start, stop) or mode in ("constant", "nearest"):
        return [(low, high)]
    if mode == "wrap":
        return [(start % length, length), (0, stop % length)] if stop - start < length else [(0, length)]
    skipped = 1 if mode == "mirror" else 0  # It does not repeat the value at the edge.
    if start < 0:
        high = max(high, min(skipped - start, length))
    if stop > length:
        low = min(low, max(2 * length - stop - skipped, 0))
    return [(low, high)]


def _end_to_end(intervals: list[Interval]) -> list[Interval]:
    """Intervals of the same lengths that follow each other from 0."""
    lengths = (stop - start for start, stop in intervals)
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
