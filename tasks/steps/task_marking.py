"""Marks the missing pixels of a task's result, and fails if a valid one would read as missing."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.core.errors import FailedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.nodata import can_represent
from tilewright.tasks.compute.arrays import Array, array_module, slice_along, to_device_of, to_host
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import Context
from tilewright.tasks.filters.masking import is_missing


class Gaps(NamedTuple):
    """Where one of a task's tiles is missing, as masks that broadcast against the task's result."""

    nodata: float  # The value that marks them in that tile.
    partly: Array  # Some of the pixels that the result's pixel stands for are missing.
    wholly: Array  # All of them are.


@dataclass(frozen=True, kw_only=True)
class Marking:
    """How the missing pixels of a task's result are found and marked. By default there are none."""

    nodata: float | None = None  # The result's no-data value.
    is_declared: bool = False  # The task has declared that value, so it may write it.
    # The no-data values of the task's tiles, by name. It is empty if the task owns its result.
    watched: Mapping[str, float] = field(default_factory=dict)
    puts_back: bool = False  # The result is missing wherever a tile has a sentinel.
    regrid: Regrid | None = None  # The task's.
    blind_axes: tuple[int, ...] = ()  # Dropped axes along which one sentinel spoils the result.

    def gaps(self, tiles: Mapping[str, Array], context: Context) -> list[Gaps]:
        """The gaps in the watched tiles. Find them before the task runs, since it may change its tiles."""
        found = []
        for name, nodata in self.watched.items():
            missing = is_missing(tiles[name], nodata)
            if missing.shape != tiles[SOURCE].shape:
                missing = array_module(missing).broadcast_to(missing, tiles[SOURCE].shape)
            if self.blind_axes:
                missing = missing.any(self.blind_axes, keepdims=True)
            masks = _regridded(missing, self.regrid, context) if self.regrid else (missing, missing)
            found.append(Gaps(nodata, *masks))
        return found

    def marked(self, name: str, result: Array, mask: Array | None, gaps: list[Gaps], context: Context) -> Array:
        """The result of the task `name`, with its missing pixels marked. `mask` is that of a masked array."""
        xp, dtype = array_module(result), result.dtype
        known = [] if mask is None else [mask]
        for gap in (gap for gap in gaps if not math.isnan(gap.nodata)):
            if self.puts_back:
                known.append(gap.wholly)
            if (self.regrid or not self.puts_back) and can_represent(dtype, gap.nodata):  # It may have come through.
                known.append(gap.partly & (result == dtype.type(gap.nodata)))
        if self.nodata is not None and not math.isnan(self.nodata):
            if known or gaps:
                excused = known + [gap.partly for gap in gaps if self.is_declared]
                self._require_no_clash(name, result, excused, context)
            if dtype.kind == "f":
                known.append(xp.isnan(result))
        if not known:
            return result
        default = math.nan if dtype.kind in "fc" else 0
        return xp.where(_union(known), dtype.type(default if self.nodata is None else self.nodata), result)

    def _require_no_clash(self, name: str, result: Array, excused: list[Array], context: Context) -> None:
        """Raises if a pixel has the no-data value, outside the halo and these masks. On a GPU it waits for that."""
        clashes = result == result.dtype.type(self.nodata)
        if excused:
            clashes &= ~_union(excused)
        box = context._result_box
        corner = self.regrid.box(Box.single(context.origin)).start if self.regrid else context.origin
        clashes = clashes[box.slices(Box.single(corner))]
        if clashes.any():
            position = np.add(np.unravel_index(to_host(clashes).argmax(), clashes.shape), box.start)
            raise FailedError(
                f"{name} returned {self.nodata} for the valid pixel at {format_shape(position)}, but that is the "
                "result's no-data value, so it would read as missing. Declare a value that it never returns with "
                "@tw.task(nodata=...), or nodata=None for a mask. If it means such pixels to be missing, declare "
                f"nodata={self.nodata} and fills=True. Then run again with --overwrite."
            )


def _union(masks: Iterable[Array]) -> Array:
    return functools.reduce(operator.or_, masks)


def _regridded(missing: Array, regrid: Regrid, context: Context) -> tuple[Array, Array]:
    """For each pixel of a result on another grid, whether any of its tile's pixels is missing, and whether all are."""
    dropped = tuple(axis for axis, result_axis in enumerate(regrid.result_axes) if result_axis is None)
    partly, wholly = (missing.any(dropped), missing.all(dropped)) if dropped else (missing, missing)
    for position, axis in enumerate(regrid.axes):
        if axis.origin is None:
            index = (*(slice(None),) * position, None)
            partly, wholly = partly[index], wholly[index]
        elif axis.scale != 1:
            made, taken = axis.scale.as_integer_ratio()
            length = missing.shape[axis.origin]
            unpadded = min(length, context.shape[axis.origin] - context.origin[axis.origin])
            edges = np.arange(math.ceil(length * axis.scale) + 1) * taken
            starts, stops = (edges[:-1] // made).clip(max=unpadded), (-(-edges[1:] // made)).clip(max=unpadded)
            partly = _count_between(partly, position, starts, stops) > 0
            wholly = _count_between(~wholly, position, starts, stops) == 0
    return partly, wholly


def _count_between(mask: Array, axis: int, starts: Array, stops: Array) -> Array:
    """How many pixels of a mask are set in each of these spans along an axis."""
    shape = (*mask.shape[:axis], mask.shape[axis] + 1, *mask.shape[axis + 1 :])
    totals = array_module(mask).zeros(shape, np.int32)
    totals[slice_along(axis, 1, None)] = mask.cumsum(axis, dtype=np.int32)
    return totals.take(to_device_of(mask, stops), axis) - totals.take(to_device_of(mask, starts), axis)
