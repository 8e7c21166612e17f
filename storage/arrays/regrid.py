"""How a result's axes relate to its input's, and what that does to the input's layout."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout

T = TypeVar("T")

TRANSFORM = "spatial:transform"  # The attribute that holds a raster's affine transform, as six numbers.
# Attributes that hold only on the source's grid. They count pixels, in an order of axes that they do not state.
RASTER_ATTRIBUTES = (
    "transform",
    "GeoTransform",
    "proj:transform",
    "proj:shape",
    "spatial:shape",
    TRANSFORM,
    "gcps",
    "rpcs",
)
# Those by which OME-Zarr, N5, neuroglancer, funlib, ilastik and others state the size and the place of voxels.
_GRID_ATTRIBUTE = re.compile(
    r"ome|multiscales|coordinate(Transformations|Systems)|arrayCoordinateSystem|(.*_)?resolution|pixelResolution"
    r"|downsamplingFactors|voxel_?(size|offset)|element_size_um|axistags|(.*_)?spacing|res",
    re.IGNORECASE,
)
# These are about the grid if they are lists. One number is about the values.
_GRID_LISTS = ("offset", "origin", "scale", "translate", "translation", "affine", "shape", "dimensions")
_WHOLE_AXIS_BYTES = 16 << 20  # A chunk spans the whole of each new axis if it is then no larger than this.


class Axis(NamedTuple):
    """An axis of a result: one of the input's, perhaps rescaled and shifted, or else a new one.

    The edge before the result's element i lies at `shift + i / scale` among the edges of the input's elements.
    """

    origin: int | None  # The input's axis, or None for a new one.
    scale: Fraction = Fraction(1)  # Elements of the result for each element of the input. Negative if it is reversed.
    length: int = 0  # Its length, unless that follows from the input's and the scale.
    name: str | None = None  # The name of a new axis.
    shift: Fraction = Fraction(0)
    picks: bool = False  # Its elements are some of the input's own, as a slice takes them.
    is_mixed: bool = False  # It is rotated or sheared, so where an element comes from depends on other axes too.
    size: float | None = None  # The size of its pixels in micrometres, if that does not follow from the scale.

    @classmethod
    def picking(cls, origin: int, indices: range) -> "Axis":
        """The axis that has these elements of one of the input's."""
        step = indices.step if len(indices) > 1 else 1
        return cls(origin, Fraction(1, step), len(indices), shift=indices.start + Fraction(1 - step, 2), picks=True)

    @property
    def is_unchanged(self) -> bool:
        """Whether it is one of the input's axes, just as that was."""
        return self.origin is not None and self == Axis(self.origin)

    @property
    def indices(self) -> range:
        """The input's elements that an axis which `picks` has."""
        step = int(1 / self.scale)
        first = int(self.shift + Fraction(step - 1, 2))
        return range(first, first + step * self.length, step)

    def taken(self, values: list[T]) -> list[T] | None:
        """Of a value for each element of the input, those of its own. None if it has other elements."""
        if self.picks and max(self.indices[0], self.indices[-1]) < len(values):
            return [values[index] for index in self.indices]
        return values if self.is_unchanged else None

    def then(self, second: "Axis") -> "Axis":
        """The axis that `second` makes of this one."""
        length = second.length or math.ceil(self.length * second.scale)
        if self.origin is None:
            return self._replace(length=length)
        return self._replace(
            scale=self.scale * second.scale,
            length=length,
            shift=self.shift + second.shift / self.scale,
            picks=(self.picks or second.picks) and all(each.picks or each.is_unchanged for each in (self, second)),
            is_mixed=self.is_mixed or second.is_mixed,
            size=second.size or (self.size and self.size / abs(float(second.scale))),
        )

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Its elements that overlap these of the input. If it is mixed, any may."""
        if self.origin is None or self.is_mixed:
            return 0, self.length
        low, high = sorted((edge - self.shift) * self.scale for edge in (start, stop))
        first, end = math.floor(low), math.ceil(high)
        return (min(max(first, 0), self.length), max(min(end, self.length), 0)) if self.length else (first, end)


@dataclass(frozen=True)
class Regrid:
    """A map from an input's axes to a result's, which may rescale, cut, permute, drop and add axes.

    An axis of the input that the result lacks is needed whole, unless it is among the `fixed`.
    """

    rank: int  # The number of the input's axes.
    axes: tuple[Axis, ...]  # The result's axes.
    fixed: tuple[Axis, ...] = ()  # Axes that were dropped by taking one element, each with a length of 1.

    @classmethod
    def identity(cls, rank: int) -> "Regrid":
        """The regrid that changes nothing."""
        return cls(rank, tuple(map(Axis, range(rank))))

    @classmethod
    def shrinking(cls, factors: Shape) -> "Regrid":
        """The regrid that shrinks each axis by a whole factor."""
        return cls(len(factors), tuple(Axis(axis, Fraction(1, factor)) for axis, factor in enumerate(factors)))

    @classmethod
    def permuting(cls, rank: int, order: Sequence[int]) -> "Regrid":
        """The regrid whose result has these axes of the input, in this order."""
        return cls(rank, tuple(map(Axis, order)))

    @property
    def changes(self) -> bool:
        """Whether any axis is rescaled, moved, dropped or added."""
        return self != Regrid.identity(self.rank)

    @property
    def only_permutes(self) -> bool:
        """Whether the result's axes are all the input's own, at their own scale."""
        return all(axis.is_unchanged for axis in self.axes)

    @property
    def may_crop(self) -> bool:
        """Whether the result may leave part of the input out."""
        return bool(self.fixed) or any(axis.origin is not None and axis.length for axis in self.axes)

    def axis_from(self, origin: int) -> Axis | None:
        """What becomes of an axis of the input, kept or fixed. None if it is needed whole."""
        return next((axis for axis in (*self.axes, *self.fixed) if axis.origin == origin), None)

    @property
    def result_axes(self) -> tuple[int | None, ...]:
        """For each axis of the input, the result's axis that it becomes, or None if it is dropped."""
        places = {axis.origin: place for place, axis in enumerate(self.axes)}
        return tuple(map(places.get, range(self.rank)))

    def then(self, other: "Regrid | None") -> "Regrid":
        """The regrid that does this one, and then another."""
        if other is None:
            return self

        def joined(second: Axis) -> Axis:
            return second if second.origin is None else self.axes[second.origin].then(second)

        fixed = (axis for axis in map(joined, other.fixed) if axis.origin is not None)
        return Regrid(self.rank, tuple(map(joined, other.axes)), (*self.fixed, *fixed))

    def map_axes(self, values: Sequence[T], new: Callable[[Axis], T]) -> tuple[T, ...]:
        """Converts a value for each axis of the input to one for each of the result. `new` gives a new axis's."""
        return tuple(new(axis) if axis.origin is None else values[axis.origin] for axis in self.axes)

    def permute(self, values: Any) -> Any:
        """A view of a NumPy or CuPy array on the input's axes, with those in the result's order."""
        return in_result_order(values, self.result_axes)

    def box(self, box: Box) -> Box:
        """The elements of the result that overlap this box of the input."""
        spans = self.map_axes(list(zip(*box, strict=True)), lambda axis: (0, 0))
        own = [axis.span(*span) for axis, span in zip(self.axes, spans, strict=True)]
        return Box(tuple(start for start, _ in own), tuple(stop for _, stop in own))

    def input_box(self, box: Box, shape: Shape) -> Box:
        """The elements of an input of this shape that overlap this box of the result. There is always at least one."""
        spans = [(0, length) for length in shape]
        for axis, start, stop in [*zip(self.axes, *box, strict=True), *((axis, 0, 1) for axis in self.fixed)]:
            if axis.origin is not None:
                length = shape[axis.origin]  # A result's lengths round up, so it may reach beyond.
                low, high = sorted(axis.shift + edge / axis.scale for edge in (start, stop))
                spans[axis.origin] = min(max(math.floor(low), 0), length - 1), min(max(math.ceil(high), 1), length)
        return Box(*zip(*spans, strict=True))

    def shape(self, shape: Shape) -> Shape:
        """The result's shape, for an input of this shape."""
        lengths = self.map_axes(shape, lambda axis: 0)
        return tuple(axis.length or math.ceil(n * axis.scale) for axis, n in zip(self.axes, lengths, strict=True))

    def describe(self) -> list[str]:
        """A few words on each axis of the result."""
        return [
            f"{axis.name} of {axis.length}" if axis.origin is None else f"axis {axis.origin} x {axis.scale}"
            for axis in self.axes
        ]

    def encode(self) -> list[list[int] | None]:
        """The regrid as JSON, with a row for each axis and then for each fixed one. A new axis's is None.

        A row has the origin and the scale as a ratio. If the axis has a length of its own, the shift follows likewise.
        """
        return [
            None
            if axis.origin is None
            else [axis.origin, *axis.scale.as_integer_ratio(), *(axis.shift.as_integer_ratio() if axis.length else ())]
            for axis in (*self.axes, *self.fixed)
        ]

    @classmethod
    def decode(cls, rows: Sequence[Sequence[int] | None], rank: int, shape: Shape) -> "Regrid":
        """Where the elements of an encoded regrid lie. `shape` is the result's. New axes have no names."""

        def axis(row: Sequence[int] | None, length: int) -> Axis:
            if not row:
                return Axis(None, length=length)
            return Axis(row[0], Fraction(*row[1:3]), length if row[3:] else 0, shift=Fraction(*row[3:]))

        return cls(rank, tuple(map(axis, rows, shape)), tuple(axis(row, 1) for row in rows[len(shape) :]))


