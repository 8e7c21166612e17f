"""The stages of a table task: one stores the rows of each tile, and one finds the columns of them all."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table, row_count
from tilewright.storage.outputs.files.table_files import FileTable
from tilewright.storage.outputs.files.table_sorting import TableSorter
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import (
    TABLES,
    Blocks,
    GlobalComputation,
    block_tables,
    merged_tables,
    summary_stage,
    table_stage,
)
from tilewright.tasks.analysis.rows.columns import PIXEL, checked_columns
from tilewright.tasks.analysis.rows.joining import JoinedColumns, summarise
from tilewright.tasks.analysis.rows.placing import Placing, SeamRows
from tilewright.tasks.compute.chain import Chain, ChainTables
from tilewright.tasks.compute.computation import Evaluate, Read
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.steps.task_table import TableOperation

_FEW_CHANNELS = 16  # A tile holds so many whole by default, since most tasks take them together.


def _task_of(chain: Chain) -> TableOperation:
    task = chain.operations[-1]
    assert isinstance(task, TableOperation)
    return task


def default_tile(chain: Chain, layout: Layout) -> Shape:
    """The tile of a chain's table task, whose input would have this layout. Only the job may decide it."""
    least = count_chunks(tuple(2 * halo for halo in _task_of(chain).halo), layout.chunks)
    tile = list(map(max, choose_block(layout), Box.whole(least).scaled(layout.chunks).shape))
    channel = chain.descriptions[-1].channel
    if channel is not None and layout.shape[channel] <= _FEW_CHANNELS:
        tile[channel] = layout.shape[channel]
    return tuple(tile)


@dataclass(frozen=True)
class TileRows(ChainTables):
    """Applies a chain that ends in a table task, and makes a table of each tile's own rows."""

    placing: Placing

    @classmethod
    def of(cls, chain: Chain, tile: Shape, selection: Selection | None) -> "TileRows":
        """The computation with this tile, but for the axes that the task needs whole."""
        task, shape = _task_of(chain), chain.descriptions[-1].shape
        tile = tuple(max(n if axis in task.whole_axes else min(tile[axis], n), 1) for axis, n in enumerate(shape))
        return cls(chain, Placing(task, Blocks(shape, tile), selection.region if selection else None))

    @property
    def blocks(self) -> Blocks:
        """The tiles, without their halos."""
        return self.placing.tiles

    @property
    def tile(self) -> Shape:
        return self.blocks.block

    @property
    def expansion(self) -> float:
        return math.prod(self.tile) * self.chain.expansion

    def reach_boxes(self, name: str, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        return self.chain.reach_boxes(name, [self.blocks.spans(axis, spans) for axis, spans in enumerate(boxes)], shape)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self.chain.working_bytes(self.blocks.box(box.start), itemsizes)

    def start(self, device: Device) -> Evaluate:
        call = self.chain.start_last_call(device)

        def tables(box: Box, read: Read, run: TileRun) -> Iterator[Table]:
            for core in map(self.blocks.box, box.indices()):
                columns = checked_columns(self.placing.task.name, call(core, read, run))
                yield self.placing.table(columns, core, self.chain.input_tile(len(self.operations) - 1, core).box)

        return tables

    def stages(
        self, name: str, sources: Mapping[str, Source], selection: Selection | None, checkpoint: Store
    ) -> list[Stage]:
        """The job's stages. `selection` is in pixels of the task's input."""
        rows = replace(table_stage("rows", sources, self, self.blocks.grid), name=name)
        if selection:
            rows = replace(rows, selection=self._of_tiles(selection))
        return [
            rows,
            summary_stage("join columns", rows, _Summary(self.blocks.grid, self.placing.task.name), checkpoint),
        ]

    def _of_tiles(self, selection: Selection) -> Selection:
        """A selection of pixels as one of the grid of tiles."""
        tile = self.tile
        axes = tuple(
            axis if axis.output_axis is None else axis._replace(scale=axis.scale / tile[axis.output_axis])
            for axis in selection.axes
        )
        return Selection(selection.region and selection.region.covering(tile), selection.mask, axes, selection.unset)

    def whole_table(self, stages: Sequence[Stage], staging: Staging, interrupt: InterruptCheck) -> FileTable:
        """The table of the whole array, once the stages are done."""
        (summary,) = merged_tables(stages, staging.store)
        summary = summary or summarise(self.placing.task.name, [])
        joined, seams = JoinedColumns(summary, self.placing.task.position_names), SeamRows(self.placing)
        tiles = zip(Box.whole(self.blocks.grid).indices(), block_tables(stages[0], staging.store, summary), strict=True)
        tables = (joined.conformed(seams.without_repeats(index, table)) for index, table in tiles if row_count(table))
        parts = TableSorter(PIXEL, joined.arranged, staging, interrupt).parts(tables)
        return FileTable(joined.empty, map(joined.for_file, parts), marks_utf8=not joined.is_ascii)


@dataclass(frozen=True)
class _Summary(GlobalComputation):
    """Finds the columns of all tiles, with their common types, and counts the rows."""

    task: str

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: [summarise(self.task, read(TABLES, Box.whole(self.grid)))]
