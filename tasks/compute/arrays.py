"""Array operations that NumPy and CuPy share."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.core.digest import Integers

Array = Any  # A NumPy or CuPy array.
DType = np.dtype[Any]


def on_gpu(array: Array) -> bool:
    """Whether an array is in a GPU's memory."""
    return hasattr(array, "__cuda_array_interface__")


def array_module(array: Array) -> Any:
    """The module that an array belongs to: CuPy or NumPy."""
    if on_gpu(array):
        import cupy

        return cupy
    return np


def backend(tile: Array) -> tuple[Any, Any]:
    """The array and image modules for a tile: CuPy and cupyx's ndimage, or NumPy and SciPy's."""
    if on_gpu(tile):
        from cupyx.scipy import ndimage
    else:
        from scipy import ndimage
    return array_module(tile), ndimage


def slice_along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    """An index that slices one axis, and takes all of the others."""
    return (*(slice(None),) * axis, slice(start, stop))


def work_dtype_for(*dtypes: DType) -> DType:
    """The narrowest floating type, from float32 up, that is wide enough for all of these."""
    return np.result_type(np.float32, *dtypes)


def integer_range(dtype: DType) -> tuple[int, int]:
    """The smallest and the largest value of an integer or boolean type."""
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def extreme_value(dtype: DType, *, largest: bool) -> Any:
    """The largest or the smallest value of a real type. For a floating type that is an infinity."""
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else integer_range(dtype)
    return dtype.type(high if largest else low)


def to_host(array: Array) -> Any:
    """The values as a NumPy array, copied from the GPU if they are there."""
    return array.get() if on_gpu(array) else np.asarray(array)


def to_device_of(array: Array, values: Any) -> Array:
    """Puts a small host array, `values`, on the device that `array` is on.

    On a GPU the copy does not queue behind the chunks' copies.
    """
    if on_gpu(array):
        from tilewright.tasks.cuda import streams

        return streams.upload(values)
    return values


def take_along_axes(values: Array, indices: Mapping[int, Integers]) -> Array:
    """Picks the values at these indices, by axis. With none it returns `values` itself."""
    if on_gpu(values) and indices:
        from tilewright.tasks.cuda.take import take

        return take(values, [indices.get(axis, np.arange(length)) for axis, length in enumerate(values.shape)])
    for axis in sorted(indices, reverse=True):
        values = values.take(indices[axis], axis)
    return values


def add_product(sums: Array, values: Array, weights: Array) -> None:
    """Adds `values * weights` to float32 `sums`. On a GPU that is one pass."""
    if on_gpu(sums):
        _multiply_add_kernel()(values, weights, sums, block_size=256)  # A seventh faster than CuPy's 128.
    else:
        sums += values * weights


@functools.cache
def _multiply_add_kernel() -> Any:
    import cupy

    return cupy.ElementwiseKernel("T a, float32 b", "float32 sum", "sum = fmaf((float)a, b, sum)", "multiply_add")


def argmax_channel(scores: Array) -> Array:
    """NumPy's argmax over the first axis of float32 scores. CuPy's own is slow over a short axis."""
    if not on_gpu(scores):
        return scores.argmax(axis=0)
    best = array_module(scores).empty(scores.shape[1:], np.min_scalar_type(len(scores) - 1))
    return _argmax_kernel()(scores.ravel(), len(scores), best)


@functools.cache
def _argmax_kernel() -> Any:
    """A kernel that picks the first of the largest scores, or else the first NaN, as NumPy does."""
    import cupy

    body = """
        float most = scores[i];
        best = 0;
        for (long long c = 1; c < channels && most == most; c++) {
            const float score = scores[c * _ind.size() + i];
            if (!(score <= most)) most = score, best = c;
        }
    """
    return cupy.ElementwiseKernel("raw float32 scores, int64 channels", "T best", body, "first_largest")


def convert(values: Array, dtype: DType) -> Array:
    """Converts values to `dtype`. For an integer type it rounds half to even, clips, and turns NaN into 0."""
    xp = array_module(values)
    if values.dtype == dtype or dtype.kind in "fc" or values.dtype.kind == "b":
        return values.astype(dtype, copy=False)
    low, high = integer_range(dtype)
    if values.dtype.kind != "f":
        input_low, input_high = integer_range(values.dtype)
        scalar = values.dtype.type
        return xp.clip(values, scalar(max(low, input_low)), scalar(min(high, input_high))).astype(dtype)
    values = xp.rint(values.astype(work_dtype_for(values.dtype, dtype), copy=False))
    xp.copyto(values, 0.0, where=xp.isnan(values))
    if dtype.itemsize < 8:
        return xp.clip(values, low, high, out=values).astype(dtype)
    # The largest 64-bit integers have no float.
    clipped = xp.clip(values, float(low), np.nextafter(float(high), 0)).astype(dtype)
    return xp.where(values >= float(high), dtype.type(high), clipped)
