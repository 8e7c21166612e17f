"""The `reduce` step. It combines neighbours in pairs, level by level, so only an element's index decides the order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.core.grid import Shape
from tilewright.core.validation import whole_number
from tilewright.storage.arrays.metadata import AxisNames
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array, DType, array_module, slice_along, work_dtype_for
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Folding, Operation
from tilewright.tasks.filters.masking import is_missing
from tilewright.tasks.filters.operations import is_positive_zero
from tilewright.tasks.steps.builtin import AxisList, builtin_step
from tilewright.tasks.steps.checks import axis_indices, require_choice, require_real
from tilewright.tasks.steps.step import ResolvedStep, StepInput

ReduceMethod = Literal["mean", "sum", "min", "max", "std", "count"]
Partials = Sequence[Array]  # Arrays of one shape, that together stand for the elements which were combined so far.
_CF_METHODS = {"mean": "mean", "min": "minimum", "max": "maximum"}  # The methods whose results keep their attributes.


@dataclass(frozen=True)
class _Accumulator:
    """The arithmetic of a method. Partials that stand for no valid element are all zero, and so are not stored."""

    nodata: float | None  # That of the values.
    dtype: DType  # That of the values.
    length: int  # How many elements each element of the result stands for.

    @property
    def partial_dtype(self) -> DType:
        """The type in which partials are stored."""
        return np.dtype(np.float64)

    @property
    def partial_count(self) -> int:
        """The number of arrays in its partials. Valid elements are counted only if some may be missing."""
        return 1 if self.nodata is None else 2

    def begin(self, values: Array) -> Partials:
        """The partials of single elements."""
        if self.nodata is None:
            return [values]
        missing = is_missing(values, self.nodata)
        return [array_module(values).where(missing, self.dtype.type(0), values), ~missing]

    def merge(self, a: Partials, b: Partials) -> Partials:
        """The partials of two neighbours together."""
        total = array_module(a[0]).add(a[0], b[0], dtype=np.float64)
        return [total, *map(_add_counts, a[1:], b[1:])]

    def finish(self, partials: Partials) -> Array:
        """The result, in any type."""
        raise NotImplementedError

    def marked(self, values: Array, counts: Array) -> Array:
        """Floating values, with NaN where no valid element went into them."""
        return array_module(values).where(counts > 0, values, math.nan)


def _add_counts(a: Array, b: Array) -> Array:
    return array_module(a).add(a, b, dtype=np.result_type(a.dtype, np.int32))


class _Sum(_Accumulator):
    def finish(self, partials: Partials) -> Array:
        total = partials[0].astype(np.float64, copy=False)
        return total if self.nodata is None else self.marked(total, partials[1])


class _Mean(_Accumulator):
    def finish(self, partials: Partials) -> Array:
        total = partials[0].astype(np.float64, copy=False)
        return total / self.length if self.nodata is None else self.marked(total / partials[1], partials[1])


class _Count(_Accumulator):
    @property
    def partial_count(self) -> int:
        return 1

    def begin(self, values: Array) -> Partials:
        xp = array_module(values)
        return [xp.ones(values.shape, bool) if self.nodata is None else ~is_missing(values, self.nodata)]

    def merge(self, a: Partials, b: Partials) -> Partials:
        return [_add_counts(a[0], b[0])]

    def finish(self, partials: Partials) -> Array:
        return partials[0]


@dataclass(frozen=True)
class _Deviation(_Accumulator):
    """Its partials are a mean, a count and the squared deviations from that mean, which a large mean cannot swamp."""

    ddof: int

    @property
    def partial_count(self) -> int:
        return 3

    def begin(self, values: Array) -> Partials:
        xp = array_module(values)
        mean, valid = (*super().begin(values), xp.broadcast_to(xp.ones((), bool), values.shape))[:2]
        return [mean, valid, xp.broadcast_to(xp.zeros((), np.float64), values.shape)]

    def merge(self, a: Partials, b: Partials) -> Partials:
        xp = array_module(a[0])
        count = _add_counts(a[1], b[1])
        difference = xp.subtract(b[0], a[0], dtype=np.float64)
        shift = difference * (b[1] / xp.maximum(count, 1).astype(np.float64))
        return [a[0] + shift, count, a[2] + b[2] + difference * a[1] * shift]

    def finish(self, partials: Partials) -> Array:
        mean, count, squares = partials
        xp, freedom = array_module(mean), count.astype(np.float64) - self.ddof
        return self.marked(xp.sqrt(squares / freedom), freedom * xp.isfinite(mean))


@dataclass(frozen=True)
class _Extreme(_Accumulator):
    """Its partials keep the values' own type, so it is exact in 64-bit integers too."""

    largest: bool

    @property
    def partial_dtype(self) -> DType:
        return self.dtype

    def merge(self, a: Partials, b: Partials) -> Partials:
        xp = array_module(a[0])
        pick = xp.maximum if self.largest else xp.minimum
        if self.nodata is None:
            return [pick(a[0], b[0])]
        in_a, in_b = a[1].astype(bool, copy=False), b[1].astype(bool, copy=False)
        return [xp.where(in_a, xp.where(in_b, pick(a[0], b[0]), a[0]), b[0]), in_a | in_b]

    def finish(self, partials: Partials) -> Array:
        if self.nodata is None:
            return partials[0]
        return array_module(partials[0]).where(partials[1] != 0, partials[0], self.dtype.type(self.nodata))


