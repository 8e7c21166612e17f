"""Resamples an array at the places that an affine map gives, as `scipy.ndimage.affine_transform` does."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Spans
from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array, array_module, convert
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Remapping
from tilewright.tasks.filters.masking import is_missing, mark_missing
from tilewright.tasks.filters.operations import is_positive_zero


class _Neighbours(NamedTuple):
    """The elements on either side of each place along one axis, as offsets into a flattened tile."""

    below: Array
    above: Array | None = None  # None if the one below is all that counts.
    weight: Array | None = None  # That of the one above.


@dataclass(frozen=True, kw_only=True, eq=False)
class Affine(Remapping):
    """Gives each element the input's value at `matrix @ index + offset`.

    Places are worked out from indices in the whole array, always in the same order, so the tiling changes no bit.
    """

    matrix: NDArray[np.float64]  # No row is all zero.
    offset: NDArray[np.float64]
    order: int  # 0 takes the nearest element, and 1 interpolates linearly.
    outside: Any  # The value of places beyond the input, which may be `nodata`. None takes the nearest within it.

    @property
    def density(self) -> float:
        return float(np.abs(self.matrix).sum(axis=1).prod())

    @property
    def commutes_with_scaling(self) -> bool:
        return self.outside is None or self._is_missing(self.outside)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        """For each axis that moves, places, offsets and weights, and a value that waits for its neighbour."""
        moved_axes = np.count_nonzero(np.count_nonzero(self.matrix[: self._leading_rank], axis=1) > 1)
        per_result = 16 + 5 * self.work_dtype.itemsize + moved_axes * (24 + 2 * self.work_dtype.itemsize)
        return input_size * (2 * self.dtype.itemsize + 2) + int(result_size * per_result)

    def constant_result(self, value: Any) -> Any:
        if self._is_missing(value):
            return self.dtype.type(self.nodata) if self.commutes_with_scaling else None
        is_exact = self.order == 0 or is_positive_zero(value)
        return value if is_exact and (self.outside is None or self.outside.tobytes() == value.tobytes()) else None

    def _is_missing(self, value: Any) -> bool:
        return self.nodata is not None and bool(is_missing(np.asarray(value), self.nodata))

    def _place(self, axis: int, indices: Sequence[Array]) -> Array:
        """Where these indices of the result lie along one axis of the input. Rounding keeps that monotonic in each."""
        terms = (indices[other] * float(factor) for other, factor in enumerate(self.matrix[axis]) if factor)
        return functools.reduce(operator.add, terms, float(self.offset[axis]))

    def input_boxes(self, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        reach = []
        for axis, length in enumerate(shape):
            ends = [(a, b - 1) if n > 0 else (b - 1, a) for (a, b), n in zip(boxes, self.matrix[axis], strict=True)]
            low, high = (np.clip(self._place(axis, corner), 0, length - 1) for corner in zip(*ends, strict=True))
            reach.append((np.floor(low).astype(np.int64), np.ceil(high).astype(np.int64) + 1))
        return reach

    @cached_property
    def interpolated_axes(self) -> list[int]:
        """The input's axes along which a value is taken from between two elements."""
        is_fractional = (self.matrix % 1).any(axis=1) | (self.offset % 1 != 0)
        return list(map(int, np.flatnonzero(is_fractional))) if self.order else []

    @cached_property
    def _leading_rank(self) -> int:
        """The number of axes before those at the end that it leaves alone. Along those it takes whole rows."""
        rank, identity = len(self.matrix), np.eye(len(self.matrix))
        while rank > 1 and self.regrid.axes[rank - 1].is_unchanged:
            if (self.matrix[:, rank - 1] != identity[rank - 1]).any():
                break
            rank -= 1
        return rank

    def apply(self, tile: Array, context: Context) -> Array:
        xp, box, rank = array_module(tile), context._result_box, self._leading_rank
        indices = [
            xp.arange(start, stop, dtype=np.float64).reshape([-1 if axis == other else 1 for other in range(rank)])
            for axis, (start, stop) in enumerate(zip(box.start[:rank], box.stop[:rank], strict=True))
        ]
        is_inside: Any = True
        nearest, neighbours = [], []
        for axis in range(rank):
            place = self._place(axis, indices)
            within = xp.clip(place, 0, context.shape[axis] - 1)
            is_inside = is_inside & (within == place)
            origin, stride = context.origin[axis], math.prod(tile.shape[axis + 1 : rank])
            if self.order == 0 or self.nodata is not None:
                nearest.append(_Neighbours(_offsets(xp.floor(within + 0.5), origin, stride)))
            if self.order == 1:
                neighbours.append(self._neighbours(axis, within, origin, stride))

        rows = xp.ascontiguousarray(tile).reshape(math.prod(tile.shape[:rank]), -1)
        values = self._interpolated(rows, nearest, neighbours) if self.order else _sample(rows, nearest)
        if self.outside is not None:
            values = xp.where(is_inside[..., None], values, self.outside)
        if values.size < box.size:  # The matrix is singular, and the values repeat along an axis.
            values = xp.broadcast_to(values, (*box.shape[:rank], rows.shape[1])).copy()
        return values.reshape(box.shape)

    def _neighbours(self, axis: int, place: Array, origin: int, stride: int) -> _Neighbours:
        xp = array_module(place)
        below = xp.floor(place)
        if axis not in self.interpolated_axes:
            return _Neighbours(_offsets(below, origin, stride))
        weight = (place - below).astype(np.finfo(self.work_dtype).dtype)[..., None]
        return _Neighbours(_offsets(below, origin, stride), _offsets(xp.ceil(place), origin, stride), weight)

    def _interpolated(self, rows: Array, nearest: list[_Neighbours], neighbours: list[_Neighbours]) -> Array:
        """Linear interpolation. A place is missing if its nearest element is, and otherwise the valid ones share it."""
        if self.nodata is None:
            return convert(_sample(rows, neighbours), self.dtype)
        missing = is_missing(rows, self.nodata)
        total = _sample(array_module(rows).where(missing, self.dtype.type(0), rows), neighbours)
        if any(each.weight is not None for each in neighbours):
            total /= _sample(~missing, neighbours)
        return mark_missing(convert(total, self.dtype), _sample(missing, nearest), self.nodata)


def _offsets(indices: Array, origin: int, stride: int) -> Array:
    return (indices.astype(np.int64) - origin) * stride


def _sample(rows: Array, axes: Sequence[_Neighbours], offsets: Any = 0) -> Array:
    """The rows at some places, interpolated along each axis that has weights."""
    if not axes:
        return rows.take(offsets, axis=0)
    first, rest = axes[0], axes[1:]
    below = _sample(rows, rest, offsets + first.below)
    if first.weight is None:
        return below
    below = below.astype(np.result_type(below.dtype, first.weight.dtype), copy=False)
    above = _sample(rows, rest, offsets + first.above)
    with np.errstate(invalid="ignore"):
        values = above - below
        values *= first.weight
        values += below
        if rows.dtype.kind == "f":  # An infinity would cancel itself.
            xp = array_module(rows)
            values = xp.where(xp.isinf(below), below + above, values)
    return values
