"""Boxes, and their arithmetic on a grid of chunks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Index = tuple[int, ...]
Mask = NDArray[np.bool_]


class Box(NamedTuple):
    """The half-open region from `start` to `stop`."""

    start: Index
    stop: Index

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        """The box that spans an array of this shape."""
        return cls((0,) * len(shape), shape)

    @classmethod
    def single(cls, index: Index) -> "Box":
        """The box that holds just this index."""
        return cls(index, tuple(i + 1 for i in index))

    @property
    def shape(self) -> Shape:
        """The length along each axis."""
        return tuple(b - a for a, b in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        """The number of indices in the box."""
        return math.prod(self.shape)

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """The slices that select this box from the whole array, or from an array that holds just `within`."""
        origin = within.start if within else (0,) * len(self.start)
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, origin, strict=True))

    def grown(self, halo: Shape) -> "Box":
        """This box with a halo added on both sides of each axis."""
        return Box(
            tuple(a - h for a, h in zip(self.start, halo, strict=True)),
            tuple(b + h for b, h in zip(self.stop, halo, strict=True)),
        )

    def clipped(self, shape: Shape) -> "Box":
        """The part of this box that lies within an array of this shape."""
        return self.overlap(Box.whole(shape))

    def overlap(self, other: "Box") -> "Box":
        """The intersection of two boxes. If they are disjoint, its length along some axis is 0 or negative."""
        return Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))

    def scaled(self, by: Shape) -> "Box":
        """Converts a box of chunk indices to the box of those chunks' elements."""
        return Box(
            tuple(a * c for a, c in zip(self.start, by, strict=True)),
            tuple(b * c for b, c in zip(self.stop, by, strict=True)),
        )

    def covering(self, chunk: Shape) -> "Box":
        """Converts a box of elements to the box of the indices of the chunks that it touches."""
        return Box(tuple(a // c for a, c in zip(self.start, chunk, strict=True)), count_chunks(self.stop, chunk))

    def indices(self) -> Iterator[Index]:
        """Every index in the box, in C order."""
        return itertools.product(*map(range, self.start, self.stop))

    def cut(self, axis: int, at: int) -> tuple["Box", "Box"]:
        """The two parts of this box before and from position `at` of an axis."""
        return Box(self.start, replace_axis(self.stop, axis, at)), Box(replace_axis(self.start, axis, at), self.stop)

    def halves(self, axes: Iterable[int] | None = None) -> tuple["Box", "Box"]:
        """The two halves of this box, cut across the longest of these axes, or of all."""
        axis = max(range(len(self.start)) if axes is None else axes, key=self.shape.__getitem__)
        return self.cut(axis, (self.start[axis] + self.stop[axis]) // 2)

    def tiles(self, tile: Shape) -> Iterator["Box"]:
        """The parts into which the array's grid of `tile` cuts this box."""
        return (Box.single(index).scaled(tile).overlap(self) for index in self.covering(tile).indices())

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True)) + "]"


def count_chunks(shape: Shape, chunk: Shape) -> Shape:
    """How many chunks cover `shape` along each axis."""
    return tuple(-(-n // c) for n, c in zip(shape, chunk, strict=True))


def fits_within(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether a shape has the axes of another, and is no longer along any."""
    return len(shape) == len(other) and all(a <= b for a, b in zip(shape, other, strict=True))


def replace_axis(values: Shape, axis: int, value: int) -> Shape:
    """A copy of a shape or an index with another value for one axis."""
    return (*values[:axis], value, *values[axis + 1 :])


def ravel(index: Index, grid: Shape) -> int:
    """The number of an index in a grid, counting in C order."""
    number = 0
    for position, length in zip(index, grid, strict=True):
        number = number * length + position
    return number


def unravel(number: int | np.integer[Any], grid: Shape) -> Index:
    """The index in a grid that has this number. The inverse of `ravel`."""
    return tuple(int(i) for i in np.unravel_index(number, grid))


def numbers_in_mask(box: Box, mask: Mask, grid: Shape) -> NDArray[np.int64]:
    """The numbers in a grid of the true elements of `mask`, which spans `box`."""
    return np.asarray(np.ravel_multi_index(tuple((np.argwhere(mask) + box.start).T), grid))


def mask_to_boxes(mask: Mask, box: Box) -> Iterator[Box]:
    """Disjoint boxes that cover just the true elements of `mask`, which spans `box`."""
    if mask.all():
        yield box
    elif mask.any():
        for half in box.halves():
            yield from mask_to_boxes(mask[half.slices(box)], half)
