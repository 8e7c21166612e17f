"""Labels a whole array in three stages: find each block's components, number them all, and write those numbers.

SciPy numbers components in the order of their first cells, and so does this.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.digest import Integers, Spans
from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.grid import Box, Index, ravel, replaced
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.arrays.target import Target
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import TABLES, Blocks, OverAll, PerBlock, table_stage
from tilewright.tasks.analysis.label.components import Labeller, foreground
from tilewright.tasks.analysis.label.mask_labelling import Neighbourhood, Plane
from tilewright.tasks.compute.arrays import Array, DType, limits
from tilewright.tasks.compute.computation import SOURCE, Computation, Evaluate, Read
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block

_MOST_AXES = 8  # Longer than one cell. A structuring element has 3 to that power.
_CHANGED = "The source changed between two passes over it."


@dataclass(frozen=True)
class Labelling:
    """The parameters of `label`."""

    neighbourhood: Neighbourhood
    min_size: int
    dtype: DType


def label_stages(
    label: Labelling, source: Source, nodata: float | None, output: Store, target: Target, selection: Selection | None
) -> list[Stage]:
    """The three stages that label the elements of `source` that are neither zero nor `nodata`."""
    shape = target.layout.shape
    if (long := sum(length > 1 for length in shape)) > _MOST_AXES:
        raise RefusedError(f"label: the array has {long} axes longer than one cell, and the limit is {_MOST_AXES}.")
    blocks = Blocks(shape, choose_block(target.layout))
    labeller = Labeller(blocks, label.neighbourhood, label.min_size, nodata)
    find = table_stage("find components", {SOURCE: source}, _Find(blocks, labeller), blocks.grid)
    numbering = _Number(blocks.grid, labeller, label.dtype)
    number = table_stage("number components", {TABLES: find.target.source(output)}, numbering, blocks.grid)
    inputs = {SOURCE: source, TABLES: number.target.source(output)}
    return [find, number, Stage("label", inputs, _Write(labeller, label.dtype), target, selection, blocks.block)]


@dataclass(frozen=True)
class _Find(PerBlock):
    labeller: Labeller

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        return self.blocks.spans(axis, spans, self.labeller.neighbourhood.connected[axis])

    def constant(self, value: Any) -> Any:
        return None if foreground(np.asarray(value), self.labeller.nodata) else np.uint8(0)

    def table(self, index: Index, read: Read) -> Table:
        found = self.labeller.find(read(SOURCE, self.labeller.extent(index)), index)
        return found.table if found else {}


@dataclass(frozen=True)
class _Number(OverAll):
    """Holds the components on borders, and the runs of one slab of blocks at a time."""

    labeller: Labeller
    dtype: DType

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: self._tables(read)

    def _tables(self, read: Read) -> Iterator[Table]:
        shape = self.labeller.blocks.shape
        offsets, objects, first, size = self._joined(read(TABLES, Box.whole(self.grid)))
        kept = np.flatnonzero(size >= self.labeller.min_size)
        kept = kept[np.argsort(first[kept])]
        first, numbers, total = first[kept], np.zeros(len(size), self.dtype), 0
        for slab in self._slabs():
            runs = [table and (table["run first"], table["run length"]) for table in read(TABLES, slab)]
            cells = slab.scaled(self.labeller.blocks.block).clipped(shape)
            low, high = np.searchsorted(first, np.add(ravel(cells.start, shape), (0, cells.size)))
            parts = [(first[low:high], np.ones(high - low, np.int64)), *filter(None, runs)]
            firsts, lengths = map(np.concatenate, zip(*parts, strict=True))
            order, starts = np.argsort(firsts), np.zeros(len(firsts), np.int64)
            starts[order] = total + 1 + np.cumsum(lengths[order]) - lengths[order]
            if (total := total + int(lengths.sum())) > limits(self.dtype)[1]:
                raise FailedError(f"There are more objects than {self.dtype} can number. Give label a wider dtype.")
            pieces = iter(np.split(starts, np.cumsum([len(part[0]) for part in parts])))
            numbers[kept[low:high]] = next(pieces)
            for block, found in enumerate(runs, ravel(slab.start, self.grid)):
                border = objects[offsets[block] : offsets[block + 1]]
                yield {"border": numbers[border], "runs": next(pieces).astype(self.dtype)} if found else {}

    def _slabs(self) -> Iterator[Box]:
        """Boxes of blocks whose cells follow each other in C order."""
        block = self.labeller.blocks.block
        leading = 1 + next((axis for axis, length in enumerate(block) if length > 1), len(block) - 1)
        return Box.whole(self.grid).tiles((1,) * leading + self.grid[leading:])

    def _joined(self, tables: Iterable[Table]) -> tuple[list[int], Integers, Integers, Integers]:
        """Where each block's border components begin; each one's object; and each object's first cell and size."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        nothing = np.zeros(0, np.int64)
        offsets, firsts, sizes, links = [0], [nothing], [nothing], [np.zeros((2, 0), np.int64)]
        waiting: dict[tuple[Index, int], Integers] = {}  # Upper faces, by the block that shares them.
        for index, table in zip(Box.whole(self.grid).indices(), tables, strict=True):
            for axis in range(len(index)):
                ours, theirs = table.get(Plane(axis, upper=False).name, nothing), waiting.pop((index, axis), nothing)
                if len(ours) != len(theirs):
                    raise FailedError(_CHANGED)
                if len(ours):
                    links.append(np.stack([theirs, ours.astype(np.int64) + offsets[-1]]))
                if len(upper := table.get(Plane(axis, upper=True).name, nothing)):
                    waiting[replaced(index, axis, index[axis] + 1), axis] = upper.astype(np.int64) + offsets[-1]
            if table:
                firsts.append(table["first"])
                sizes.append(table["size"])
            offsets.append(offsets[-1] + len(table.get("first", ())))
        pairs = np.concatenate(links, axis=1)
        graph = coo_array((np.ones(pairs.shape[1], bool), pairs), shape=(max(offsets[-1], 1),) * 2)
        objects = connected_components(graph, directed=False)[1][: offsets[-1]]
        count = int(objects.max(initial=-1)) + 1
        first, size = np.full(count, math.prod(self.labeller.blocks.shape)), np.zeros(count, np.int64)
        np.minimum.at(first, objects, np.concatenate(firsts))
        np.add.at(size, objects, np.concatenate(sizes))
        return offsets, objects, first, size


