"""The median over a large box, found by counting. Its cost follows the array's size, and not the window's.

The values are sorted once. How many of the lowest `n` lie in each window is a box sum, so bisecting on `n` narrows
down every window's median at once. The last few candidates are then counted one by one.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Shape
from tilewright.tasks.compute.arrays import Array, module_of, to_host
from tilewright.tasks.compute.padding import Indices
from tilewright.tasks.filters.windows import shrunk

_BLOCK_SIZE = 1 << 14  # Results at a time. The work for each grows with the root of this.
_LEAST_TABLE_SIZE = 1 << 16  # Of windows by candidates. Bisecting a smaller one costs more than it saves.


def large_median(values: Array, indices: Indices, window: Shape, missing: Array | None = None) -> Array:
    """The upper median of each whole window of the padded values, less the missing ones. NaN is the largest value.

    It is computed on the host: a GPU would wait for a decision after each of many small kernels.
    """
    xp, values = module_of(values), to_host(values)
    valid = np.ones(values.shape, bool) if missing is None else ~to_host(missing)
    result = np.empty(shrunk(tuple(map(len, indices)), window), values.dtype)
    blocks = [Box.whole(result.shape)]
    while blocks:
        block = blocks.pop()
        windows = np.divide(block.shape, window)
        if block.size > _BLOCK_SIZE and windows.max() > 1:
            blocks += block.halves([int(windows.argmax())])
            continue
        used = [index[a : b + size - 1] for index, a, b, size in zip(indices, *block, window, strict=True)]
        part = tuple(slice(index.min(), index.max() + 1) for index in used)
        axes = [_Windows(index - index.min(), size) for index, size in zip(used, window, strict=True)]
        result[block.slices()] = _medians(values[part], valid[part], axes).reshape(block.shape)
    return xp.asarray(result)


class _Windows:
    """The windows along one axis, each of which may hold an index many times."""

    def __init__(self, indices: Integers, size: int) -> None:
        self._indices, self._size = indices, size
        self.count = len(indices) - size + 1
        self._in_first = np.bincount(indices[:size], minlength=indices.max() + 1)
        self._occurrences = np.sort(indices * len(indices) + np.arange(len(indices)))

    def sums(self, values: NDArray[Any]) -> Integers:
        """The sum of each window along the first axis, which becomes the last."""
        sums = np.empty((self.count, *values.shape[1:]), np.int64)
        sums[0] = np.einsum("i,i...", self._in_first, values)
        entering, leaving = self._indices[self._size :], self._indices[: self.count - 1]
        np.subtract(values[entering], values[leaving], out=sums[1:], dtype=np.int64)
        return np.moveaxis(np.cumsum(sums, axis=0, out=sums), 0, -1)

    def repeats(self, windows: Integers, indices: Integers) -> Integers:
        """A table of how often each of these windows holds each of these indices."""
        distinct, rows = np.unique(windows, return_inverse=True)
        starts = indices[:, None] * len(self._indices) + distinct
        table = self._occurrences.searchsorted(starts + self._size) - self._occurrences.searchsorted(starts)
        return np.ascontiguousarray(table.T)[rows]


def _medians(values: NDArray[Any], valid: NDArray[np.bool_], axes: list[_Windows]) -> NDArray[Any]:
    shape = tuple(axis.count for axis in axes)
    medians, keys = np.zeros(math.prod(shape), values.dtype), _sort_keys(values).ravel()
    order = np.flatnonzero(valid)
    order = order[np.argsort(keys[order])]

    def count_lowest(n: int) -> Integers:
        counts: Any = np.zeros(values.shape, np.int8)
        counts.reshape(-1)[order[:n]] = 1
        for axis in axes:
            counts = axis.sums(counts)
        return np.ravel(counts)

    totals = count_lowest(len(order))
    ranks, below = totals // 2, np.zeros_like(totals)
    # Each of a search's windows has its median in order[low:high], and holds `below` values of order[:low].
    searches = [(0, len(order), np.flatnonzero(totals))]
    while searches:
        low, high, windows = searches.pop()
        if not len(windows):
            continue
        if keys[order[low]] == keys[order[high - 1]]:
            medians[windows] = values.flat[order[low]]
        elif len(windows) * (high - low) <= max(values.size, _LEAST_TABLE_SIZE):
            places = np.unravel_index(windows, shape), np.unravel_index(order[low:high], values.shape)
            repeats: Any = math.prod(axis.repeats(*each) for axis, *each in zip(axes, *places, strict=True))
            passed = (repeats.cumsum(axis=1) <= (ranks[windows] - below[windows])[:, None]).sum(axis=1)
            medians[windows] = values.flat[order[low + passed]]
        else:
            middle = (low + high) // 2
            counts = count_lowest(middle)[windows]
            upper = counts <= ranks[windows]
            below[windows[upper]] = counts[upper]
            searches += [(low, middle, windows[~upper]), (middle, high, windows[upper])]
    return medians


def _sort_keys(values: NDArray[Any]) -> NDArray[Any]:
    """Integers that sort as the values do. They tell -0.0 from 0.0, so that the tiling cannot choose between those."""
    if values.dtype.kind != "f":
        return values
    bits = np.ascontiguousarray(values).view(f"i{values.itemsize}")
    largest = np.iinfo(bits.dtype).max
    return np.where(np.isnan(values), largest, np.where(bits < 0, bits ^ largest, bits))
