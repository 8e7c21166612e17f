"""A small map of which stored objects are done and which failed, and its drawing in a terminal."""

import contextlib
import math
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Mask, Shape
from tilewright.core.result import OutputResult, Result, TileFailure, tile_of
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.target import recorded_target
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.conventions.axes import axis_names
from tilewright.storage.locations import store_at
from tilewright.storage.stores.store import Store

_ROWS, _COLUMNS = 12, 64
_DRAWN = 4  # Outputs, when there are several.
_BLOCKS, _ASCII = "·░▒▓█ ", ".:+*# "


@dataclass(frozen=True)
class ChunkMap:
    """Panels of rows of cells. A cell stands for a box of stored objects, which spans every axis not drawn."""

    axes: tuple[int | None, ...]  # Of the array: along the panels, down and across.
    edges: tuple[NDArray[np.int64], ...]  # Along those, in stored objects.
    done: NDArray[np.int64]
    total: NDArray[np.int64]  # Those outside the region or mask count in neither.
    failed: Mask

    @property
    def levels(self) -> NDArray[np.int64]:
        """0 if none of a cell is done, 4 if all is, and its thirds between; 5 if none is selected."""
        thirds = -(-3 * self.done // self.total.clip(1))
        return np.select([self.total == 0, self.done == self.total], [5, 4], thirds)

    def caption(self, labels: Sequence[str], noun: str) -> str:
        ways = zip(self.axes, ("by panel", "down", "across"), strict=True)
        directions = [f"{labels[axis]} {way}" for axis, way in ways if axis is not None]
        least, most = int(self.total.min()), int(self.total.max())
        each = f"one {noun}" if most <= 1 else f"{'up to ' * (least < most)}{most:,} {noun}s"
        return "; ".join(filter(None, [", ".join(directions), f"a cell is {each}"]))


def axis_labels(store: Store, rank: int) -> list[str]:
    names: Sequence[str | None] = ()
    with contextlib.suppress(RefusedError):
        names = axis_names(store, read_metadata(store))
    return [str(names[axis])[:40] if len(names) == rank and names[axis] else f"axis {axis}" for axis in range(rank)]


def failed_boxes(failures: Sequence[TileFailure], stage: str, layout: Layout) -> list[Box]:
    """In stored objects."""
    tiles = (tile_of(each) for each in failures if each.stage == stage)
    return [tile.covering(layout.objects) for tile in tiles if len(tile.start) == len(layout.shape)]


def chunk_map(done: Mask, outside: Mask, failed: Sequence[Box], most: Shape) -> ChunkMap:
    """The masks have the grid's shape, and are not empty. `most` limits the panels, rows and columns."""
    grid = done.shape
    longest = sorted((axis for axis, n in enumerate(grid) if n > 1), key=lambda axis: (grid[axis], axis))
    drawn = sorted(longest[-3 if most[0] > 1 else -2 :])
    axes = (*[None] * (3 - len(drawn)), *drawn)
    lengths = [1 if axis is None else grid[axis] for axis in axes]
    edges = tuple(np.arange(min(n, limit) + 1) * n // min(n, limit) for n, limit in zip(lengths, most, strict=True))
    shape, cuts = [len(each) - 1 for each in edges], edges[3 - len(drawn) :]
    counts, left_out = (_counted(mask, drawn, cuts).reshape(shape) for mask in (done & ~outside, outside))
    total = math.prod(np.ix_(*map(np.diff, edges)), start=np.full((1, 1, 1), done.size // math.prod(lengths)))
    total -= left_out
    marked = np.zeros(counts.shape, bool)
    for box in failed:
        spans = ((0, 1) if axis is None else (box.start[axis], box.stop[axis]) for axis in axes)
        cells = (
            slice(e.searchsorted(a, "right") - 1, e.searchsorted(b)) for e, (a, b) in zip(edges, spans, strict=True)
        )
        marked[tuple(cells)] = True
    return ChunkMap(axes, edges, counts, total, marked & (counts < total))


def _counted(done: Mask, axes: list[int], edges: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Slab by slab along the longest axis first, since the whole mask as integers could take gigabytes."""
    counts: NDArray[Any] = done
    for axis, cuts in sorted(zip(axes, edges, strict=True), key=lambda pair: -done.shape[pair[0]]):
        over = tuple(other for other in range(done.ndim) if other == axis or other not in axes)
        slabs = np.split(counts, cuts[1:-1], axis)
        counts = np.concatenate([slab.sum(over, keepdims=True) for slab in slabs], axis)
    return counts.astype(np.int64)


def _map_lines(chart: ChunkMap, caption: str, encoding: str) -> list[str]:
    try:
        _BLOCKS.encode(encoding)
        marks = _BLOCKS
    except (UnicodeError, LookupError):
        marks, caption = _ASCII, caption.encode("ascii", "replace").decode()
    cells = np.where(chart.failed, "X", np.array(list(marks))[chart.levels])[0]
    # A character is about twice as tall as it is wide.
    width = 2 if cells.shape[1] <= _columns() // 2 else 1
    key = f"{marks[4]} done  {marks[1:4]} partly  {marks[0]} to do  X failed"
    if (chart.total == 0).any():
        key += "  (blank: not selected)"
    printable = "".join(each if each.isprintable() else "?" for each in caption)
    return [f"    {line}".rstrip() for line in (*("".join(row.repeat(width)) for row in cells), key, printable)]


def _columns() -> int:
    return max(min(shutil.get_terminal_size().columns - 5, _COLUMNS), 8)


def terminal_maps(result: Result) -> Callable[[OutputResult], list[str]]:
    """Gives the lines of an output's map. Of several outputs, just the first few that are under way have one."""
    begun = [each for each in result.outputs if each.failures or any(stage.objects.done for stage in each.stages)]
    drawn = result.outputs if len(result.outputs) == 1 else [each for each in begun if each.state != "complete"]
    paths = {each.path for each in drawn[:_DRAWN]}

    def lines(output: OutputResult) -> list[str]:
        if output.path in paths:
            with contextlib.suppress(OSError, RefusedError):  # The counts are worth printing without it.
                return _drawn(store_at(output.path), output)
        return []

    return lines


def _drawn(store: Store, output: OutputResult) -> list[str]:
    """The first stage that is unfinished, or else the last."""
    record = read_record(store)
    if record is None or len(record.stages) != len(output.stages):
        return []
    unfinished = (i for i, stage in enumerate(output.stages) if stage.objects.done < stage.objects.total)
    number = next(unfinished, len(output.stages) - 1)
    stage, layout = output.stages[number], recorded_target(record.stages[number]).layout
    if layout.total < 2:
        return []
    ledger = Ledger(store, record.job_id, number, layout.grid)
    # The counts may say it all, and a large ledger takes a while to read.
    uniform = stage.objects.done in (0, stage.objects.total)
    done = np.full(layout.total, stage.objects.done > 0) if uniform else ledger.recorded()
    failed = failed_boxes(output.failures, stage.name, layout)
    chart = chunk_map(
        done.reshape(layout.grid), ledger.omissions()[OUTSIDE].reshape(layout.grid), failed, (1, _ROWS, _columns())
    )
    caption = chart.caption(axis_labels(store, len(layout.shape)), layout.noun)
    return _map_lines(chart, f"{stage.name}: " * (len(output.stages) > 1) + caption, sys.stdout.encoding or "ascii")
