"""The `downsample` step. It reduces each box of elements to one, and a box at the array's edge may be smaller."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.core.validation import whole_numbers
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array, DType, array_module, convert, extreme_value, on_gpu
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters.masking import is_missing, mark_missing
from tilewright.tasks.filters.operations import is_positive_zero
from tilewright.tasks.steps.builtin import Sizes, builtin_step
from tilewright.tasks.steps.checks import per_spatial_axis, require_choice, require_real
from tilewright.tasks.steps.step import ResolvedStep, StepInput

DownsampleMethod = Literal["mean", "max", "mode"]

_MAX_FLOAT32_BOX = 32  # A float32 mean of so many 16-bit values rounds as the exact one does.
_MAX_TALLIED_BOX = 64  # The work for a mode by tallies grows with the square of a box's size.


def downsampling(dtype: DType, factors: Shape, method: DownsampleMethod, nodata: float | None) -> "Downsample":
    """The operation that shrinks an array of `dtype` by these factors."""
    return Downsample(
        input_dtype=dtype,
        dtype=dtype,
        halo=(0,) * len(factors),
        nodata=nodata,
        regrid=Regrid.shrinking(factors),
        factors=factors,
        method=method,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Downsample(Operation):
    """Reduces each box of the shape `factors` to its mean, maximum or mode. Missing elements do not count."""

    factors: Shape
    method: DownsampleMethod
    trims_halo: bool = False

    @property
    def commutes_with_scaling(self) -> bool:
        return True

    def constant_result(self, value: Any) -> Any:
        if self.nodata is not None and is_missing(np.asarray(value), self.nodata):
            return self.dtype.type(self.nodata)
        exact = self.method != "mean" or (self.dtype.kind in "biu" and self.dtype.itemsize < 8)
        return value if exact or is_positive_zero(value) else None

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        mask_bytes = 0 if self.nodata is None and self.method != "mode" else 6 + self.dtype.itemsize
        work_bytes = 3 * self.dtype.itemsize if self.method == "mode" else 8
        return input_size * (mask_bytes + work_bytes) + 16 * result_size

    def apply(self, tile: Array, context: Context) -> Array:
        xp = array_module(tile)
        missing = None
        if self.nodata is not None:
            missing = is_missing(tile, self.nodata)
        elif self.method == "mode" and self.dtype.kind == "f":
            missing = xp.isnan(tile)

        def filled(value: Any) -> Array:
            """The tile, with this value for each missing element."""
            return tile if missing is None else xp.where(missing, value, tile)

        # The valid elements in each box.
        counts = self._box_sizes(tile) if missing is None else self._reduce_boxes((~missing).astype(np.int32), xp.add)
        if self.method == "mode":
            values = self._mode(filled(extreme_value(self.dtype, largest=True)), counts)
        elif self.method == "max":
            values = self._reduce_boxes(filled(extreme_value(self.dtype, largest=False)), xp.maximum)
        else:
            sum_type = self._sum_type
            sums = self._reduce_boxes(filled(self.dtype.type(0)), xp.add, sum_type)
            values = convert(sums / counts.astype(sum_type), self.dtype)
        if missing is None:
            return values
        return mark_missing(values, counts == 0, math.nan if self.nodata is None else self.nodata)

    @property
    def _sum_type(self) -> DType:
        """The type in which a mean is computed."""
        is_narrow_integer = self.dtype.kind in "biu" and self.dtype.itemsize <= 2
        if is_narrow_integer and math.prod(self.factors) <= _MAX_FLOAT32_BOX:
            return np.dtype(np.float32)
        return np.result_type(np.float64, self.dtype)

    def _box_sizes(self, tile: Array) -> Array:
        """The number of elements in each box, as an array that broadcasts to the result's shape."""
        xp = array_module(tile)
        sizes = xp.ones((1,) * tile.ndim, np.int32)
        for axis, (length, factor) in enumerate(zip(tile.shape, self.factors, strict=True)):
            if length % factor:
                sides = xp.minimum(length - xp.arange(0, length, factor), factor).astype(np.int32)
                sizes = sizes * sides.reshape([-1 if other == axis else 1 for other in range(tile.ndim)])
            else:
                sizes *= factor
        return sizes

    def _reduce_boxes(self, values: Array, combine: Any, dtype: DType | None = None) -> Array:
        """Reduces each box by the ufunc `combine`.

        It goes axis by axis and element by element, so that the order of a sum never depends on the tile.
        """
        for axis, factor in enumerate(self.factors):
            if factor > 1:
                leading = (slice(None),) * axis
                total = values[(*leading, slice(None, None, factor))].astype(dtype or values.dtype)
                for offset in range(1, min(factor, values.shape[axis])):
                    part = values[(*leading, slice(offset, None, factor))]
                    into = total[(*leading, slice(part.shape[axis]))]
                    combine(into, part, out=into)
                values = total
        return values

    def _mode(self, tile: Array, counts: Array) -> Array:
        """The smallest of the commonest values in each box, among its `counts` valid elements.

        Elements that do not count must be as large as can be, so that they sort last.
        """
        xp = array_module(tile)
        shape = count_chunks(tile.shape, self.factors)
        factors = tuple(map(min, self.factors, tile.shape))
        largest = extreme_value(self.dtype, largest=True)
        padded = xp.full(Box.whole(shape).scaled(factors).shape, largest, _sortable(self.dtype))
        padded[Box.whole(tile.shape).slices()] = tile

        # Split each axis that shrinks in two: an outer one that picks the box, and an inner one within the box.
        split_shape: list[int] = []
        outer_axes, inner_axes = [], []
        for length, factor in zip(shape, factors, strict=True):
            outer_axes.append(len(split_shape))
            split_shape.append(length)
            if factor > 1:
                inner_axes.append(len(split_shape))
                split_shape.append(factor)
        boxes = padded.reshape(split_shape).transpose(outer_axes + inner_axes).reshape(-1, math.prod(factors))
        counts = xp.broadcast_to(counts, shape).ravel()
        if on_gpu(tile) and boxes.shape[1] <= _MAX_TALLIED_BOX:
            best = _tallying_kernel()(boxes.ravel(), boxes.shape[1], padded.dtype.type(largest), counts)
        else:
            best = _mode_by_sorting(boxes, counts)
        return best.reshape(shape).astype(self.dtype, copy=False)


