"""Fills the holes of a whole array in three stages: find each block's background, join it up, and fill its holes.

A block's first table is that of `Components`, with these columns too:

    lowest, highest    The walls of each border component.
    inner holes        Whether any hole lies wholly within the block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.errors import FailedError
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.blocks import TABLES, BlockComputation, GlobalComputation, table_stage
from tilewright.tasks.analysis.holes.walls import WallFinder, Walls
from tilewright.tasks.analysis.label.components import foreground
from tilewright.tasks.analysis.label.stages import SOURCE_CHANGED, PaintComponents, join_borders
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import SOURCE, Evaluate, Read
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.steps.step import JobChain


def hole_stages(finder: WallFinder, source: Source, nodata: float | None, job: JobChain, suffix: str) -> list[Stage]:
    """The three stages that fill the holes of `source`. Their names end with `suffix`."""
    blocks = finder.labeller.blocks
    finding = _FindBackground(blocks, finder, nodata)
    find = table_stage(f"find background{suffix}", {SOURCE: source}, finding, blocks.grid)
    joining = _JoinBackground(blocks.grid, finder)
    join = table_stage(f"join background{suffix}", {TABLES: find.target.source(job.output)}, joining, blocks.grid)
    inputs = {SOURCE: source, TABLES: join.target.source(job.output)}
    filling = _FillHoles(finder.labeller, finder, nodata)
    return [find, join, Stage(f"fill holes{suffix}", inputs, filling, job.target, job.selection, blocks.block)]


@dataclass(frozen=True)
class _FindBackground(BlockComputation):
    """The first stage. It makes the table of each block's background, which is empty if there is nothing else."""

    finder: WallFinder
    nodata: float | None

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        return self.finder.labeller.extent_spans(axis, spans)

    def constant_result(self, value: Any) -> Any:
        return None if foreground(np.asarray(value), self.nodata) else np.uint8(0)

    def table(self, index: Index, read: Read) -> Table:
        labeller = self.finder.labeller
        values = read(SOURCE, labeller.extent(index))
        background = ~foreground(values, self.nodata)
        if background.all():
            return {}
        components = labeller.find(background, index)
        if components is None:
            nothing = np.zeros(0, np.int64)
            return {"first": nothing, "size": nothing, **Walls.none(0, self.finder.dtype)._asdict()}
        walls = self.finder.find(values, background, components, index)
        table = {name: column for name, column in components.table.items() if not name.startswith("run ")}
        border = Walls(walls.lowest[components.border], walls.highest[components.border])
        return {**table, **border._asdict(), "inner holes": np.array([walls.fills[components.inner].any()], np.uint8)}


@dataclass(frozen=True)
class _JoinBackground(GlobalComputation):
    """The second stage. It joins the border components of all blocks, and finds which of them are holes.

    A block's table has the value that each is filled with, in "fills". It is empty if the block has nothing to fill.
    """

    finder: WallFinder

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: self._tables(read)

    def _tables(self, read: Read) -> Iterator[Table]:
        grid = Box.whole(self.grid)
        block_walls: list[Walls] = []
        has_inner_holes: list[bool] = []

        def noting_walls() -> Iterator[Table]:
            for index, stored in zip(grid.indices(), read(TABLES, grid), strict=True):
                table = stored or self.finder.empty_block_table(index)
                block_walls.append(Walls(table["lowest"].copy(), table["highest"].copy()))
                has_inner_holes.append(bool(np.any(table.get("inner holes", False))))
                yield table

        border = join_borders(self.finder.labeller.blocks, noting_walls())
        walls = Walls.none(len(border.size), self.finder.dtype)
        walls.add(border.component_objects, Walls(*map(np.concatenate, zip(*block_walls, strict=True))))
        fills = np.split(walls.fills[border.component_objects], border.block_offsets[1:-1])
        for block_fills, has_inner in zip(fills, has_inner_holes, strict=True):
            yield {"fills": block_fills} if has_inner or block_fills.any() else {}


@dataclass(frozen=True)
class _FillHoles(PaintComponents):
    """The third stage. It fills the holes, and finds a block's background again only if that block has any."""

    finder: WallFinder
    nodata: float | None

    def constant_result(self, value: Any) -> Any:
        """The result of absent chunks. It holds where the tables are absent too, so not within a large hole."""
        return self._unfilled(np.full(1, value))[0]

    def start(self, device: Device) -> Evaluate:
        return self._filled

    def _unfilled(self, values: Array) -> Array:
        """What these values are in the result, unless they lie in a hole."""
        return values if self.finder.keeps_labels else foreground(values, self.nodata).astype(self.finder.dtype)

    def _filled(self, box: Box, read: Read, run: TileRun) -> Array:
        labeller, xp = self.labeller, run.device.xp
        covering = box.covering(labeller.blocks.block)
        result = xp.empty(box.shape, self.finder.dtype)
        for index, table in zip(covering.indices(), read(TABLES, covering), strict=True):
            extent, part = labeller.extent(index), labeller.blocks.box(index).overlap(box)
            values = read(SOURCE, extent)
            own = self._unfilled(values[part.slices(extent)])
            if table:
                own = xp.where(own == 0, self._fills(values, index, table, part), own)
            result[part.slices(box)] = own
        return result

    def _fills(self, values: Array, index: Index, table: Table, part: Box) -> Array:
        """For each pixel of a part of a block, what it is filled with, or 0. `values` span the block's extent."""
        labeller = self.labeller
        background = ~foreground(values, self.nodata)
        components = labeller.find(background, index)
        if components is None or len(components.border) != len(table["fills"]):
            raise FailedError(SOURCE_CHANGED)
        fills = self.finder.find(values, background, components, index).fills
        fills[components.border] = table["fills"]
        return components.paint(fills, part.slices(labeller.extent(index)))
