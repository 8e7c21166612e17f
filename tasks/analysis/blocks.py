"""Stages that make a table of each block of an array, and that merge those into one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.errors import FailedError
from tilewright.core.grid import Box, Index, Shape, count_chunks
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table, TableGrid, TableSource, concatenated, row_count
from tilewright.storage.arrays.target import TableTarget
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.arrays import DType
from tilewright.tasks.compute.computation import Computation, Evaluate, Read
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage

TABLES = "tables"  # The name of the input that is an earlier stage's tables.
WORK_FOLDER = f"{CHECKPOINT}/work"  # Where in the output a job keeps its intermediate results.
UNMERGED_ROWS = "unmerged rows"  # The column of a summary that counts the rows of all the tables that it read.
_MERGE_BUFFER_ELEMENTS = 1 << 22  # The size of the tables that may wait to be merged.
_SCRATCH_BYTES = 16  # For each element of a block: masks, keys, labels and indices.


@dataclass(frozen=True)
class Blocks:
    """An array of `shape`, cut into blocks of the shape `block`."""

    shape: Shape
    block: Shape

    @cached_property
    def grid(self) -> Shape:
        """The number of blocks along each axis."""
        return count_chunks(self.shape, self.block)

    def box(self, index: Index) -> Box:
        """The elements of one block."""
        return Box.single(index).scaled(self.block).clipped(self.shape)

    def working_bytes(self, itemsizes: Iterable[int]) -> int:
        """An estimate of the memory for analysing a block of arrays with these item sizes."""
        return math.prod(self.block) * sum(2 * itemsize + _SCRATCH_BYTES for itemsize in itemsizes)

    def spans(self, axis: int, blocks: Spans, beyond: int = 0) -> Spans:
        """Turns spans of blocks along an axis into spans of elements, with `beyond` more elements at each one's end."""
        start, stop = blocks
        return start * self.block[axis], (stop * self.block[axis] + beyond).clip(max=self.shape[axis])

    def covering(self, axis: int, elements: Spans) -> Spans:
        """Turns spans of elements along an axis into spans of the blocks that they touch."""
        start, stop = elements
        return start // self.block[axis], -(-stop // self.block[axis])


@dataclass(frozen=True)
class BlockComputation(Computation):
    """A computation that makes one table from each block of its input."""

    blocks: Blocks

    @property
    def splittable(self) -> bool:
        return False

    @property
    def expansion(self) -> float:
        return math.prod(self.blocks.block)

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        return self.blocks.spans(axis, spans)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self.blocks.working_bytes(itemsizes.values())

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: (self.table(index, read) for index in box.indices())

    def table(self, index: Index, read: Read) -> Table:
        """Reads one block and makes its table."""
        raise NotImplementedError


@dataclass(frozen=True)
class GlobalComputation(Computation):
    """A computation each of whose tables depends on all the tables of an earlier stage."""

    grid: Shape  # The earlier stage's grid of tables.

    @property
    def splittable(self) -> bool:
        return False

    def result_axes(self, name: str) -> tuple[int | None, ...]:
        return (None,) * len(self.grid)


@dataclass(frozen=True)
class Merge(GlobalComputation):
    """Merges a stage's tables into one. It reduces them as it reads, so that it holds little more than its result."""

    reduce: Callable[[Table], Table]  # Combines the rows of tables that were laid end to end.
    # If set, a result that outgrows the buffer is given up, and is just a table of `UNMERGED_ROWS`.
    is_bounded: bool = False

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: [self._merged(read(TABLES, Box.whole(self.grid)))]

    def _merged(self, tables: Iterable[Table]) -> Table:
        buffered: list[Table] = []
        room = _MERGE_BUFFER_ELEMENTS
        rows, tables = 0, iter(tables)
        for table in filter(None, tables):
            rows += row_count(table) if self.is_bounded else 0
            buffered.append(table)
            room -= _table_size(table)
            if room < 0:
                buffered = [self.reduce(concatenated(buffered))]
                if self.is_bounded and _table_size(buffered[0]) > _MERGE_BUFFER_ELEMENTS:
                    del table, buffered
                    return {UNMERGED_ROWS: np.array([rows + sum(map(row_count, tables))])}
                room = max(_MERGE_BUFFER_ELEMENTS, _table_size(buffered[0]))
        return self.reduce(concatenated(buffered)) if buffered else {}


def _table_size(table: Table) -> int:
    return sum(column.size + 16 for column in table.values())  # An array costs something even when it is empty.


def work_layout(like: Layout, dtype: DType) -> Layout:
    """The layout of a mask or of labels that a job keeps in its checkpoint, with the chunks of another array."""
    return replace(derive_layout(like, dtype, compressor="blosc", zarr_format=3), fill=bytes(dtype.itemsize))


def table_stage(name: str, inputs: Mapping[str, Source], computation: Computation, grid: Shape) -> Stage:
    """A stage that fills a grid of tables, which is kept in the checkpoint under the stage's name."""
    target = TableTarget(TableGrid.of(grid), f"{WORK_FOLDER}/{name.replace(' ', '-')}")
    tile_multiple = grid if isinstance(computation, GlobalComputation) else (1,) * len(grid)
    return Stage(name, inputs, computation, target, tile_multiple=tile_multiple)


def summary_stage(name: str, per_block: Stage, summary: GlobalComputation, output: Store) -> Stage:
    """A stage that makes one table of all those of an earlier stage, or none if that has no blocks."""
    return table_stage(name, {TABLES: per_block.target.source(output)}, summary, (min(math.prod(summary.grid), 1),))


def merge_stage(name: str, per_block: Stage, grid: Shape, reduce: Callable[[Table], Table], output: Store) -> Stage:
    """A stage that merges the `grid` of tables of an earlier stage into one table."""
    return summary_stage(name, per_block, Merge(grid, reduce), output)


def merged_tables(stages: Iterable[Stage], output: Store) -> list[Table]:
    """Reads the one table of each stage that summarises another."""
    tables = []
    for stage in stages:
        if isinstance(stage.computation, GlobalComputation) and isinstance(stage.target, TableTarget):
            source = stage.target.source(output)
            tables.append(source.table((0,), source.read([(0,)])[0]))
    return tables


def block_tables(stage: Stage, output: Store, summary: Table) -> Iterator[Table]:
    """Reads a stage's tables in C order. Fails at the end unless they have all the rows that their summary counted."""
    source, rows = stage.target.source(output), 0
    assert isinstance(source, TableSource)
    indices = [[index] for index in Box.whole(source.layout.grid).indices()]
    for (index,), outcome in zip(indices, source.read_each(indices), strict=True):
        if isinstance(outcome, Exception):
            raise outcome
        table = source.table(index, outcome.pop())
        rows += row_count(table)
        yield table
    if rows != summary[UNMERGED_ROWS][0]:  # An absent table reads as an empty one.
        raise FailedError(f"Something changed {source.store} during the run. Run the same command again.")