def _mode_by_sorting(boxes: Array, counts: Array) -> Array:
    """The first of the longest runs of equal values in each sorted row, within its first `counts`."""
    xp = array_module(boxes)
    ordered = xp.ascontiguousarray(xp.sort(boxes, axis=1).T)  # A column for each box.
    best = ordered[0]
    run, longest = xp.ones(len(counts), np.int32), xp.ones(len(counts), np.int32)
    for rank in range(1, len(ordered)):
        run = run * (ordered[rank] == ordered[rank - 1]) + 1
        better = (run > longest) & (counts > rank)
        best, longest = xp.where(better, ordered[rank], best), xp.where(better, run, longest)
    return best


@functools.cache
def _tallying_kernel() -> Any:
    """A kernel that finds the same by comparing each pair in a box, since a GPU sorts short rows slowly."""
    import cupy

    body = """
        const ptrdiff_t first = i * length, stop = first + length;
        int longest = 0;
        T mode = largest;
        for (ptrdiff_t own = first; own < stop; own++) {
            const T value = boxes[own];
            int tally = value == largest ? count - length : 0;  // Less the elements that do not count.
            for (ptrdiff_t other = first; other < stop; other++) tally += boxes[other] == value;
            if (tally > longest || (tally == longest && value < mode)) longest = tally, mode = value;
        }
        best = mode;
    """
    return cupy.ElementwiseKernel("raw T boxes, int64 length, T largest, int32 count", "T best", body, "tally_boxes")


def _sortable(dtype: DType) -> DType:
    """The type in which values of `dtype` are sorted."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def default_method(array: ArrayDescription) -> DownsampleMethod:
    """The mode for labels and other categories, which must not be averaged, and otherwise the mean."""
    return "mode" if array.categorical or array.flags else "mean"


@builtin_step()
def downsample(step_input: StepInput, factor: Sizes = 2, *, method: DownsampleMethod | None = None) -> ResolvedStep:
    """One pixel for each box of factor pixels: their mean, max or mode. By default the mode of labels, else the mean.

    factor: how many pixels along an axis become one. One number is for every axis of space. Or give one for each axis,
        or by name, as in y:2,x:2.
    method: what stands for each box. The mode is its most frequent value.

    A box at a ragged edge holds just the pixels that there are. A mean of integers is rounded half to even, and of
    several modes the smallest is taken.
    """
    array = step_input.array
    method = method or default_method(array)
    require_choice("method", method, DownsampleMethod)
    if method != "mean":
        require_real(array)
    factors = whole_numbers("factor", per_spatial_axis("factor", factor, array, neutral=1), least=1)
    identity = {"parameters": {"factor": list(factors), "method": method}}
    operation = downsampling(array.dtype, factors, method, array.nodata)
    picks_values = method != "mean"
    result = array.derived(
        array.dtype,
        regrid=operation.regrid,
        nodata=array.nodata,
        categorical=array.categorical and picks_values,
        keeps_units=True,
        picks_values=picks_values,
    )
    return ResolvedStep(result, (operation,), identity)
