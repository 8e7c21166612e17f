"""Built-in operations on arrays with a no-data value: missing elements stay missing, and count for no neighbour."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.core.grid import Box
from tilewright.tasks.compute.arrays import Array, DType, array_module, convert, extreme_value, integer_range
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters import operations as op
from tilewright.tasks.filters import windows

_SORT_BATCH_ELEMENTS = 1 << 22  # The most elements of a median's windows that are sorted at once.


def is_missing(tile: Array, nodata: float) -> Array:
    """A mask of the elements that are the no-data value or NaN."""
    missing = tile == tile.dtype.type(nodata)
    return missing | (tile != tile) if tile.dtype.kind == "f" else missing


def mark_missing(values: Array, missing: Array, nodata: float | None) -> Array:
    """The values, with `nodata` in place of the missing ones, or 0 if that is None."""
    xp, scalar = array_module(values), values.dtype.type
    mark = scalar(nodata or 0)
    if nodata is not None and values.dtype.kind != "f":
        values = xp.where(values == mark, scalar(nudged(nodata, values.dtype)), values)
    return xp.where(missing, mark, values)


def nudged(nodata: float, dtype: DType) -> int:
    """The neighbour of an integer no-data value. A valid result that would read as missing becomes that."""
    return int(nodata) + (1 if nodata < integer_range(dtype)[1] else -1)


def masked(operation: Operation, nodata: float, output_nodata: float | None) -> "Masked":
    """Wraps an operation so that it leaves out elements that are `nodata`, and marks them with `output_nodata`."""
    parts = operation.parts if isinstance(operation, op.Magnitude) else (operation,)
    wrapper: type[Masked]
    if isinstance(parts[0], op.Linear):
        wrapper = _MaskedLinear
        value_filters = [replace(part, input_dtype=operation.work_dtype, dtype=operation.work_dtype) for part in parts]
        parts = tuple(part for value_filter in value_filters for part in (value_filter, _mask_filter(value_filter)))
    else:
        wrappers = {op.Extremum: _MaskedExtremum, op.Median: _MaskedMedian, op.Diffusion: _MaskedDiffusion}
        wrapper = wrappers.get(type(operation), Masked)
    return wrapper(
        input_dtype=operation.input_dtype,
        dtype=operation.dtype,
        halo=operation.halo,
        mode=operation.mode,
        cval=operation.cval,
        trims_halo=operation.trims_halo,
        nodata=nodata,
        output_nodata=output_nodata,
        original=operation,
        parts=parts,
    )


def _mask_filter(value_filter: Operation) -> Operation:
    """The same linear filter for the mask, which must not be padded with the values' constant."""
    return replace(value_filter, pads_each_pass=False) if isinstance(value_filter, op.Separable) else value_filter


@dataclass(frozen=True, kw_only=True, eq=False)
class Masked(op.Composite):
    """An operation whose result is missing wherever its input is.

    This base class serves an operation that works element by element. Its subclasses also keep missing elements from
    counting as neighbours.
    """

    original: Operation  # The operation that it wraps.
    nodata: float = field()  # Required here, unlike in the base class.
    output_nodata: float | None  # What marks a missing element of the result. None stands for 0.

    @property
    def commutes_with_scaling(self) -> bool:
        return self.original.commutes_with_scaling

    def apply(self, tile: Array, context: Context) -> Array:
        missing = is_missing(tile, self.nodata)
        values = self._apply_to_valid(tile, missing if missing.any() else None, context)
        return mark_missing(values, self._centres(missing, context), self.output_nodata)

    def constant_result(self, value: Any) -> Any:
        if is_missing(np.asarray(value), self.nodata):
            return self.dtype.type(self.output_nodata or 0)
        result = self.original.constant_result(value)
        return None if result == self.output_nodata else result

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return super().scratch_bytes(input_size, result_size) + input_size * (3 + 2 * self.work_dtype.itemsize)

    def _centres(self, tile: Array, context: Context) -> Array:
        """The part of the tile that lies under the result."""
        if context._pad_indices is None:
            growth = tuple(-halo if self.trims_halo else 0 for halo in self.halo)
            return tile[Box.whole(tile.shape).grown(growth).slices()]
        axes = zip(context._pad_indices, self.halo, strict=True)
        return tile[tuple(slice(int(index[halo]), int(index[-1 - halo]) + 1) for index, halo in axes)]

    def _apply_to_valid(self, tile: Array, missing: Array | None, context: Context) -> Array:
        """The result for the valid elements. `missing` is None if the tile has no others.

        An element's result must not depend on whether elements beyond its window are missing.
        """
        return self.parts[0].apply(tile, context)