@dataclass(frozen=True)
class _Write(Computation):
    """Finds a block's components again, which costs less than storing them would."""

    labeller: Labeller
    dtype: DType

    @property
    def splittable(self) -> bool:
        return False

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        blocks = self.labeller.blocks
        covering = spans[0] // blocks.block[axis], -(-spans[1] // blocks.block[axis])
        beyond = self.labeller.neighbourhood.connected[axis]
        return covering if name == TABLES else blocks.spans(axis, covering, beyond)

    def constant(self, value: Any) -> Any:
        return None if foreground(np.asarray(value), self.labeller.nodata) else self.dtype.type(0)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self.labeller.blocks.working_bytes(itemsizes.values())

    def start(self, device: Device) -> Evaluate:
        return self._values

    def _values(self, box: Box, read: Read, run: TileRun) -> Array:
        blocks, xp = self.labeller.blocks, run.device.xp
        covering, values = box.covering(blocks.block), xp.zeros(box.shape, self.dtype)
        for index, table in zip(covering.indices(), read(TABLES, covering), strict=True):
            found = self.labeller.find(read(SOURCE, self.labeller.extent(index)), index)
            lengths = found and (len(found.border), len(found.table["run length"]))
            if lengths != (tuple(map(len, table.values())) or None):
                raise FailedError(_CHANGED)
            if found:
                numbers, runs = np.zeros(found.count + 1, self.dtype), found.table["run length"]
                numbers[found.border] = table["border"]
                before = table["runs"].astype(np.int64) - (np.cumsum(runs) - runs)
                numbers[found.inner] = np.repeat(before, runs) + np.arange(len(found.inner))
                cells = blocks.cells(index)
                part = cells.overlap(box)
                values[part.slices(box)] = found.paint(numbers, part.slices(cells))
        return values
