"""Decides which of a tile's rows are its own, and moves them into the array's frame.

Pixel i reaches from i - 0.5 to i + 0.5. Two tiles compute a position in different frames, so rounding may put it on
either side of their seam. Both therefore keep the rows within `SLACK` of it, and `SeamRows` drops the second copy.

Positions become int64 or float64. One beyond the array's edge is kept, unless `mode` has padded the tile there. An axis
needs no column if tiles hold it whole. With `halo=None` none does, so a row may describe a whole tile.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import WrongResultError
from tilewright.core.grid import Box, Index, Mask
from tilewright.storage.arrays.tables import Table, row_count, rows_of
from tilewright.tasks.analysis.blocks import Blocks
from tilewright.tasks.analysis.rows.columns import PIXEL, VALUES, Columns, as_stored
from tilewright.tasks.steps.task_table import TableOperation

SLACK = 2.0**-9  # In pixels. It is eight steps of a float32 below 4,096.
_TO_PIXEL = 0.5 + 0.7 * SLACK  # Positions of exactly a half are common, so rounding must not decide their pixel.


@dataclass(frozen=True)
class Placing:
    """Places the rows of a task that is given these tiles."""

    task: TableOperation
    tiles: Blocks
    region: Box | None  # The pixels whose rows are wanted.

    def table(self, columns: Columns, core: Box, given: Box) -> Table:
        """The table of a tile, from what the task returned for `given`, which is `core` with its halo."""
        if not columns:
            return {}
        columns, count = dict(columns), len(next(iter(columns.values())))
        pixels, is_kept = np.zeros(count, np.int64), np.ones(count, bool)
        for axis, length in enumerate(self.tiles.shape):
            pixels *= length
            name = self._position_name(columns, axis) if count else None
            if name is None:
                pixels += core.start[axis]
                continue
            positions = self._positions(name, columns[name], axis, given) + given.start[axis]
            columns[name] = np.ma.MaskedArray(positions)
            # Where the tile has no halo, no other tile sees what it does.
            if given.start[axis] < core.start[axis]:
                is_kept &= positions >= core.start[axis] - 0.5 - SLACK
            if given.stop[axis] > core.stop[axis]:
                wraps = self.task.mode == "wrap" and core.stop[axis] == length  # The first tile has that seam's rows.
                is_kept &= positions <= core.stop[axis] - 0.5 + (-SLACK if wraps else SLACK)
            pixel = np.floor(positions + _TO_PIXEL).astype(np.int64).clip(0, length - 1)
            if self.region:
                is_kept &= (pixel >= self.region.start[axis]) & (pixel < self.region.stop[axis])
            pixels += pixel
        return {PIXEL: pixels[is_kept]} | as_stored({name: column[is_kept] for name, column in columns.items()})

    def _position_name(self, columns: Columns, axis: int) -> str | None:
        """The column of positions along an axis. It may be left out if every tile has just the whole axis."""
        names = self.task.position_names[axis]
        found = [name for name in names if name in columns]
        if len(found) > 1:
            raise WrongResultError(
                f"{self.task.name} returned both {found[0]!r} and {found[1]!r} for one axis. Keep one."
            )
        is_whole = self.tiles.grid[axis] == 1 and not (self.task.mode and self.task.halo[axis])
        if not (found or is_whole) and self.task.needs_positions:
            raise WrongResultError(
                f"{self.task.name} returned no column {names[0]!r}, but only {', '.join(map(repr, columns))}. Its rows "
                f"need their positions in the tile along that axis. If the task needs the whole axis, declare "
                f"drop_axes={axis}. If its rows describe a whole tile, declare halo=None."
            )
        return next(iter(found), None)

    def _positions(self, name: str, column: np.ma.MaskedArray[Any, Any], axis: int, given: Box) -> NDArray[Any]:
        """A column of positions in the tile, in a type that holds those in the array too."""
        if column.dtype.kind not in "iuf" or column.mask.any() or not np.isfinite(column.data).all():
            raise WrongResultError(
                f"{self.task.name} returned the column {name!r}, which is named as an axis, so it needs a finite "
                "number in every row. Leave out the rows that have no position, or rename the column."
            )
        length, margin = given.shape[axis], max(self.task.halo[axis], 1)
        for position in (column.data.min().item(), column.data.max().item()):
            if not -margin - 0.5 <= position <= length + margin:
                raise WrongResultError(
                    f"{self.task.name} returned {name}={position:g}, far outside its tile, which is {length:,} long. "
                    "Return positions in pixels of the tile, without context.origin, and leave out failed fits."
                )
        return np.asarray(column.data, np.float64 if column.dtype.kind == "f" else np.int64)


class SeamRows:
    """Drops the rows on a seam that an earlier tile has too. It holds those of about one layer of tiles."""

    def __init__(self, placing: Placing) -> None:
        self._tiles = placing.tiles
        self._names = [[VALUES + name for name in names] for names in placing.task.position_names]
        self._axes = [axis for axis, count in enumerate(self._tiles.grid) if count > 1 and placing.task.halo[axis]]
        self._held: dict[Index, NDArray[np.float64]] = {}  # The positions of each tile's rows on its seams.

    def without_repeats(self, index: Index, table: Table) -> Table:
        """A tile's table, less the repeated rows. Call it for the tiles in C order."""
        if not (self._axes and row_count(table)):
            return table
        core = self._tiles.box(index)
        columns = [next((table[name] for name in names if name in table), None) for names in self._names]
        on_seam = np.zeros(row_count(table), bool)
        for axis in self._axes:
            for edge in (core.start[axis], core.stop[axis]):
                on_seam |= np.abs(np.asarray(columns[axis]) - (edge - 0.5)) <= 2 * SLACK
        if not len(rows := np.flatnonzero(on_seam)):
            return table

        positions = np.stack([np.zeros(len(rows)) if each is None else each[rows] for each in columns], 1, dtype=float)
        steps = [(-1, 0, 1) if axis in self._axes else (0,) for axis in range(len(index))]
        around = [tuple(np.add(index, step).tolist()) for step in itertools.product(*steps)]
        for stale in list(itertools.takewhile(lambda held: held < around[0], self._held)):
            del self._held[stale]
        earlier = [self._held[each] for each in around if each in self._held]
        repeats = _paired(positions, np.concatenate(earlier)) if earlier else np.zeros(len(rows), bool)
        self._held[index] = positions[~repeats]
        return rows_of(table, np.delete(np.arange(len(on_seam)), rows[repeats]))


def _paired(positions: NDArray[np.float64], earlier: NDArray[np.float64]) -> Mask:
    """Which positions have a partner within `SLACK` among the earlier ones. The nearest pair up first, one to one."""
    from scipy.spatial import KDTree

    pairs = KDTree(positions).sparse_distance_matrix(KDTree(earlier), SLACK, p=np.inf, output_type="ndarray")
    is_paired, taken = np.zeros(len(positions), bool), set()
    for own, other, _ in np.sort(pairs, order=["v", "i", "j"]).tolist():
        if not is_paired[own] and other not in taken:
            is_paired[own] = True
            taken.add(other)
    return is_paired