@dataclass(frozen=True, kw_only=True, eq=False)
class Reduce(Folding):
    """Folds axes whole, or by `factors` into partials. It is given values, or the partials of an earlier pass."""

    accumulator: _Accumulator
    takes_partials: bool = False  # Its input has a leading axis, along which the partials lie.
    trims_halo: bool = False

    @property
    def commutes_with_scaling(self) -> bool:
        return isinstance(self.accumulator, _Extreme)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        per_element = 48 if isinstance(self.accumulator, _Deviation) else 16
        return input_size * (self.input_dtype.itemsize + per_element) + 24 * result_size

    def constant_result(self, value: Any) -> Any:
        accumulator, zero = self.accumulator, self.dtype.type(0)
        if accumulator.nodata is None:
            return zero if is_positive_zero(value) and isinstance(accumulator, _Sum | _Mean | _Extreme) else None
        is_gap = is_positive_zero(value) if self.takes_partials else is_missing(np.asarray(value), accumulator.nodata)
        if not is_gap:
            return None
        if self.factors or isinstance(accumulator, _Count):
            return zero
        return self.dtype.type(accumulator.nodata if isinstance(accumulator, _Extreme) else math.nan)

    def apply(self, tile: Array, context: Context) -> Array:
        xp = array_module(tile)
        partials = list(tile) if self.takes_partials else self.accumulator.begin(tile)
        for axis, factor in zip(self._data_axes, self.factors or (math.inf,) * len(self.folded_axes), strict=True):
            while factor > 1 and partials[0].shape[axis] > 1:
                partials, factor = self._halved(partials, axis), factor / 2
        if self.factors:
            return xp.stack([partial.astype(self.dtype, copy=False) for partial in partials])
        return self.accumulator.finish(partials).astype(self.dtype).squeeze(self._data_axes)

    @property
    def _data_axes(self) -> tuple[int, ...]:
        """The folded axes, counted without that of the partials."""
        return tuple(axis - self.takes_partials for axis in self.folded_axes)

    def _halved(self, partials: Partials, axis: int) -> Partials:
        """Merges each pair of neighbours along an axis. An element that is left over goes on as it is."""
        length, leading = partials[0].shape[axis], (slice(None),) * axis
        evens, odds = ([each[(*leading, slice(first, length // 2 * 2, 2))] for each in partials] for first in (0, 1))
        merged = self.accumulator.merge(evens, odds)
        if length % 2 == 0:
            return merged
        return [
            array_module(pairs).concatenate([pairs, each[slice_along(axis, -1, None)].astype(pairs.dtype)], axis)
            for pairs, each in zip(merged, partials, strict=True)
        ]

    def split(self, factors: Shape) -> tuple[Operation, Folding]:
        assert self.regrid
        rank, dtype = self.regrid.rank, self.accumulator.partial_dtype
        scales = dict(zip(self.folded_axes, (Fraction(1, factor) for factor in factors), strict=True))
        data_axes = (Axis(axis, scales.get(axis, Fraction(1))) for axis in range(self.takes_partials, rank))
        to_partials = Regrid(rank, (Axis(None, length=self.accumulator.partial_count, name="partial"), *data_axes))
        folded_axes = tuple(axis + 1 for axis in self._data_axes)
        rank = len(to_partials.axes)
        rest = replace(
            self,
            input_dtype=dtype,
            halo=(0,) * rank,
            regrid=_without(rank, (0, *folded_axes)),
            folded_axes=folded_axes,
            shape_dependent_axes=folded_axes,  # A mean divides by their lengths.
            takes_partials=True,
        )
        return replace(self, dtype=dtype, regrid=to_partials, factors=factors), rest


def _without(rank: int, dropped: Sequence[int]) -> Regrid:
    return Regrid.permuting(rank, [axis for axis in range(rank) if axis not in dropped])


def _for_variable(values: dict[str, Any], given_for: ArrayDescription, axes: AxisNames) -> dict[str, Any]:
    """The parameters with just those of the axes that a variable has, if it has any."""
    given = values["axis"] if isinstance(values["axis"], tuple | list) else [values["axis"]]
    names = [axis if isinstance(axis, str) else given_for.axes[axis] for axis in given]
    return values | {"axis": tuple(name for name in names if name in axes) or tuple(names)}


@builtin_step(reads_lengths=True, for_variable=_for_variable)
def reduce(step_input: StepInput, axis: AxisList, method: ReduceMethod = "mean", *, ddof: int = 0) -> ResolvedStep:
    """The mean, sum, min, max, std or count along axes of any length, which go. Missing pixels are left out.

    axis: the axis to reduce along, or several, by name or position, as in time or z,y. One must remain.
    method: what to make of the valid pixels along those axes. std is their standard deviation.
    ddof: what method=std subtracts from the count before dividing by it. 1 gives the sample's deviation.

    A mean or std is float32 if that holds every value of the input's type, and otherwise float64. So is a sum of
    floats, and one of integers is float64. All three are NaN where no pixel is valid, as with xarray's min_count=1. A
    min or max keeps the input's type, packing and labels. A count is int64, and is 0 where no pixel is valid.
    """
    array = step_input.array
    require_choice("method", method, ReduceMethod)
    require_real(array)
    axes = tuple(sorted(axis_indices("axis", axis, array), reverse=True))
    if len(axes) == len(array.shape):
        raise MissingAxisError("it would leave no axis. For a summary of a whole array, see `tilewright stats`.")
    if whole_number("ddof", ddof, least=0) and method != "std":
        raise RefusedError("ddof is for method=std.")
    regrid = _without(len(array.shape), axes)
    common = array.nodata, array.dtype, math.prod(array.shape[axis] for axis in axes)
    accumulators = {
        "mean": _Mean(*common),
        "sum": _Sum(*common),
        "min": _Extreme(*common, largest=False),
        "max": _Extreme(*common, largest=True),
        "std": _Deviation(*common, ddof=int(ddof)),
        "count": _Count(*common),
    }
    result = _result_of(array, method, regrid)
    if method in _CF_METHODS:
        names = "".join(f"{array.axes[axis] or f'dim_{axis}'}: " for axis in sorted(axes))
        result = replace(result, cell_methods=(*array.cell_methods, names + _CF_METHODS[method]))
    operation = Reduce(
        input_dtype=array.dtype,
        dtype=result.dtype,
        halo=(0,) * len(array.shape),
        regrid=regrid,
        folded_axes=axes,
        accumulator=accumulators[method],
    )
    identity = {"parameters": {"axis": sorted(axes), "method": method, "ddof": int(ddof)}}
    return ResolvedStep(result, (operation,), identity, repacks=method in ("min", "max"))


def _result_of(array: ArrayDescription, method: ReduceMethod, regrid: Regrid) -> ArrayDescription:
    """The description of the result. An extreme is one of the input's values, and all else is a new quantity."""
    if method in ("min", "max"):
        kept: dict[str, Any] = {"nodata": array.nodata, "categorical": array.categorical, "binary": array.binary}
        return array.derived(array.dtype, regrid=regrid, keeps_units=True, picks_values=True, **kept)
    dtype = work_dtype_for(array.dtype)
    if method == "count":
        dtype = np.dtype(np.int64)
    elif method == "sum" and array.dtype.kind != "f":
        dtype = np.dtype(np.float64)
    nodata = None if array.nodata is None or method == "count" else math.nan
    result = array.derived(dtype, regrid=regrid, nodata=nodata, keeps_units=method == "mean")
    return replace(result, source_nodata=array.source_nodata and array.nodata is None)
