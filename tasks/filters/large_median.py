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
from tilewright.tasks.compute.arrays import Array, array_module, to_host
from tilewright.tasks.compute.padding import Indices
from tilewright.tasks.filters.windows import filtered_shape

_BLOCK_SIZE = 1 << 14  # The results that are computed at a time. The work for each grows with the root of this.
# The size of a table of windows by candidates, up to which bisecting it further costs more than it saves.
_MIN_TABLE_SIZE = 1 << 16


def large_median(values: Array, indices: Indices, window: Shape, missing: Array | None = None) -> Array:
    """The upper median of each whole window of the padded values, less the missing ones. NaN is the largest value.

    It is computed on the host: a GPU would wait for a decision after each of many small kernels.
    """
    xp = array_module(values)
    values = to_host(values)
    valid = np.ones(values.shape, bool) if missing is None else ~to_host(missing)
    result = np.empty(filtered_shape(tuple(map(len, indices)), window), values.dtype)
    blocks = [Box.whole(result.shape)]
    while blocks:
        block = blocks.pop()
        length_in_windows = np.divide(block.shape, window)
        if block.size > _BLOCK_SIZE and length_in_windows.max() > 1:
            blocks += block.halves([int(length_in_windows.argmax())])
            continue
        block_indices = [
            index[start : stop + size - 1]
            for index, start, stop, size in zip(indices, block.start, block.stop, window, strict=True)
        ]
        part = tuple(slice(index.min(), index.max() + 1) for index in block_indices)
        axes = [_AxisWindows(index - index.min(), size) for index, size in zip(block_indices, window, strict=True)]
        result[block.slices()] = _medians(values[part], valid[part], axes).reshape(block.shape)
    return xp.asarray(result)


class _AxisWindows:
    """The windows along one axis. Through padding, each may hold the same index many times."""

    def __init__(self, indices: Integers, size: int) -> None:
        self._indices, self._size = indices, size
        self.count = len(indices) - size + 1
        self._counts_in_first_window = np.bincount(indices[:size], minlength=indices.max() + 1)
        # Each pair of an index and a position at which it occurs, as one number. They sort by index, then position.
        self._occurrences = np.sort(indices * len(indices) + np.arange(len(indices)))

    def sums(self, values: NDArray[Any]) -> Integers:
        """The sum of each window along the first axis, which becomes the last."""
        sums = np.empty((self.count, *values.shape[1:]), np.int64)
        sums[0] = np.einsum("i,i...", self._counts_in_first_window, values)
        entering, leaving = self._indices[self._size :], self._indices[: self.count - 1]
        np.subtract(values[entering], values[leaving], out=sums[1:], dtype=np.int64)
        return np.moveaxis(np.cumsum(sums, axis=0, out=sums), 0, -1)

    def repeats(self, windows: Integers, indices: Integers) -> Integers:
        """A table of how often each of these windows holds each of these indices."""
        distinct, rows = np.unique(windows, return_inverse=True)
        starts = indices[:, None] * len(self._indices) + distinct
        table = self._occurrences.searchsorted(starts + self._size) - self._occurrences.searchsorted(starts)
        return np.ascontiguousarray(table.T)[rows]


def _medians(values: NDArray[Any], valid: NDArray[np.bool_], axes: list[_AxisWindows]) -> NDArray[Any]:
    """The median of each window of one block, as a flat array. It is 0 where a window has no valid value."""
    shape = tuple(axis.count for axis in axes)
    medians = np.zeros(math.prod(shape), values.dtype)
    keys = _sort_keys(values).ravel()
    order = np.flatnonzero(valid)
    order = order[np.argsort(keys[order])]  # The flat indices of the valid values, lowest value first.

    def count_lowest(n: int) -> Integers:
        """How many of the lowest `n` values lie in each window."""
        counts: Any = np.zeros(values.shape, np.int8)
        counts.reshape(-1)[order[:n]] = 1
        for axis in axes:
            counts = axis.sums(counts)
        return np.ravel(counts)

    totals = count_lowest(len(order))
    ranks = totals // 2
    below = np.zeros_like(totals)
    # Each of a search's windows has its median in order[low:high], and holds `below` values of order[:low].
    searches = [(0, len(order), np.flatnonzero(totals))]
    while searches:
        low, high, windows = searches.pop()
        if not len(windows):
            continue
        if keys[order[low]] == keys[order[high - 1]]:  # All the candidates are equal.
            medians[windows] = values.flat[order[low]]
        elif len(windows) * (high - low) <= max(values.size, _MIN_TABLE_SIZE):  # They are few enough to count singly.
            window_indices = np.unravel_index(windows, shape)
            candidate_indices = np.unravel_index(order[low:high], values.shape)
            repeats: Any = math.prod(
                axis.repeats(axis_windows, candidates)
                for axis, axis_windows, candidates in zip(axes, window_indices, candidate_indices, strict=True)
            )
            passed = (repeats.cumsum(axis=1) <= (ranks[windows] - below[windows])[:, None]).sum(axis=1)
            medians[windows] = values.flat[order[low + passed]]
        else:
            middle = (low + high) // 2
            counts = count_lowest(middle)[windows]
            in_upper_half = counts <= ranks[windows]
            below[windows[in_upper_half]] = counts[in_upper_half]
            searches += [(low, middle, windows[~in_upper_half]), (middle, high, windows[in_upper_half])]
    return medians


def _sort_keys(values: NDArray[Any]) -> NDArray[Any]:
    """Integers that sort as the values do. They tell -0.0 from 0.0, so that the tiling cannot choose between those."""
    if values.dtype.kind != "f":
        return values
    bits = np.ascontiguousarray(values).view(f"i{values.itemsize}")
    largest = np.iinfo(bits.dtype).max
    return np.where(np.isnan(values), largest, np.where(bits < 0, bits ^ largest, bits))
