"""How a result's axes relate to its input's, and what that does to the input's layout and metadata."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, TypeVar

from tilewright.core.grid import Box, Shape, count
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Document, Metadata

T = TypeVar("T")

TRANSFORM = "spatial:transform"
# They count cells, in an order of axes that they do not state.
_GRID_BOUND = ("transform", "GeoTransform", "proj:transform", "proj:shape", "spatial:shape", TRANSFORM)
_WHOLE_AXIS_BYTES = 16 << 20


class Axis(NamedTuple):
    """An axis of a result: one of the input's, rescaled, or else a new one."""

    origin: int | None
    scale: Fraction = Fraction(1)  # Cells of the result for each of the input.
    length: int = 0  # Of a new axis.
    name: str | None = None


@dataclass(frozen=True)
class Regrid:
    """The input's axes stay in order. One that the result lacks is needed whole."""

    rank: int  # Of the input.
    axes: tuple[Axis, ...]

    @classmethod
    def none(cls, rank: int) -> "Regrid":
        return cls(rank, tuple(map(Axis, range(rank))))

    @classmethod
    def shrinking(cls, factors: Shape) -> "Regrid":
        return cls(len(factors), tuple(Axis(axis, Fraction(1, factor)) for axis, factor in enumerate(factors)))

    @property
    def changes(self) -> bool:
        return self != Regrid.none(self.rank)

    @property
    def followers(self) -> tuple[int | None, ...]:
        """For each axis of the input, the result's."""
        places = {axis.origin: place for place, axis in enumerate(self.axes)}
        return tuple(map(places.get, range(self.rank)))

    def then(self, other: "Regrid | None") -> "Regrid":
        def joined(second: Axis) -> Axis:
            if second.origin is None:
                return second
            first = self.axes[second.origin]
            if first.origin is None:
                return first._replace(length=math.ceil(first.length * second.scale))
            return first._replace(scale=first.scale * second.scale)

        return Regrid(self.rank, tuple(map(joined, other.axes))) if other else self

    def carry(self, values: Sequence[T], new: Callable[[Axis], T]) -> tuple[T, ...]:
        """From a value for each axis of the input to one for each of the result."""
        return tuple(new(axis) if axis.origin is None else values[axis.origin] for axis in self.axes)

    def box(self, box: Box) -> Box:
        """The cells of the result that overlap these of the input."""
        starts, stops = self.carry(box.start, lambda axis: 0), self.carry(box.stop, lambda axis: axis.length)
        return Box(
            tuple(math.floor(start * axis.scale) for start, axis in zip(starts, self.axes, strict=True)),
            tuple(math.ceil(stop * axis.scale) for stop, axis in zip(stops, self.axes, strict=True)),
        )

    def under(self, box: Box, shape: Shape) -> Box:
        """The cells of an input of this shape that overlap these of the result. There is always one."""
        spans = [(0, length) for length in shape]
        for axis, start, stop in zip(self.axes, *box, strict=True):
            if axis.origin is not None:
                length = shape[axis.origin]  # A result's lengths round up, so it may reach beyond.
                spans[axis.origin] = min(start // axis.scale, length - 1), min(math.ceil(stop / axis.scale), length)
        return Box(*zip(*spans, strict=True))

    def shape(self, shape: Shape) -> Shape:
        return self.box(Box.whole(shape)).stop

    def describe(self) -> list[str]:
        return [
            f"{axis.name} of {axis.length}" if axis.origin is None else f"axis {axis.origin} x {axis.scale}"
            for axis in self.axes
        ]

    def encode(self) -> list[list[int] | None]:
        return [None if axis.origin is None else [axis.origin, *axis.scale.as_integer_ratio()] for axis in self.axes]

    @classmethod
    def decode(cls, rows: Sequence[Sequence[int] | None], rank: int, shape: Shape) -> "Regrid":
        """`shape` is the result's. New axes have no names."""
        pairs = zip(rows, shape, strict=True)
        return cls(rank, tuple(Axis(row[0], Fraction(*row[1:])) if row else Axis(None, length=n) for row, n in pairs))


def regridded(source: Metadata, regrid: Regrid, shape: Shape, itemsize: int) -> Metadata:
    """As if the source had the result's axes and shape."""
    if not regrid.changes and shape == source.layout.shape:
        return source
    before = source.names or (None,) * regrid.rank
    names = regrid.carry(before, lambda axis: axis.name)
    scales = {before[axis.origin]: axis.scale for axis in regrid.axes if axis.origin is not None}
    attributes = dict(source.attributes)
    if any(scale != 1 for scale in scales.values()) or None in regrid.followers:
        attributes = _rescaled(attributes, scales)
    layout = _layout(source.layout, regrid, shape, itemsize)
    return Metadata(layout, names if any(names) else None, attributes)


def _layout(source: Layout, regrid: Regrid, shape: Shape, itemsize: int) -> Layout:
    """The source's chunks, but none that would need more than two of those along an axis."""
    chunks = tuple(
        length if length == 1 or axis.scale >= 1 else min(length, math.ceil(2 * length * axis.scale), max(end, 1))
        for axis, length, end in zip(regrid.axes, regrid.carry(source.chunks, lambda axis: 1), shape, strict=True)
    )
    whole = tuple(n if axis.origin is None else c for axis, c, n in zip(regrid.axes, chunks, shape, strict=True))
    if math.prod(whole) * itemsize <= _WHOLE_AXIS_BYTES:
        chunks = whole
    shards = None
    if source.shards:
        per_shard = map(min, regrid.carry(source.per_object, lambda axis: axis.length), count(shape, chunks))
        shards = tuple(max(n, 1) * chunk for n, chunk in zip(per_shard, chunks, strict=True))
    return replace(source, shape=shape, chunks=chunks, shards=shards, scalar=False)


def _rescaled(attributes: Document, scales: dict[str | None, Fraction]) -> Document:
    kept, transform = without_grid(attributes), attributes.get(TRANSFORM)
    sound = isinstance(transform, list) and len(transform) == 6 and all(map(is_number, transform))
    if sound and {"y", "x"} <= set(scales):
        divisors = (scales["x"], scales["y"], Fraction(1)) * 2
        kept[TRANSFORM] = [float(n) / scale for n, scale in zip(attributes[TRANSFORM], divisors, strict=True)]
    if isinstance(sizes := attributes.get("pixel_size"), dict):
        kept["pixel_size"] = {key: float(n) / scales[key] for key, n in sizes.items() if key in scales and is_number(n)}
    return kept


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def without_grid(attributes: Document) -> Document:
    return {key: value for key, value in attributes.items() if key not in _GRID_BOUND}
