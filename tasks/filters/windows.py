"""Window filters for any rank and dtype.

Each gives one value for every whole window, so an axis shrinks by the window's length less one.
Each value depends on its window alone, summed in a fixed order, so tiling changes no bit.

For each pixel, a separable sum costs the sum of the window's lengths, and a minimum or maximum the logarithm of each. A
window may be far larger than the tile or the array. Memory then follows the part of the array that a tile reads.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tilewright.core import native
from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Shape, replace_axis
from tilewright.tasks.compute.arrays import Array, DType, array_module, backend, on_gpu, slice_along, to_device_of

Weights = NDArray[np.float64]

_CACHE_BYTES = 128 << 10  # The size of one operand, so that a block of NumPy passes stays in the CPU's cache.
_SLAB_BYTES = 2 << 20  # The size of a slab, which is the part of a tile that is filtered at a time, on a CPU.
_GPU_SLAB_BYTES = 32 << 20
_MIN_SLAB_LINES = 64  # So that preparing a long window costs less than applying it.
_VECTOR_LENGTH = 48  # The results that correlate.c computes at once, or a multiple of that.
_CALL_COST = 200_000  # The cost of a call to correlate.c, in additions.


def filtered_shape(shape: Shape, window: Sequence[int]) -> Shape:
    """The shape of a filter's result, which has one value for each whole window in an array of `shape`."""
    return tuple(length - size + 1 for length, size in zip(shape, window, strict=True))


