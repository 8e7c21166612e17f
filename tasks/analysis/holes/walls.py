"""What the components of one block's background border on.

A component's walls are the foreground pixels that share a face with it. It is a hole if they all have one value, and is
then filled with that. So it is enough to know the lowest and the highest, which are easily merged across blocks.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.label.components import Components, Labeller
from tilewright.tasks.compute.arrays import Array, DType, integer_range, slice_along, to_host


class Walls(NamedTuple):
    """The lowest and the highest value that each of some components borders on. The array's edge has every value."""

    lowest: NDArray[Any]
    highest: NDArray[Any]

    @classmethod
    def none(cls, count: int, dtype: DType) -> "Walls":
        """Those of components that border on nothing as yet."""
        least, most = integer_range(dtype)
        return cls(np.full(count, most, dtype), np.full(count, least, dtype))

    def add(self, components: Integers, walls: "Walls") -> None:
        """Adds further walls to these components, which may repeat."""
        np.minimum.at(self.lowest, components, walls.lowest)
        np.maximum.at(self.highest, components, walls.highest)

    def add_edge(self, components: Integers) -> None:
        """Notes that these components reach the array's edge."""
        self.lowest[components], self.highest[components] = integer_range(self.lowest.dtype)

    @property
    def fills(self) -> NDArray[Any]:
        """The value that each component is filled with, or 0 if it is no hole."""
        return np.where(self.lowest == self.highest, self.lowest, self.lowest.dtype.type(0))


@dataclass(frozen=True)
class WallFinder:
    """Finds the walls of the background's components in each block of an array."""

    labeller: Labeller  # It is given the background as a mask.
    dtype: DType  # The result's type.
    keeps_labels: bool  # Whether walls have the input's values. Otherwise all are 1.

    def find(self, values: Array, background: Array, components: Components, index: Index) -> Walls:
        """The walls of each of a block's components, by its label. The arrays span the block's extent."""
        extent = self.labeller.extent(index)
        numbers = np.arange(components.count + 1, dtype=np.int32)
        if self.keeps_labels:
            labels = components.paint(numbers, extent.slices(extent))
            walls = Walls.none(len(numbers), self.dtype)
            for axis in self._axes:
                before, after = slice_along(axis, None, -1), slice_along(axis, 1, None)
                for inside, beside in ((before, after), (after, before)):
                    touches = background[inside] & ~background[beside]
                    found = to_host(values[beside][touches])
                    walls.add(to_host(labels[inside][touches]), Walls(found, found))
        else:
            walls = Walls(np.ones(len(numbers), self.dtype), np.ones(len(numbers), self.dtype))
        for plane in self._edge_planes(extent):
            walls.add_edge(to_host(components.paint(numbers, plane.slices(extent))).ravel())
        walls.add_edge(np.zeros(1, np.int64))  # The label 0 is the foreground, which is never filled.
        return walls

    def empty_block_table(self, index: Index) -> Table:
        """The table of a block whose extent is all background. That is not stored, so that empty regions cost nothing.

        It has a component for each slice that it spans, and each has one anchor in every plane.
        """
        core, extent = self.labeller.blocks.box(index), self.labeller.extent(index)
        count = math.prod(length for axis, length in enumerate(core.shape) if axis not in self._axes)
        walls, components = Walls.none(count, self.dtype), np.arange(count)
        if self._edge_planes(extent):
            walls.add_edge(components)
        faces = {plane.name: components for plane in self.labeller.shared_planes(core, extent)}
        return {"first": np.zeros(count, np.int64), "size": np.ones(count, np.int64), **walls._asdict(), **faces}

    @property
    def _axes(self) -> list[int]:
        """The axes along which holes extend."""
        return [axis for axis, connected in enumerate(self.labeller.neighbourhood.connected) if connected]

    def _edge_planes(self, extent: Box) -> list[Box]:
        """The planes of a block's extent that lie at the array's edge."""
        shape = self.labeller.blocks.shape
        first = [extent.cut(axis, 1)[0] for axis in self._axes if extent.start[axis] == 0]
        last = [extent.cut(axis, shape[axis] - 1)[1] for axis in self._axes if extent.stop[axis] == shape[axis]]
        return first + last
