"""The first stage, which calls the task once for each tile and stores its answer, halo included."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilewright.core.digest import Integers, Spans
from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.blocks import Blocks
from tilewright.tasks.analysis.instances.runs import Runs
from tilewright.tasks.compute.chain import Chain, ChainTables
from tilewright.tasks.compute.computation import Evaluate, Read
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device

_ENCODING_BYTES = 8  # For each pixel of a tile's extent, to find its runs.


@dataclass(frozen=True)
class Tiles(Blocks):
    """The tiles of the task's result, as blocks that overlap by a halo."""

    halo: Shape  # In pixels of the result. Objects extend along just the axes that have one.

    def extent(self, index: Index) -> Box:
        """The pixels of one tile, with its halo."""
        return self.box(index).grown(self.halo).clipped(self.shape)

    @property
    def extent_size(self) -> int:
        """The most pixels that a tile has with its halo."""
        return math.prod(map(min, Box.whole(self.block).grown(self.halo).shape, self.shape))

    def around(self, index: Index) -> Box:
        """The indices of a tile, and of those that adjoin it by a face, an edge or a corner and share its halo."""
        return Box.single(index).grown(tuple(min(halo, 1) for halo in self.halo)).clipped(self.grid)


@dataclass(frozen=True)
class Segments:
    """What the task returned for one tile, with labels from 1 in the order of their first pixels."""

    core: Box
    extent: Box
    table: Table  # The runs of the extent, and each label's "size" and "core size". It is empty if there is no label.

    @classmethod
    def of(cls, tiles: Tiles, index: Index, table: Table) -> "Segments":
        """The segments in the stored table of the tile at this index."""
        return cls(tiles.box(index), tiles.extent(index), table)

    @property
    def size(self) -> Integers:
        """The pixels of each label, from 0."""
        return self.table.get("size", np.zeros(1, np.int64))

    @property
    def core_size(self) -> Integers:
        """The pixels of each label, from 0, that lie in the core."""
        return self.table.get("core size", np.zeros(1, np.int64))

    def runs(self, box: Box) -> Runs:
        """The runs of a box within the extent."""
        return self._runs.cropped(box) if self.table else Runs.background(box)

    @cached_property
    def _runs(self) -> Runs:
        return Runs.from_table(self.extent, self.table)


@dataclass(frozen=True)
class Segment(ChainTables):
    """Makes the table of each tile's segments. Its chain ends with the task."""

    tiles: Tiles
    grows = is_slow = True

    @property
    def tile(self) -> Shape:
        return tuple(map(min, self.tiles.block, self.tiles.shape))

    @cached_property
    def _untiled(self) -> Chain:
        """The chain that gives the task just the box that is asked of it, and so keeps all that the task returns."""
        *earlier, task = self.chain.operations
        return replace(self.chain, operations=(*earlier, replace(task, halo=(0,) * len(task.halo), tile=None)))

    @property
    def expansion(self) -> float:
        return self.tiles.extent_size * self.chain.expansion

    def reach_boxes(self, name: str, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        extents = []
        for axis, (spans, halo) in enumerate(zip(boxes, self.tiles.halo, strict=True)):
            start, stop = self.tiles.spans(axis, spans, beyond=halo)
            extents.append(((start - halo).clip(0), stop))
        return self._untiled.reach_boxes(name, extents, shape)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        extent = self.tiles.extent(box.start)
        return self._untiled.working_bytes(extent, itemsizes) + _ENCODING_BYTES * extent.size

    def start(self, device: Device) -> Evaluate:
        evaluate = self._untiled.start(device)

        def tables(box: Box, read: Read, run: TileRun) -> Iterator[Table]:
            for index in box.indices():
                extent = self.tiles.extent(index)
                try:
                    runs = Runs.encode(extent, evaluate(extent, read, run))
                except Exception as error:  # A failure is listed by the tile's index, which tells a user little.
                    error.add_note(f"The tile has the pixels {extent}, with its halo.")
                    raise
                yield self._table(index, runs)

        return tables

    def _table(self, index: Index, returned: Runs) -> Table:
        runs = returned.renumbered()
        count = int(runs.labels.max())
        if not count:
            return {}
        core = runs.cropped(self.tiles.box(index))
        return {**runs.to_table(), "size": runs.sizes(count), "core size": core.sizes(count)}
