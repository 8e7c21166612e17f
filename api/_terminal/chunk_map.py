"""A small map of which chunks or shards are done and which failed, for `status` and `report` to draw."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Mask
from tilewright.core.result import TileFailure, failed_tile
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.target import recorded_target
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.axes import axis_names
from tilewright.storage.stores.store import Store

# The levels of a map's cell. Between the first two, 1, 2 and 3 are the thirds of a cell that is partly done.
LEVEL_TO_DO = 0
LEVEL_DONE = 4
LEVEL_NOT_SELECTED = 5


class MapSize(NamedTuple):
    """How many cells a map has in each of its three directions."""

    panels: int
    rows: int
    columns: int


@dataclass(frozen=True)
class ChunkMap:
    """A stage's progress, as panels of rows of cells.

    A cell stands for a box of stored objects, which spans every axis that is not drawn. Stored objects outside the
    job's region or mask are not counted.
    """

    axes: tuple[int | None, ...]  # The array's axis along the panels, down and across. None for an unused direction.
    edges: tuple[NDArray[np.int64], ...]  # The cells' boundaries in each of those directions, in stored objects.
    done: NDArray[np.int64]  # For each cell, how many of its stored objects are done.
    total: NDArray[np.int64]  # For each cell, how many stored objects it has.
    failed: Mask  # The unfinished cells that a failed tile touches.

    @property
    def levels(self) -> NDArray[np.int64]:
        """How far each cell has got, from LEVEL_TO_DO to LEVEL_DONE in thirds, or else LEVEL_NOT_SELECTED."""
        thirds = -(-3 * self.done // self.total.clip(1))  # Rounded up, so that any progress shows.
        return np.select([self.total == 0, self.done == self.total], [LEVEL_NOT_SELECTED, LEVEL_DONE], thirds)

    def caption(self, labels: Sequence[str], noun: str) -> str:
        """Says which way the axes run and what a cell stands for, as in "y down, x across; a square is one chunk"."""
        fewest, most = int(self.total.min()), int(self.total.max())
        if most <= 1:
            scale = f"a square is one {noun}"
        elif fewest < most:
            scale = f"a square is up to {most:,} {noun}s"
        else:
            scale = f"a square is {most:,} {noun}s"
        pairs = zip(self.axes, ("by panel", "down", "across"), strict=True)
        directions = ", ".join(f"{labels[axis]} {direction}" for axis, direction in pairs if axis is not None)
        return f"{directions}; {scale}" if directions else scale


def axis_labels(store: Store, record: JobRecord, number: int) -> list[str]:
    """What to call each axis of a stage in a caption: its name in the output, or else "axis 0" and so on."""
    names: Sequence[str | None] = ()
    with contextlib.suppress(RefusedError):
        names = axis_names(store, read_metadata(store))
    rank = len(recorded_target(record.stages[number]).layout.shape)
    has_source_order = "axis order" in record.identity and record.main_stage in record.stages[number + 1 :]
    if len(names) != rank or has_source_order:
        names = [None] * rank
    return [str(name)[:40] if name else f"axis {axis}" for axis, name in enumerate(names)]


def failed_boxes(failures: Sequence[TileFailure], stage: str, layout: Layout) -> list[Box]:
    """The failed tiles of one stage, as boxes on its grid of stored objects."""
    tiles = (failed_tile(failure) for failure in failures if failure.stage == stage)
    return [tile.covering(layout.stored_object_shape) for tile in tiles if len(tile.start) == len(layout.shape)]


def build_chunk_map(done: Mask, outside: Mask, failed: Sequence[Box], max_size: MapSize) -> ChunkMap:
    """Reduces a grid of stored objects to a map of its longest axes.

    The masks have the grid's shape, and are not empty.
    """
    grid = done.shape
    by_length = sorted((axis for axis, length in enumerate(grid) if length > 1), key=lambda axis: (grid[axis], axis))
    drawn_axes = sorted(by_length[-3:] if max_size.panels > 1 else by_length[-2:])
    unused = 3 - len(drawn_axes)
    axes = (None,) * unused + tuple(drawn_axes)
    lengths = [1 if axis is None else grid[axis] for axis in axes]
    shape = [min(length, limit) for length, limit in zip(lengths, max_size, strict=True)]
    edges = tuple(np.arange(cells + 1) * length // cells for length, cells in zip(lengths, shape, strict=True))

    done_counts = _count_per_cell(done & ~outside, drawn_axes, edges[unused:]).reshape(shape)
    outside_counts = _count_per_cell(outside, drawn_axes, edges[unused:]).reshape(shape)
    depths, heights, widths = np.ix_(*map(np.diff, edges))
    undrawn_size = done.size // math.prod(lengths)
    totals = depths * heights * widths * undrawn_size - outside_counts

    touched = np.zeros(shape, bool)
    for box in failed:
        cells = []
        for axis, boundaries in zip(axes, edges, strict=True):
            start, stop = (0, 1) if axis is None else (box.start[axis], box.stop[axis])
            cells.append(slice(boundaries.searchsorted(start, "right") - 1, boundaries.searchsorted(stop)))
        touched[tuple(cells)] = True
    return ChunkMap(axes, edges, done_counts, totals, failed=touched & (done_counts < totals))


def _count_per_cell(mask: Mask, axes: list[int], edges: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Counts a mask's true entries between these edges along these axes, and over the whole of every other axis.

    It goes slab by slab, along the longest axis first, since the whole mask as integers could take gigabytes.
    """
    counts: NDArray[Any] = mask
    for axis, boundaries in sorted(zip(axes, edges, strict=True), key=lambda pair: -mask.shape[pair[0]]):
        summed_axes = tuple(other for other in range(mask.ndim) if other == axis or other not in axes)
        slabs = np.split(counts, boundaries[1:-1], axis)
        counts = np.concatenate([slab.sum(summed_axes, keepdims=True) for slab in slabs], axis)
    return counts.astype(np.int64)
