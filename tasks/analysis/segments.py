"""Reduces segments, which are runs of consecutive rows, on either device."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.storage.arrays.tables import Table
from tilewright.tasks.compute.arrays import Array, array_module, on_gpu

# How each ufunc takes the next value, b, into the result so far, a.
_COMBINATIONS = {np.add: "a + b", np.minimum: "b < a ? b : a", np.maximum: "a < b ? b : a"}
_WARP = 32


def group_by(table: Table, key: str, reducers: Mapping[str, Any]) -> Table:
    """One row for each value of the column `key`, in rising order. The other columns are reduced by these ufuncs."""
    xp = array_module(table[key])
    order = xp.argsort(table[key], kind="stable")
    keys = table[key][order]
    starts_group = xp.ones(len(keys), bool)
    starts_group[1:] = keys[1:] != keys[:-1]
    starts = xp.flatnonzero(starts_group)
    reduced = {name: reduce_segments(ufunc, table[name][order], starts) for name, ufunc in reducers.items()}
    return {key: keys[starts], **reduced}


def reduce_segments(ufunc: Any, values: Array, starts: Array) -> Array:
    """As `ufunc.reduceat`, for rising `starts`. On a GPU a sum keeps the values' type, and an extreme must meet no NaN.

    The order of a segment's reduction depends only on its length, so a sum is the same every time.
    """
    if not on_gpu(values):
        return ufunc.reduceat(values, starts)
    xp = array_module(values)
    reduced = xp.empty((len(starts), *values.shape[1:]), values.dtype)
    columns = math.prod(values.shape[1:])
    if reduced.size:
        flat = xp.ascontiguousarray(values).ravel()
        _kernel(ufunc)(flat, starts, len(starts), len(values), columns, reduced.ravel(), size=_WARP * reduced.size)
    return reduced


@functools.cache
def _kernel(ufunc: Any) -> Any:
    """A kernel with a warp for each column of each segment, since one object may hold most of the rows."""
    import cupy

    parameters = "raw T values, raw int64 starts, int64 segments, int64 rows, int64 columns"
    body = f"""
        const ptrdiff_t lane = i % {_WARP}, entry = i / {_WARP}, segment = entry / columns, column = entry % columns;
        const ptrdiff_t first = starts[segment], stop = segment + 1 < segments ? starts[segment + 1] : rows;
        const ptrdiff_t width = columns, own = first + lane;
        T a = values[(own < stop ? own : first) * width + column];
        for (ptrdiff_t row = own + {_WARP}; row < stop; row += {_WARP}) {{
            const T b = values[row * width + column];
            a = {_COMBINATIONS[ufunc]};
        }}
        for (int step = {_WARP} / 2; step; step /= 2) {{
            const T b = __shfl_down_sync(~0u, a, step);
            if (own + step < stop) a = {_COMBINATIONS[ufunc]};
        }}
        if (!lane) reduced[entry] = a;
    """
    return cupy.ElementwiseKernel(parameters, "raw T reduced", body, f"{ufunc.__name__}_segments")
