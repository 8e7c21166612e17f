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
    """An axis of a result: one of the input's, rescaled, or else a new one."""

    origin: int | None  # The input's axis, or None for a new one.
    scale: Fraction = Fraction(1)  # Elements of the result for each element of the input.
    length: int = 0  # The length of a new axis.
    name: str | None = None  # The name of a new axis.


@dataclass(frozen=True)
class Regrid:
    """A map from an input's axes to a result's, which may rescale, permute, drop and add axes.

    An axis of the input that the result lacks is needed whole.
    """

    rank: int  # The number of the input's axes.
    axes: tuple[Axis, ...]  # The result's axes.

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
        return all(axis.origin is not None and axis.scale == 1 for axis in self.axes)

    @property
    def result_axes(self) -> tuple[int | None, ...]:
        """For each axis of the input, the result's axis that it becomes, or None if it is dropped."""
        places = {axis.origin: place for place, axis in enumerate(self.axes)}
        return tuple(map(places.get, range(self.rank)))

    def then(self, other: "Regrid | None") -> "Regrid":
        """The regrid that does this one, and then another."""

        def joined(second: Axis) -> Axis:
            if second.origin is None:
                return second
            first = self.axes[second.origin]
            if first.origin is None:
                return first._replace(length=math.ceil(first.length * second.scale))
            return first._replace(scale=first.scale * second.scale)

        return Regrid(self.rank, tuple(map(joined, other.axes))) if other else self

    def map_axes(self, values: Sequence[T], new: Callable[[Axis], T]) -> tuple[T, ...]:
        """Converts a value for each axis of the input to one for each of the result. `new` gives a new axis's."""
        return tuple(new(axis) if axis.origin is None else values[axis.origin] for axis in self.axes)

    def permute(self, values: Any) -> Any:
        """A view of a NumPy or CuPy array on the input's axes, with those in the result's order."""
        return in_result_order(values, self.result_axes)

    def box(self, box: Box) -> Box:
        """The elements of the result that overlap this box of the input."""
        starts = self.map_axes(box.start, lambda axis: 0)
        stops = self.map_axes(box.stop, lambda axis: axis.length)
        return Box(
            tuple(math.floor(start * axis.scale) for start, axis in zip(starts, self.axes, strict=True)),
            tuple(math.ceil(stop * axis.scale) for stop, axis in zip(stops, self.axes, strict=True)),
        )

    def input_box(self, box: Box, shape: Shape) -> Box:
        """The elements of an input of this shape that overlap this box of the result. There is always at least one."""
        spans = [(0, length) for length in shape]
        for axis, start, stop in zip(self.axes, *box, strict=True):
            if axis.origin is not None:
                length = shape[axis.origin]  # A result's lengths round up, so it may reach beyond.
                spans[axis.origin] = min(start // axis.scale, length - 1), min(math.ceil(stop / axis.scale), length)
        return Box(*zip(*spans, strict=True))

    def shape(self, shape: Shape) -> Shape:
        """The result's shape, for an input of this shape."""
        return self.box(Box.whole(shape)).stop

    def describe(self) -> list[str]:
        """A few words on each axis of the result."""
        return [
            f"{axis.name} of {axis.length}" if axis.origin is None else f"axis {axis.origin} x {axis.scale}"
            for axis in self.axes
        ]

    def encode(self) -> list[list[int] | None]:
        """The regrid as JSON: for each axis its origin and its scale's numerator and denominator, or None if new."""
        return [None if axis.origin is None else [axis.origin, *axis.scale.as_integer_ratio()] for axis in self.axes]

    @classmethod
    def decode(cls, rows: Sequence[Sequence[int] | None], rank: int, shape: Shape) -> "Regrid":
        """The inverse of `encode`. `shape` is the result's. New axes have no names."""
        axes = (
            Axis(row[0], Fraction(*row[1:])) if row else Axis(None, length=length)
            for row, length in zip(rows, shape, strict=True)
        )
        return cls(rank, tuple(axes))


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
    if source_chunk == 1 or axis.scale >= 1:
        return source_chunk
    return min(source_chunk, math.ceil(2 * source_chunk * axis.scale), max(axis_length, 1))


def is_number(value: object) -> bool:
    """Whether a JSON value is a finite number."""
    return isinstance(value, int | float) and math.isfinite(value)


def without_grid(attributes: Document) -> Document:
    """The attributes, less those that hold only on the source's grid of pixels."""
    return {key: value for key, value in attributes.items() if not _is_about_grid(key, value)}


def _is_about_grid(key: str, value: object) -> bool:
    is_grid_list = key in _GRID_LISTS and isinstance(value, list)
    return key in RASTER_ATTRIBUTES or is_grid_list or bool(_GRID_ATTRIBUTE.fullmatch(key))
