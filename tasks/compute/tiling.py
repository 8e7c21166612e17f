"""Cuts a stage into numbered units, in an order that lets a worker reuse its neighbours' chunks."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape, count, replaced
from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.compute.job import Stage

CACHE_SHARE, COMPUTE_SHARE = 0.45, 0.2  # Of a worker's memory budget.
_TILE_BYTES = {True: 256 << 20, False: 8 << 20}  # On a GPU, and not.
_TILES_IN_BUDGET = 48
_BLOCK_CELLS = 1 << 24
_MOST_CHUNKS = 1024  # In a tile, since small chunks cost by number rather than size.
_FEWEST_UNITS = 32  # So that a small job still shows progress, spreads out and resumes part-way.
_WIDE_MARGIN = 32  # Filters that reach further would spend most of their work on an ordinary tile's halo.


@dataclass(frozen=True)
class Tiling:
    """A unit is a box of whole stored objects: one tile, or one shard that holds several.

    Units are numbered panel by panel. A panel runs the length of the axis `order[0]`, and is
    thin enough that a layer of it is still cached when the next layer needs its halo.
    """

    layout: Layout
    tile: Shape
    panel: Shape  # In units.
    order: tuple[int, ...]  # The axes, slowest first.

    @cached_property
    def unit(self) -> Shape:
        """In stored objects."""
        return count(self.tile, self.layout.objects)

    @cached_property
    def grid(self) -> Shape:
        return count(self.layout.grid, self.unit)

    @property
    def total(self) -> int:
        return math.prod(self.grid)

    def position(self, number: Any) -> list[Any]:
        """Where a unit, or each of an array of units, lies in the grid of units."""
        extent: list[Any] = list(self.grid)
        position: list[Any] = [0] * len(extent)
        for axis in self.order:
            panel, number = divmod(number, math.prod(extent) // extent[axis] * self.panel[axis])
            position[axis] = panel * self.panel[axis]
            extent[axis] = np.minimum(self.panel[axis], self.grid[axis] - position[axis])
        for axis in reversed(self.order):
            number, offset = divmod(number, extent[axis])
            position[axis] = position[axis] + offset
        return position

    def objects(self, number: int) -> Box:
        return Box.cell(tuple(map(int, self.position(number)))).scaled(self.unit).clipped(self.layout.grid)

    def cells(self, objects: Box) -> Box:
        return objects.scaled(self.layout.objects).clipped(self.layout.shape)

    def pending(self, done: NDArray[np.bool_]) -> range | NDArray[np.int64]:
        """The numbers of the units with an object that is not done."""
        if not done.any():
            return range(self.total)
        wanted = ~done.reshape(self.layout.grid)
        for axis, step in enumerate(self.unit):
            wanted = np.logical_or.reduceat(wanted, np.arange(0, wanted.shape[axis], step), axis)
        blocks = (np.arange(at, min(at + (1 << 18), self.total)) for at in range(0, self.total, 1 << 18))
        return np.concatenate([block[wanted[tuple(self.position(block))]] for block in blocks])


def check_tile(tile: Shape, layout: Layout) -> None:
    if any(t % c and t < n for t, c, n in zip(tile, layout.chunks, layout.shape, strict=True)):
        aligned = Box.whole(count(tile, layout.chunks)).scaled(layout.chunks).shape
        raise RefusedError(
            f"A tile of {format_shape(tile)} does not align with the output's chunks of {format_shape(layout.chunks)}, "
            f"so two tiles would write one chunk. Use a multiple, such as --tile {format_shape(aligned)}."
        )


def chunks_needed(stage: Stage, name: str, shape: Shape) -> int:
    """The most chunks of an input that a box of this shape, on a grid of such boxes, can need."""
    layout, most = stage.inputs[name].layout, 1
    whole = Box.whole(stage.target.layout.shape)
    for start, stop in stage.spans(name, whole, shape, layout.chunks):
        most *= int((stop - start).max())
    return most


def bytes_needed(stage: Stage, shape: Shape) -> int:
    return sum(chunks_needed(stage, name, shape) * source.layout.chunk_bytes for name, source in stage.arrays.items())


def working_bytes(stage: Stage, shape: Shape) -> int:
    """The memory that evaluating a box of this shape takes in the middle of the array, where its halo is largest."""
    whole = stage.target.layout.shape
    box = Box.cell(tuple((n - 1) // 2 for n in count(whole, shape))).scaled(shape).clipped(whole)
    return stage.computation.working_bytes(box, {name: s.layout.dtype.itemsize for name, s in stage.arrays.items()})


def _aligned(tile: Shape, layout: Layout) -> Shape:
    return Box.whole(count(tuple(map(min, tile, layout.shape)), layout.chunks)).scaled(layout.chunks).shape


def smallest_tile(stage: Stage, tile: Shape | None) -> Shape:
    """It spans each new axis, which would otherwise be computed again for every chunk along it."""
    layout = stage.target.layout
    if stage.grain or (tile and not stage.computation.splittable):
        return _aligned(stage.grain or tile or (), layout)
    least = (layout.chunks[axis] if axis in stage.divisible else n for axis, n in enumerate(layout.shape))
    return _aligned(tuple(least), layout)


def plan_tiling(stage: Stage, tile: Shape | None, memory: int, *, gpu: bool) -> Tiling:
    layout = stage.target.layout
    rank = len(layout.shape)
    if not layout.total:
        return Tiling(layout, layout.chunks, (1,) * rank, tuple(range(rank)))
    if tile is None or stage.grain:
        tile = _choose_tile(stage, min(_TILE_BYTES[gpu], memory // _TILES_IN_BUDGET), memory)
        tile = _widened(stage, tile, memory)
    tile = _aligned(tuple(map(max, tile, smallest_tile(stage, tile))), layout)
    grid = count(layout.grid, count(tile, layout.objects))
    tiling = Tiling(layout, tile, grid, tuple(sorted(range(rank), key=lambda axis: -grid[axis])))
    while max(across := replaced(tiling.panel, tiling.order[0], 1)) > 1:
        if bytes_needed(stage, layer(tiling)) <= 0.75 * CACHE_SHARE * memory:
            break
        axis = across.index(max(across))
        tiling = Tiling(layout, tile, replaced(tiling.panel, axis, -(-across[axis] // 2)), tiling.order)
    return tiling


def layer(tiling: Tiling) -> Shape:
    """The cells of one layer of a panel."""
    units = Box.whole(replaced(tiling.panel, tiling.order[0], 1))
    return units.scaled(tiling.unit).scaled(tiling.layout.objects).shape


def _choose_tile(stage: Stage, target_bytes: int, memory: int) -> Shape:
    """Doubles a chunk, each time along the axis that most lowers the cost of halos and partly used chunks."""
    layout = stage.target.layout
    widest = max(each.dtype.itemsize for each in (layout, *(source.layout for source in stage.arrays.values())))
    most_cells = min(target_bytes / widest / stage.computation.expansion, _MOST_CHUNKS * math.prod(layout.chunks))
    tile = smallest_tile(stage, None)

    def waste(shape: Shape) -> tuple[float, int]:
        cells = math.prod(map(min, shape, layout.shape))
        return bytes_needed(stage, shape) / cells, max(shape)

    while True:
        larger = [
            _doubled(tile, axis, layout) for axis in reversed(range(len(tile))) if tile[axis] < layout.shape[axis]
        ]
        larger = [
            shape
            for shape in larger
            if math.prod(shape) <= most_cells
            and math.prod(count(layout.shape, shape)) >= _FEWEST_UNITS
            and bytes_needed(stage, shape) <= max(CACHE_SHARE * memory / 2, bytes_needed(stage, tile))
        ]
        if not larger:
            return tile
        tile = min(larger, key=waste)


def _widened(stage: Stage, tile: Shape, memory: int) -> Shape:
    """Doubles a tile until it is as long as wide filters reach, or the memory is used. Each tile repeats its halo."""
    layout = stage.target.layout
    goals = {axis: min(n, layout.shape[axis]) for axis, n in enumerate(stage.computation.margin) if n > _WIDE_MARGIN}
    while short := [axis for axis, goal in goals.items() if tile[axis] < goal]:
        larger = _doubled(tile, min(short, key=lambda axis: tile[axis] / goals[axis]), layout)
        if (
            math.prod(count(larger, layout.chunks)) > _MOST_CHUNKS
            or bytes_needed(stage, larger) > CACHE_SHARE * memory
            or working_bytes(stage, larger) > COMPUTE_SHARE * memory
        ):
            break
        tile = larger
    return tile


def choose_block(layout: Layout) -> Shape:
    """The cells behind one table. Unlike a tile it is part of the checkpoint, so only the layout may decide it."""
    block = tuple(map(min, layout.chunks, (max(n, 1) for n in layout.shape)))
    while True:
        growing = (axis for axis in reversed(range(len(block))) if block[axis] < layout.shape[axis])
        larger = [
            shape
            for shape in (_doubled(block, axis, layout) for axis in sorted(growing, key=block.__getitem__))
            if math.prod(shape) <= min(_BLOCK_CELLS, _MOST_CHUNKS * math.prod(layout.chunks))
            and math.prod(count(layout.shape, shape)) >= _FEWEST_UNITS
        ]
        if not larger:
            return block
        block = larger[0]


def _doubled(tile: Shape, axis: int, layout: Layout) -> Shape:
    """About twice as long, stopping at a shard's length on the way, and at the array's."""
    chunk, shard = layout.chunks[axis], layout.objects[axis]
    length = min(2 * tile[axis], shard) if tile[axis] < shard else 2 * tile[axis]
    step = shard if length > shard else chunk
    return replaced(tile, axis, min(length, -(-layout.shape[axis] // step) * step))
