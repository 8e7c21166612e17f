"""Array operations that NumPy and CuPy share."""

import functools
from typing import Any

import numpy as np

Array = Any  # NumPy's or CuPy's.
DType = np.dtype[Any]


def on_gpu(array: Array) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def module_of(array: Array) -> Any:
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
    return module_of(tile), ndimage


def along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (*(slice(None),) * axis, slice(start, stop))


def work_type(*dtypes: DType) -> DType:
    """The narrowest floating type, from float32 up, that is wide enough for all of these."""
    return np.result_type(np.float32, *dtypes)


def limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def extreme(dtype: DType, *, largest: bool) -> Any:
    return dtype.type(((-np.inf, np.inf) if dtype.kind == "f" else limits(dtype))[largest])


def to_host(array: Array) -> Any:
    return array.get() if on_gpu(array) else np.asarray(array)


def beside(array: Array, values: Any) -> Array:
    """A small host array, on the device that `array` is on. On a GPU it does not queue behind the chunks' copies."""
    if on_gpu(array):
        from tilewright.tasks.cuda import streams

        return streams.send(values)
    return values


def add_product(sums: Array, values: Array, weights: Array) -> None:
    """Adds `values * weights` to float32 `sums`. On a GPU that is one pass."""
    if on_gpu(sums):
        _multiply_add()(values, weights, sums, block_size=256)  # A seventh faster than CuPy's 128.
    else:
        sums += values * weights


@functools.cache
def _multiply_add() -> Any:
    import cupy

    return cupy.ElementwiseKernel("T a, float32 b", "float32 sum", "sum = fmaf((float)a, b, sum)", "multiply_add")


def best_channel(scores: Array) -> Array:
    """NumPy's argmax over the first axis of float32 scores. CuPy's own is slow over a short axis."""
    if not on_gpu(scores):
        return scores.argmax(axis=0)
    best = module_of(scores).empty(scores.shape[1:], np.min_scalar_type(len(scores) - 1))
    return _first_largest()(scores.ravel(), len(scores), best)


@functools.cache
def _first_largest() -> Any:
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
    """Rounds, half to even, and clips to `dtype`. NaN becomes 0 in an integer type."""
    xp = module_of(values)
    if values.dtype == dtype or dtype.kind in "fc" or values.dtype.kind == "b":
        return values.astype(dtype, copy=False)
    low, high = limits(dtype)
    if values.dtype.kind != "f":
        least, most = limits(values.dtype)
        kind = values.dtype.type
        return xp.clip(values, kind(max(low, least)), kind(min(high, most))).astype(dtype)
    values = xp.rint(values.astype(work_type(values.dtype, dtype), copy=False))
    xp.copyto(values, 0.0, where=xp.isnan(values))
    if dtype.itemsize < 8:
        return xp.clip(values, low, high, out=values).astype(dtype)
    # The largest 64-bit integers have no float.
    clipped = xp.clip(values, float(low), np.nextafter(float(high), 0)).astype(dtype)
    return xp.where(values >= float(high), dtype.type(high), clipped)