def in_result_order(values: Any, result_axes: Sequence[int | None]) -> Any:
    """A view of an array whose leading axes are sorted by the result's axes that they become. Dropped ones lead."""
    places = [-1 if axis is None else axis for axis in result_axes]
    return values.transpose(*sorted(range(len(places)), key=places.__getitem__), *range(len(places), values.ndim))


def regridded_layout(source: Layout, regrid: Regrid, shape: Shape, itemsize: int) -> Layout:
    """The source's layout on the result's grid. No chunk needs more than two of the source's along an axis."""
    source_chunks = regrid.map_axes(source.chunks, lambda axis: 1)
    chunks = tuple(_chunk_length(*along) for along in zip(regrid.axes, source_chunks, shape, strict=True))
    whole = tuple(n if axis.origin is None else c for axis, c, n in zip(regrid.axes, chunks, shape, strict=True))
    if math.prod(whole) * itemsize <= _WHOLE_AXIS_BYTES:
        chunks = whole
    shards = None
    if source.shards:
        per_shard = map(
            min, regrid.map_axes(source.chunks_per_object, lambda axis: axis.length), count_chunks(shape, chunks)
        )
        shards = tuple(max(n, 1) * chunk for n, chunk in zip(per_shard, chunks, strict=True))
    return replace(source, shape=shape, chunks=chunks, shards=shards, scalar=False)


def _chunk_length(axis: Axis, source_chunk: int, axis_length: int) -> int:
    """A chunk's length along an axis: the source's, but on one that shrinks, at most what two source chunks give."""
    if source_chunk == 1 or (abs(axis.scale) >= 1 and not axis.length):
        return source_chunk
    return min(source_chunk, math.ceil(2 * source_chunk * abs(axis.scale)), max(axis_length, 1))


def is_number(value: object) -> bool:
    """Whether a JSON value is a finite number."""
    return isinstance(value, int | float) and math.isfinite(value)


def without_grid(attributes: Document) -> Document:
    """The attributes, less those that hold only on the source's grid of pixels."""
    return {key: value for key, value in attributes.items() if not _is_about_grid(key, value)}


def _is_about_grid(key: str, value: object) -> bool:
    is_grid_list = key in _GRID_LISTS and isinstance(value, list)
    return key in RASTER_ATTRIBUTES or is_grid_list or bool(_GRID_ATTRIBUTE.fullmatch(key))
