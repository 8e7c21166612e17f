"""Stages that make a table of each block of an array, and that merge those into one."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Index, Shape, count
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table, TableGrid
from tilewright.storage.arrays.target import TableTarget
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.computation import Computation, Evaluate, Read
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage

TABLES = "tables"  # The input that is an earlier stage's tables.
WORK = f"{CHECKPOINT}/work"
_HELD_CELLS = 1 << 22  # Of tables that wait to be merged.
_SCRATCH_BYTES = 16  # For each element of a block: masks, keys, labels and indices.


@dataclass(frozen=True)
class Blocks:
    shape: Shape
    block: Shape

    @cached_property
    def grid(self) -> Shape:
        return count(self.shape, self.block)

    def cells(self, index: Index) -> Box:
        return Box.cell(index).scaled(self.block).clipped(self.shape)

    def working_bytes(self, itemsizes: Iterable[int]) -> int:
        """An estimate of the memory for analysing a block of arrays with these item sizes."""
        return math.prod(self.block) * sum(2 * itemsize + _SCRATCH_BYTES for itemsize in itemsizes)

    def spans(self, axis: int, blocks: Spans, beyond: int = 0) -> Spans:
        return blocks[0] * self.block[axis], (blocks[1] * self.block[axis] + beyond).clip(max=self.shape[axis])


@dataclass(frozen=True)
class PerBlock(Computation):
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
        raise NotImplementedError


@dataclass(frozen=True)
class OverAll(Computation):
    """Each of its tables depends on all of an earlier stage's."""

    grid: Shape  # Of those.

    @property
    def splittable(self) -> bool:
        return False

    def followers(self, name: str) -> tuple[int | None, ...]:
        return (None,) * len(self.grid)


@dataclass(frozen=True)
class Merge(OverAll):
    """Folds tables as it reads them, so that it holds little more than its result."""

    fold: Callable[[Table], Table]  # Of tables laid end to end.

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: [self._merged(read(TABLES, Box.whole(self.grid)))]

    def _merged(self, tables: Iterable[Table]) -> Table:
        held: list[Table] = []
        room = _HELD_CELLS
        for table in filter(None, tables):
            held.append(table)
            if (room := room - _cells(table)) < 0:
                held = [self.fold(_joined(held))]
                room = max(_HELD_CELLS, _cells(held[0]))
        return self.fold(_joined(held)) if held else {}


def _cells(table: Table) -> int:
    return sum(column.size + 16 for column in table.values())  # An array costs something even when it is empty.


def _joined(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def grouped(table: Table, key: str, reducers: Mapping[str, Any]) -> Table:
    """One row for each value of a column, in rising order. The other columns are reduced by these ufuncs."""
    order = np.argsort(table[key], kind="stable")
    keys = table[key][order]
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])
    return {key: keys[starts], **{name: each.reduceat(table[name][order], starts) for name, each in reducers.items()}}


def table_stage(name: str, inputs: Mapping[str, Source], computation: Computation, grid: Shape) -> Stage:
    target = TableTarget(TableGrid.of(grid), f"{WORK}/{name.replace(' ', '-')}")
    grain = grid if isinstance(computation, OverAll) else (1,) * len(grid)
    return Stage(name, inputs, computation, target, grain=grain)


def merged_tables(stages: Iterable[Stage], output: Store) -> list[Table]:
    """Reads the one table of each stage that merges."""
    merges = (stage.target for stage in stages if isinstance(stage.computation, Merge))
    sources = (target.source(output) for target in merges if isinstance(target, TableTarget))
    return [source.table((0,), source.read([(0,)])[0]) for source in sources]