def _whole_windows(filtered: Array, window: Shape) -> Array:
    """Crops a result that has its input's shape, as cupyx gives it, to the values of whole windows."""
    shape = filtered_shape(filtered.shape, window)
    return filtered[tuple(slice(size // 2, size // 2 + length) for size, length in zip(window, shape, strict=True))]


def apply_by_slabs(function: Callable[[Array], Array], values: Array, window: Shape, dtype: DType) -> Array:
    """Applies a filter of several passes. On a CPU it takes a few planes at a time, which stay in the cache."""
    if on_gpu(values) or values.nbytes <= _SLAB_BYTES:
        return function(values)
    result = np.empty(filtered_shape(values.shape, window), dtype)
    planes = max(_SLAB_BYTES // values[0].nbytes, 1)
    for start in range(0, len(result), planes):
        result[start : start + planes] = function(values[start : start + planes + window[0] - 1])
    return result


def apply_by_lines(
    function: Callable[[Array], Array], values: Array, axis: int, indices: Integers, window: int, dtype: DType
) -> Array:
    """Pads one axis by `indices` and filters along it, a few lines at a time, so that the padding takes little memory.

    `function` is given the lines as the columns of a new array of `dtype`.
    """
    xp = array_module(values)
    values = xp.moveaxis(values, axis, 0)
    lines = values.reshape(len(values), -1)
    length = len(indices) - window + 1
    slab_bytes = _GPU_SLAB_BYTES if on_gpu(values) else _SLAB_BYTES
    slab_lines = max(slab_bytes // (len(indices) * dtype.itemsize), _MIN_SLAB_LINES)
    indices = to_device_of(values, indices)
    result = xp.empty((length, lines.shape[1]), dtype)
    for start in range(0, lines.shape[1], slab_lines):
        slab = slice(start, start + slab_lines)
        result[:, slab] = function(lines[:, slab].astype(dtype).take(indices, 0))
    return xp.moveaxis(result.reshape(length, *values.shape[1:]), 0, axis)


def correlate(values: Array, weights: Weights) -> Array:
    """The weighted sum of each whole window. It takes floating or complex values, and real weights of the same rank."""
    if values.dtype.kind == "c":
        result = array_module(values).empty(filtered_shape(values.shape, weights.shape), values.dtype)
        result.real, result.imag = correlate(values.real, weights), correlate(values.imag, weights)
        return result
    weights = weights.astype(values.dtype)
    if on_gpu(values):
        xp, ndi = backend(values)
        return _whole_windows(ndi.correlate(values, xp.asarray(weights), mode="nearest"), weights.shape)
    return _correlate_flat(np.ascontiguousarray(values), weights)


def correlate_axis(values: Array, weights: Weights, axis: int) -> Array:
    """The weighted sum of each whole window along one axis, with one-dimensional weights."""
    return correlate(values, weights.reshape(replace_axis((1,) * values.ndim, axis, len(weights))))


def _correlate_flat(values: NDArray[Any], weights: Weights) -> NDArray[Any]:
    """Correlates on a CPU, treating the array as one row in which every tap is a fixed offset.

    That vectorises, which SciPy's line by line filter does not.
    Windows that run off a row's end give values that are cropped away.
    """
    # In elements. NumPy's stride along an axis of length 1 is arbitrary, so 0 stands for it.
    strides = np.array(values.strides) // values.itemsize * (np.array(values.shape) > 1)
    taps = _group_taps(weights, strides)
    shape = filtered_shape(values.shape, weights.shape)
    result = np.empty((shape[0], *values.shape[1:]), values.dtype)
    last_offset = int((np.array(weights.shape) - 1) @ strides)
    length = max(values.size - last_offset, 0)
    flat = values.reshape(-1)
    sums = result.reshape(-1)[:length]
    for run in _useful_runs(shape, strides, length, len(taps.offsets)):
        _sums_in_c(flat[run.start :], taps, sums[run])
    return result[Box.whole(shape).slices()]


class _Taps(NamedTuple):
    """The offsets of the weights that are not zero. Those of equal weight are a group, and share one multiplication."""

    weights: NDArray[Any]  # Each group's weight. The groups are in the order of their first taps.
    ends: Integers  # Where each group ends in `offsets`.
    offsets: Integers  # Each tap's offset in the flat array, group by group.


def _group_taps(weights: Weights, strides: Integers) -> _Taps:
    positions = np.nonzero(weights)
    nonzero = weights[positions]
    _, first_taps, group_of_tap = np.unique(nonzero, return_index=True, return_inverse=True)
    offsets = (strides @ positions)[np.argsort(first_taps[group_of_tap], kind="stable")]
    group_order = np.argsort(first_taps)
    ends = np.bincount(group_of_tap)[group_order].cumsum(dtype=np.int64)
    return _Taps(nonzero[first_taps[group_order]], ends, offsets.astype(np.int64))


def _useful_runs(shape: Shape, strides: Integers, length: int, tap_count: int) -> list[slice]:
    """The parts of the flat result to compute: all of it, or each plane or row if most would be cropped away."""
    if length <= 2 * math.prod(shape):
        return [slice(0, length)]
    # For each axis, the length of a run that spans it and the axes after it, in whole vectors.
    run_lengths = [int((np.array(shape[axis:]) - 1) @ strides[axis:]) + 1 for axis in range(len(shape))]
    run_lengths = [-(-run_length // _VECTOR_LENGTH) * _VECTOR_LENGTH for run_length in run_lengths]

    def cost(axis: int) -> int:
        return math.prod(shape[:axis]) * (run_lengths[axis] * tap_count + _CALL_COST)

    axis = min(range(len(shape)), key=cost)
    starts = (int(strides[:axis] @ index) for index in np.ndindex(shape[:axis]))
    return [slice(start, start + run_lengths[axis]) for start in starts]


def _sums_in_c(flat: NDArray[Any], taps: _Taps, result: NDArray[Any]) -> None:
    """Fills `result` with the weighted sums, by correlate.c."""
    function = getattr(native.load("tasks.filters._correlate"), f"correlate_{flat.dtype}")
    arrays = flat, result, taps.weights, taps.ends, taps.offsets
    function(*(array.ctypes for array in arrays), ctypes.c_int64(len(taps.weights)), ctypes.c_int64(len(result)))


def extremum(values: Array, window: Shape, *, largest: bool) -> Array:
    """The largest or the smallest value of each whole window, exact in every dtype. A NaN in the window gives NaN."""
    xp = array_module(values)
    pick = xp.maximum if largest else xp.minimum
    for axis, size in enumerate(window):
        covered = 1
        while covered < size:  # Each pass doubles the run that a value stands for.
            shift = min(covered, size - covered)
            values = pick(values[slice_along(axis, None, -shift)], values[slice_along(axis, shift, None)])
            covered += shift
    return values


def extremum_unpadded(values: Array, indices: Sequence[Integers], window: Shape, *, largest: bool) -> Array:
    """The `extremum` of the values as `indices` would pad them, without making the padded array."""
    for axis, (index, size) in enumerate(zip(indices, window, strict=True)):
        if size > 1:
            # Reaching further than the axis is long only meets the same values again.
            excess = max((size - 1) // 2 - values.shape[axis], 0)
            index = index[excess : len(index) - excess]
            size -= 2 * excess
            one_pass = functools.partial(extremum, window=(size, 1), largest=largest)
            values = apply_by_lines(one_pass, values, axis, index, size, values.dtype)
    return values


def median(values: Array, window: Shape) -> Array:
    """The upper median of each whole window, exact in every dtype. NaN counts as the largest value."""
    if math.prod(window) <= 2:  # cupyx would take these through float64.
        return extremum(values, window, largest=True)
    if values.dtype.kind == "b" or values.dtype == np.float16:
        return median(values.astype(np.float32), window).astype(values.dtype)
    if on_gpu(values):
        return _median_cupyx(values, window)
    window_size = math.prod(window)
    windows = sliding_window_view(values, window)
    result = np.empty(windows.shape[: values.ndim], values.dtype)
    # NumPy's sorts are vectorised for 32 bits and up on most processors, and for fewer on few.
    sort_type = np.int32 if values.itemsize < 4 else values.dtype
    boxes = [Box.whole(result.shape)]
    while boxes:
        box = boxes.pop()
        if box.size > 1 and box.size * window_size > _CACHE_BYTES:
            boxes += box.halves()
        else:
            rows = windows[box.slices()].astype(sort_type, order="C").reshape(-1, window_size)
            rows.sort(axis=1)
            result[box.slices()] = rows[:, window_size // 2].reshape(box.shape)
    return result


def _median_cupyx(values: Array, window: Shape) -> Array:
    """The median on a GPU."""
    xp, ndi = backend(values)
    if values.dtype.kind != "f":
        return _whole_windows(ndi.median_filter(values, size=window, mode="nearest"), window)
    # cupyx leaves NaN's rank open, so order the bits as integers instead.
    integer = np.dtype(f"i{values.itemsize}")
    magnitude_bits = integer.type(np.iinfo(integer).max)

    def flip_negative(bits: Array) -> Array:
        return xp.where(bits < 0, bits ^ magnitude_bits, bits)

    keys = xp.where(xp.isnan(values), magnitude_bits, flip_negative(xp.ascontiguousarray(values).view(integer)))
    return flip_negative(_median_cupyx(keys, window)).view(values.dtype)