@dataclass(frozen=True, kw_only=True, eq=False)
class _MaskedExtremum(Masked):
    """Replaces missing elements by a value that never wins."""

    def _apply_to_valid(self, tile: Array, missing: Array | None, context: Context) -> Array:
        assert isinstance(self.original, op.Extremum)
        if missing is not None:
            tile = array_module(tile).where(
                missing, extreme_value(self.input_dtype, largest=not self.original.largest), tile
            )
        return self.parts[0].apply(tile, context)


@dataclass(frozen=True, kw_only=True, eq=False)
class _MaskedMedian(Masked):
    """Takes the ordinary median, and then sorts again only the windows that hold a missing element."""

    def _apply_to_valid(self, tile: Array, missing: Array | None, context: Context) -> Array:
        xp = array_module(tile)
        median = self.original
        assert isinstance(median, op.Median)
        if median.is_large:
            return median.apply(tile, context, missing)
        values = self.parts[0].apply(tile, context)
        if missing is None:
            return values
        holes = xp.ascontiguousarray(median.crop_to_windows(missing))
        # Missing elements become as large as can be, so that they sort last.
        elements = xp.where(holes, extreme_value(self.input_dtype, largest=True), median.crop_to_windows(tile)).ravel()
        if elements.dtype == np.float16:
            elements = elements.astype(np.float32)
        # The results to redo: those whose window has a hole, but whose centre is valid.
        places = xp.nonzero(windows.extremum(holes, median.window, largest=True) & ~self._centres(missing, context))
        # A window's flat indices are that of its corner plus the offsets.
        strides = [math.prod(holes.shape[axis + 1 :]) for axis in range(holes.ndim)]
        corners: Array = sum(place * stride for place, stride in zip(places, strides, strict=True))
        offsets = xp.asarray(np.array(list(np.ndindex(median.window))) @ strides)
        values = values.copy()
        batch_length = max(_SORT_BATCH_ELEMENTS // len(offsets), 1)
        for start in range(0, len(places[0]), batch_length):
            batch = slice(start, start + batch_length)
            window_indices = corners[batch, None] + offsets
            ranks = (len(offsets) - holes.ravel()[window_indices].sum(axis=1)) // 2
            medians = xp.sort(elements[window_indices], axis=1)[xp.arange(len(window_indices)), ranks]
            values[tuple(place[batch] for place in places)] = convert(medians, self.dtype)
        return values


@dataclass(frozen=True, kw_only=True, eq=False)
class _MaskedDiffusion(Masked):
    """Lets nothing flow to or from a missing element."""

    def _apply_to_valid(self, tile: Array, missing: Array | None, context: Context) -> Array:
        assert isinstance(self.original, op.Diffusion)
        return self.original.apply(tile, context, missing)


@dataclass(frozen=True, kw_only=True, eq=False)
class _MaskedLinear(Masked):
    """Filters with zeros for the missing elements, and then corrects for the weight that those had.

    Its parts come in pairs: one filters the values, and the other the mask.
    """

    def _apply_to_valid(self, tile: Array, missing: Array | None, context: Context) -> Array:
        xp = array_module(tile)
        values = tile.astype(self.work_dtype)
        if missing is not None:
            values = xp.where(missing, self.work_dtype.type(0), values)
        results = [
            self._corrected(value_filter.apply(values, context), mask_filter, values, missing, context)
            for value_filter, mask_filter in zip(self.parts[::2], self.parts[1::2], strict=True)
        ]
        if isinstance(self.original, op.Magnitude):
            return convert(xp.sqrt(sum(result * result for result in results)), self.dtype)
        return convert(results[0], self.dtype)

    def _corrected(
        self, sums: Array, mask_filter: Operation, values: Array, missing: Array | None, context: Context
    ) -> Array:
        """Corrects the weighted sums of `values` wherever a window holds a missing element."""
        if missing is None:
            return sums
        xp = array_module(sums)
        centres = self._centres(values, context)
        original = self.original
        if not isinstance(original, op.Linear) or (gain := original.gain) is None:
            # Differences: a missing neighbour counts as equal to the centre.
            missing_weight = mask_filter.apply(missing.astype(self.work_dtype), context)
            return xp.where(missing_weight == 0, sums, sums + centres * missing_weight)
        # Averages: the valid neighbours share all the weight.
        valid_weight = mask_filter.apply((~missing).astype(self.work_dtype), context)
        total_weight = self.work_dtype.type(gain)
        has_missing = original.extremum(missing, context, largest=True)
        return xp.where(has_missing, xp.where(valid_weight > 0, sums / valid_weight, centres) * total_weight, sums)
