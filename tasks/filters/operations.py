"""The operations that steps are made of, each resolved for one array."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array, array_module, convert, integer_range, slice_along
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.compute.padding import Indices
from tilewright.tasks.filters import windows
from tilewright.tasks.filters.large_median import large_median
from tilewright.tasks.filters.windows import Weights

_LARGEST_SORTED_WINDOW = 1 << 12  # The median of a larger one is found by counting.


@dataclass(frozen=True, kw_only=True, eq=False)
class Composite(Operation):
    """An operation that is computed from other operations on the same tile."""

    parts: tuple[Operation, ...]  # A device may replace each part by a fused one.

    @property
    def pads_itself(self) -> bool:
        return all(part.pads_itself for part in self.parts)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        largest_part = max(part.scratch_bytes(input_size, result_size) for part in self.parts)
        return largest_part + 3 * result_size * self.work_dtype.itemsize


@dataclass(frozen=True, kw_only=True, eq=False)
class Pointwise(Operation):
    """An operation that works element by element, and needs no context."""

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return 2 * input_size * self.work_dtype.itemsize

    def constant_result(self, value: Any) -> Any:
        with np.errstate(all="ignore"):
            return self.apply(np.full(1, value), None)[0]

    def apply(self, tile: Array, context: Context | None) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class Cast(Pointwise):
    """Converts to `dtype`, with rounding and clipping."""

    @property
    def commutes_with_scaling(self) -> bool:
        return self.dtype == self.input_dtype

    def apply(self, tile: Array, context: Context | None) -> Array:
        return convert(tile, self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rescale(Pointwise):
    """Maps x to (x - origin) * scale + offset, clipped to `bounds`."""

    origin: float
    scale: float
    offset: float
    bounds: tuple[float, float] | None

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return 2 * input_size * np.result_type(np.float64, self.input_dtype).itemsize

    def apply(self, tile: Array, context: Context | None) -> Array:
        values = tile.astype(np.result_type(np.float64, self.input_dtype))
        values -= self.origin
        values *= self.scale
        values += self.offset
        if self.bounds:
            values = array_module(tile).clip(values, *self.bounds, out=values)
        return convert(values, self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Threshold(Pointwise):
    """Gives 1 where an element is above `level`, and 0 elsewhere."""

    level: float

    @property
    def floor(self) -> Any:
        """The largest value of the input's type that is not above the level, or None if all are."""
        if self.input_dtype.kind == "f":
            with np.errstate(over="ignore"):
                nearest = self.input_dtype.type(self.level)
            return nearest if float(nearest) <= self.level else np.nextafter(nearest, self.input_dtype.type(-np.inf))
        low, high = integer_range(self.input_dtype)
        return None if self.level < low else self.input_dtype.type(math.floor(min(self.level, high)))

    def apply(self, tile: Array, context: Context | None) -> Array:
        floor = self.floor
        if floor is None:
            return array_module(tile).ones(tile.shape, self.dtype)
        return (tile > floor).astype(self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Windowed(Operation):
    """An operation whose result at each element comes from a window around it.

    An even window reaches further back than forward, or the other way round if `flipped`.
    """

    window: Shape
    flipped: bool = False

    @property
    def commutes_with_scaling(self) -> bool:
        return self.mode != "constant"

    def crop_to_windows(self, tile: Array) -> Array:
        """The part of a padded tile that the windows cover."""
        return tile[self._covered_slices]

    def crop_indices(self, indices: Indices) -> Indices:
        """The part of the indices that pad a tile which the windows cover."""
        return tuple(index[part] for index, part in zip(indices, self._covered_slices, strict=True))

    @property
    def _covered_slices(self) -> tuple[slice, ...]:
        # The halo is the same on both sides, so an even window leaves one element of it unused.
        cut = slice(1, None) if self.flipped else slice(None, -1)
        return tuple(slice(None) if size % 2 else cut for size in self.window)

    def extremum(self, tile: Array, context: Context, *, largest: bool) -> Array:
        """The largest or the smallest value in each window."""
        if context._pad_indices is None:
            return windows.extremum(self.crop_to_windows(tile), self.window, largest=largest)
        return windows.extremum_unpadded(tile, self.crop_indices(context._pad_indices), self.window, largest=largest)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return 2 * input_size * self.input_dtype.itemsize + 2 * result_size * self.work_dtype.itemsize

    def constant_result(self, value: Any) -> Any:
        return convert(np.full(1, value), self.dtype)[0]


@dataclass(frozen=True, kw_only=True, eq=False)
class Linear(Windowed):
    """A filter that takes a weighted sum over each window."""

    @property
    def gain(self) -> float | None:
        """The sum of the weights, or None if some are negative."""
        raise NotImplementedError

    @property
    def commutes_with_scaling(self) -> bool:
        return super().commutes_with_scaling and math.isclose(self.gain or 0, 1)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return (2 * input_size + 2 * result_size) * self.work_dtype.itemsize

    def constant_result(self, value: Any) -> Any:
        return super().constant_result(value) if is_positive_zero(value) else None


def is_positive_zero(value: Any) -> bool:
    """Whether a NumPy scalar has no bit set. So -0.0 does not count."""
    return not any(value.tobytes())


def _gain(weights: Weights) -> float | None:
    return float(weights.sum()) if weights.min() >= 0 else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Separable(Linear):
    """A linear filter that takes one pass along each axis, such as a Gaussian."""

    weights: tuple[Weights | None, ...]  # The weights along each axis, or None for one that is not filtered.
    # SciPy pads with cval before each pass. That differs from padding once if weights do not sum to 1.
    pads_each_pass: bool = False

    @property
    def gain(self) -> float | None:
        gains = [_gain(weights) for weights in self.weights if weights is not None]
        return None if None in gains else math.prod(gain or 0 for gain in gains)

    def constant_result(self, value: Any) -> Any:
        # Rounding restores an integer that was averaged, unless the sums' errors could reach a half.
        integers = self.input_dtype.kind in "iu" and self.dtype.kind in "iu"
        averages_integers = integers and abs((self.gain or 0) - 1) < 1e-12
        if averages_integers and abs(int(value)) * sum(self.window) * np.finfo(self.work_dtype).eps < 0.4:
            return Windowed.constant_result(self, value)
        return super().constant_result(value)

    @property
    def pads_itself(self) -> bool:
        return True

    def apply(self, tile: Array, context: Context) -> Array:
        if context._pad_indices is not None:
            return self._unpadded_passes(context, tile, self.crop_indices(context._pad_indices))
        values = self.crop_to_windows(tile).astype(self.work_dtype)
        if self.pads_each_pass:
            return self._passes(context, values)
        return windows.apply_by_slabs(functools.partial(self._passes, context), values, self.window, self.dtype)

    def _passes(self, context: Context, values: Array) -> Array:
        """Filters padded values along each axis in turn."""
        for axis, weights in enumerate(self.weights):
            if weights is not None:
                values = self._pass(context, axis, weights, axis, values)
        return convert(values, self.dtype)

    def _unpadded_passes(self, context: Context, values: Array, indices: Indices) -> Array:
        """Pads each axis just before its pass. The sums, and so the bits, are those of `_passes`."""
        for axis, weights in enumerate(self.weights):
            if weights is not None:
                one_pass = functools.partial(self._pass, context, axis, weights, 0)
                values = windows.apply_by_lines(one_pass, values, axis, indices[axis], len(weights), self.work_dtype)
        return convert(values, self.dtype)

    def _pass(self, context: Context, axis: int, weights: Weights, place: int, values: Array) -> Array:
        """Filters along the array's `axis`, which is at `place` among the axes of `values`."""
        if self.pads_each_pass:
            origin = context.origin[axis]
            values[slice_along(place, None, max(-origin, 0))] = self.cval
            values[slice_along(place, context.shape[axis] - origin, None)] = self.cval
        return windows.correlate_axis(values, weights, place)


@dataclass(frozen=True, kw_only=True, eq=False)
class Magnitude(Composite):
    """The root of the sum of the squares of its parts' results."""

    def constant_result(self, value: Any) -> Any:
        return self.dtype.type(0) if is_positive_zero(value) else None

    def apply(self, tile: Array, context: Context) -> Array:
        total = 0
        for part in self.parts:
            values = part.apply(tile, context)
            total = total + values * values
        return convert(array_module(tile).sqrt(total), self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Correlation(Linear):
    """A linear filter with a weight for each element of its window."""

    weights: Weights

    @property
    def gain(self) -> float | None:
        return _gain(self.weights)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return super().scratch_bytes(input_size, result_size) + 96 * self.weights.size  # For grouping the weights.

    def apply(self, tile: Array, context: Context) -> Array:
        return convert(windows.correlate(self.crop_to_windows(tile).astype(self.work_dtype), self.weights), self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Extremum(Windowed):
    """A maximum filter if `largest`, and otherwise a minimum filter."""

    largest: bool

    @property
    def pads_itself(self) -> bool:
        return True

    def apply(self, tile: Array, context: Context) -> Array:
        return convert(self.extremum(tile, context, largest=self.largest), self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Median(Windowed):
    """A median filter. Of an even number of values it takes the upper median."""

    @property
    def is_large(self) -> bool:
        """Whether its window is too large to sort, so that the median is found by counting."""
        return math.prod(self.window) > _LARGEST_SORTED_WINDOW

    @property
    def pads_itself(self) -> bool:
        return self.is_large

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return super().scratch_bytes(input_size, result_size) + (64 * input_size if self.is_large else 0)

    def apply(self, tile: Array, context: Context, missing: Array | None = None) -> Array:
        """Filters a tile. Only a large window takes `missing`, which it leaves out of the ranking."""
        if not self.is_large:
            return convert(windows.median(self.crop_to_windows(tile), self.window), self.dtype)
        # A tile that is padded already takes each of its own indices once.
        indices = self.crop_indices(context._pad_indices or tuple(map(np.arange, tile.shape)))
        return convert(large_median(tile, indices, self.window, missing), self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Diffusion(Operation):
    """Perona and Malik's diffusion, with their rational conductance and no flux across the array's edge."""

    iterations: int
    kappa: float  # The difference between neighbours at which the conductance falls to a half.
    rate: float  # The time step of one iteration.
    trims_halo: bool = False

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        return 9 * input_size * self.work_dtype.itemsize

    def constant_result(self, value: Any) -> Any:
        return self.dtype.type(0) if is_positive_zero(value) else None

    def apply(self, tile: Array, context: Context, missing: Array | None = None) -> Array:
        """Runs the iterations on a tile. Nothing flows to or from a missing element."""

        def step(values: Array) -> Array:
            result = values.copy()
            for axis in np.flatnonzero(self.halo).tolist():
                before, after = slice_along(axis, None, -1), slice_along(axis, 1, None)
                difference = values[after] - values[before]
                ratio = difference / self.kappa
                flux = self.rate * difference / (1 + ratio * ratio)
                if missing is not None:
                    flux[missing[before] | missing[after]] = 0
                result[before] += flux
                result[after] -= flux
            return result

        return convert(context.iterate(step, tile.astype(self.work_dtype), self.iterations), self.dtype)
