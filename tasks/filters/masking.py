"""Built-in operations on arrays with a no-data value: missing cells stay missing, and count for no neighbour."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.core.grid import Box
from tilewright.storage.conventions.nodata import holds
from tilewright.tasks.compute.arrays import Array, DType, convert, extreme, limits, module_of
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters import operations as op
from tilewright.tasks.filters import windows as filters

_SORTED_CELLS = 1 << 22


def marker(nodata: float, dtype: DType, *, keeps_meaning: bool) -> float | None:
    """What stands for "missing" in a step's result. With None, such cells become 0."""
    if dtype.kind == "f" and not keeps_meaning:
        return math.nan
    return nodata if holds(dtype, nodata) else None


def is_missing(tile: Array, nodata: float) -> Array:
    missing = tile == tile.dtype.type(nodata)
    return missing | (tile != tile) if tile.dtype.kind == "f" else missing


def marked(values: Array, missing: Array, marker: float | None) -> Array:
    xp, kind = module_of(values), values.dtype.type
    mark = kind(marker or 0)
    if marker is not None and values.dtype.kind != "f":  # A valid result must not read as missing.
        values = xp.where(values == mark, kind(int(mark) + (1 if mark < limits(values.dtype)[1] else -1)), values)
    return xp.where(missing, mark, values)


def masked(operation: Operation, nodata: float, result: float | None) -> "Masked":
    """`result` is its marker."""
    parts = operation.parts if isinstance(operation, op.Magnitude) else (operation,)
    common: dict[str, Any] = {name: getattr(operation, name) for name in ("takes", "dtype", "halo", "mode", "cval")}
    common |= {"trims": operation.trims, "nodata": nodata, "marker": result, "original": operation}
    if isinstance(parts[0], op.Linear):
        floating = (replace(part, takes=operation.work, dtype=operation.work) for part in parts)
        return _Linear(**common, parts=tuple(each for part in floating for each in (part, _unpadded(part))))
    kinds = {op.Extremum: _Extremum, op.Median: _Median, op.Diffusion: _Diffusion}
    return kinds.get(type(operation), Masked)(**common, parts=parts)


def _unpadded(part: Operation) -> Operation:
    return replace(part, pads_each_pass=False) if isinstance(part, op.Separable) else part


@dataclass(frozen=True, kw_only=True, eq=False)
class Masked(op.Composite):
    """As it stands, for an operation that works cell by cell."""

    original: Operation
    nodata: float = field()
    marker: float | None

    def apply(self, tile: Array, context: Context) -> Array:
        missing = is_missing(tile, self.nodata)
        values = self._around(tile, missing if missing.any() else None, context)
        return marked(values, self._centres(missing, context), self.marker)

    def constant(self, value: Any) -> Any:
        if is_missing(np.asarray(value), self.nodata):
            return self.dtype.type(self.marker or 0)
        result = self.original.constant(value)
        return None if result == self.marker else result

    def scratch_bytes(self, given: int, result: int) -> int:
        return super().scratch_bytes(given, result) + given * (3 + 2 * self.work.itemsize)

    def _centres(self, tile: Array, context: Context) -> Array:
        """The part of the tile that lies under the result."""
        if context._indices is None:
            return tile[Box.whole(tile.shape).grown(tuple(-n * self.trims for n in self.halo)).slices()]
        axes = zip(context._indices, self.halo, strict=True)
        return tile[tuple(slice(int(index[halo]), int(index[-1 - halo]) + 1) for index, halo in axes)]

    def _around(self, tile: Array, missing: Array | None, context: Context) -> Array:
        """The result for the valid cells. It must not depend on whether other cells of the tile are missing."""
        return self.parts[0].apply(tile, context)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Extremum(Masked):
    def _around(self, tile: Array, missing: Array | None, context: Context) -> Array:
        assert isinstance(self.original, op.Extremum)
        if missing is not None:
            tile = module_of(tile).where(missing, extreme(self.takes, largest=not self.original.largest), tile)
        return self.parts[0].apply(tile, context)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Median(Masked):
    def _around(self, tile: Array, missing: Array | None, context: Context) -> Array:
        """Only the windows that hold a missing cell are sorted."""
        median, xp = self.original, module_of(tile)
        assert isinstance(median, op.Median)
        if median.is_large:
            return median.apply(tile, context, missing)
        values = self.parts[0].apply(tile, context)
        if missing is None:
            return values
        holes = xp.ascontiguousarray(median.used(missing))
        cells = xp.where(holes, extreme(self.takes, largest=True), median.used(tile)).ravel()
        cells = cells.astype(np.float32) if cells.dtype == np.float16 else cells
        places = xp.nonzero(filters.extremum(holes, median.window, largest=True) & ~self._centres(missing, context))
        steps = [math.prod(holes.shape[axis + 1 :]) for axis in range(holes.ndim)]
        corners: Array = sum(place * step for place, step in zip(places, steps, strict=True))
        offsets = xp.asarray(np.array(list(np.ndindex(median.window))) @ steps)
        values, size = values.copy(), max(_SORTED_CELLS // len(offsets), 1)
        for at in range(0, len(places[0]), size):
            windows = corners[at : at + size, None] + offsets
            ranks = (len(offsets) - holes.ravel()[windows].sum(axis=1)) // 2
            middles = xp.sort(cells[windows], axis=1)[xp.arange(len(windows)), ranks]
            values[tuple(place[at : at + size] for place in places)] = convert(middles, self.dtype)
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class _Diffusion(Masked):
    def _around(self, tile: Array, missing: Array | None, context: Context) -> Array:
        assert isinstance(self.original, op.Diffusion)
        return self.original.apply(tile, context, missing)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Linear(Masked):
    """Its parts come in pairs: one filters the values, and the other the mask."""

    def _around(self, tile: Array, missing: Array | None, context: Context) -> Array:
        xp, values = module_of(tile), tile.astype(self.work)
        if missing is not None:
            values = xp.where(missing, self.work.type(0), values)
        pairs = zip(self.parts[::2], self.parts[1::2], strict=True)
        sums = [self._mended(part.apply(values, context), weigh, values, missing, context) for part, weigh in pairs]
        if isinstance(self.original, op.Magnitude):
            return convert(xp.sqrt(sum(each * each for each in sums)), self.dtype)
        return convert(sums[0], self.dtype)

    def _mended(self, sums: Array, weigh: Operation, values: Array, missing: Array | None, context: Context) -> Array:
        if missing is None:
            return sums
        xp, centres, original = module_of(sums), self._centres(values, context), self.original
        if not isinstance(original, op.Linear) or (gain := original.gain) is None:
            # Differences: a missing neighbour counts as equal to the centre.
            lost = weigh.apply(missing.astype(self.work), context)
            return xp.where(lost == 0, sums, sums + centres * lost)
        # Averages: the valid neighbours share all the weight.
        kept, total = weigh.apply((~missing).astype(self.work), context), self.work.type(gain)
        touched = original.extremum(missing, context, largest=True)
        return xp.where(touched, xp.where(kept > 0, sums / kept, centres) * total, sums)
