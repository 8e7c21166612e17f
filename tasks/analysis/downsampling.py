"""The `downsample` step. It reduces each box of elements to one, and a box at the array's edge may be smaller."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.core.grid import Box, Shape, count
from tilewright.core.values import whole_numbers
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array, DType, convert, extreme, module_of
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters.masking import is_missing, marked
from tilewright.tasks.filters.operations import is_zero
from tilewright.tasks.steps.builtin import Sizes, builtin_step
from tilewright.tasks.steps.checks import per_spatial_axis, require_choice, require_real
from tilewright.tasks.steps.step import ResolvedStep, Setting

Method = Literal["mean", "max", "mode"]

_SINGLE_CELLS = 32  # A float32 mean of so many 16-bit values rounds as the exact one does.


def downsampling(dtype: DType, factors: Shape, method: Method, nodata: float | None) -> "Downsample":
    regrid, halo = Regrid.shrinking(factors), (0,) * len(factors)
    return Downsample(takes=dtype, dtype=dtype, halo=halo, nodata=nodata, regrid=regrid, factors=factors, method=method)


@dataclass(frozen=True, kw_only=True, eq=False)
class Downsample(Operation):
    factors: Shape
    method: Method
    trims: bool = False

    def constant(self, value: Any) -> Any:
        if self.nodata is not None and is_missing(np.asarray(value), self.nodata):
            return self.dtype.type(self.nodata)
        exact = self.method != "mean" or (self.dtype.kind in "biu" and self.dtype.itemsize < 8)
        return value if exact or is_zero(value) else None

    def scratch_bytes(self, given: int, result: int) -> int:
        masks = 0 if self.nodata is None and self.method != "mode" else 6 + self.dtype.itemsize
        return given * (masks + (3 * self.dtype.itemsize if self.method == "mode" else 8)) + 16 * result

    def apply(self, tile: Array, context: Context) -> Array:
        xp = module_of(tile)
        missing = None if self.nodata is None else is_missing(tile, self.nodata)
        if self.method == "mode" and self.dtype.kind == "f":
            missing = xp.isnan(tile) if missing is None else missing
        cells = self._cells(tile) if missing is None else self._folded((~missing).astype(np.int32), xp.add)
        if self.method == "mode":
            values = self._mode(tile if missing is None else xp.where(missing, self._extreme(True), tile), cells)
        elif self.method == "max":
            values = self._folded(
                tile if missing is None else xp.where(missing, self._extreme(False), tile), xp.maximum
            )
        else:
            single = self.dtype.kind in "biu" and self.dtype.itemsize <= 2 and math.prod(self.factors) <= _SINGLE_CELLS
            work = np.dtype(np.float32) if single else np.result_type(np.float64, self.dtype)
            sums = self._folded(tile if missing is None else xp.where(missing, self.dtype.type(0), tile), xp.add, work)
            values = convert(sums / cells.astype(work), self.dtype)
        if missing is None:
            return values
        return marked(values, cells == 0, math.nan if self.nodata is None else self.nodata)

    def _extreme(self, largest: bool) -> Any:
        return extreme(self.dtype, largest=largest)

    def _cells(self, tile: Array) -> Array:
        """How many each box holds."""
        xp, cells = module_of(tile), None
        for axis, (length, factor) in enumerate(zip(tile.shape, self.factors, strict=True)):
            along = np.minimum(length - np.arange(0, length, factor), factor)[: None if length % factor else 1]
            along = along.astype(np.int32).reshape([-1 if other == axis else 1 for other in range(tile.ndim)])
            cells = xp.asarray(along) if cells is None else cells * xp.asarray(along)
        return cells

    def _folded(self, values: Array, combine: Any, dtype: DType | None = None) -> Array:
        """Axis by axis and cell by cell, so that the order of a sum never depends on the tile."""
        for axis, factor in enumerate(self.factors):
            if factor > 1:
                before = (slice(None),) * axis
                total = values[(*before, slice(None, None, factor))].astype(dtype or values.dtype)
                for offset in range(1, min(factor, values.shape[axis])):
                    part = values[(*before, slice(offset, None, factor))]
                    into = total[(*before, slice(part.shape[axis]))]
                    combine(into, part, out=into)
                values = total
        return values

    def _mode(self, tile: Array, cells: Array) -> Array:
        """The smallest of the commonest values. What does not count is as large as can be, and so sorts last."""
        xp, shape = module_of(tile), count(tile.shape, self.factors)
        factors = tuple(map(min, self.factors, tile.shape))
        padded = xp.full(Box.whole(shape).scaled(factors).shape, self._extreme(True), _sortable(self.dtype))
        padded[Box.whole(tile.shape).slices()] = tile
        split = padded.reshape([n for pair in zip(shape, factors, strict=True) for n in pair[: 1 + (pair[1] > 1)]])
        outer = np.cumsum([0, *(1 + (factor > 1) for factor in factors)])[:-1].tolist()
        inner = [axis for axis in range(split.ndim) if axis not in outer]
        ordered = xp.sort(split.transpose(outer + inner).reshape(-1, math.prod(factors)), axis=1)
        ordered, cells = xp.ascontiguousarray(ordered.T), xp.broadcast_to(cells, shape).ravel()
        best, run, longest = ordered[0], xp.ones(len(cells), np.int32), xp.ones(len(cells), np.int32)
        for place in range(1, len(ordered)):
            run = run * (ordered[place] == ordered[place - 1]) + 1
            better = (run > longest) & (cells > place)
            best, longest = xp.where(better, ordered[place], best), xp.where(better, run, longest)
        return best.reshape(shape).astype(self.dtype, copy=False)


def _sortable(dtype: DType) -> DType:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def default_method(array: ArrayDescription) -> Method:
    return "mode" if array.categorical else "mean"


@builtin_step()
def downsample(setting: Setting, factor: Sizes = 2, *, method: Method | None = None) -> ResolvedStep:
    """One cell for each box of factor cells: their mean, max or mode. By default the mode of labels, else the mean."""
    array = setting.array
    method = method or default_method(array)
    require_choice("method", method, Method)
    if method != "mean":
        require_real(array)
    factors = whole_numbers("factor", per_spatial_axis("factor", factor, array, neutral=1), least=1)
    identity = {"parameters": {"factor": list(factors), "method": method}}
    operation = downsampling(array.dtype, factors, method, array.nodata)
    labels = array.categorical and method != "mean"
    result = array.derived(
        array.dtype, regrid=operation.regrid, nodata=array.nodata, categorical=labels, keeps_units=True
    )
    return ResolvedStep(result, (operation,), identity)
