"""Cuts a stage into numbered units, in an order that lets a worker reuse its neighbours' chunks."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape, count_chunks, replace_axis
from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.compute.chain import ChainTables
from tilewright.tasks.compute.job import Stage

CACHE_SHARE = 0.4  # The part of a worker's memory budget that is for cached chunks.
COMPUTE_SHARE = 0.2  # The part of a worker's memory budget that is for the steps' arrays.
_GPU_TILE_BYTES = 256 << 20  # The size that a tile grows to on a GPU.
_CPU_TILE_BYTES = 8 << 20  # The size that a tile grows to on a CPU.
_TILES_IN_BUDGET = 48  # It grows no further than lets so many tiles fit in the memory budget.
_MAX_BLOCK_ELEMENTS = 1 << 24
_MAX_BLOCK_CHUNKS = 1024
_MAX_TILE_CHUNKS = 4096  # Small chunks cost by number rather than size.
_MIN_UNITS = 32  # So that a small job still shows progress, spreads out and resumes part-way.
_WIDE_HALO = 32  # Filters that reach further would spend most of their work on an ordinary tile's halo.
_UNITS_PER_BATCH = 1 << 18  # The most units whose positions are worked out at once.


@dataclass(frozen=True)
class Tiling:
    """The division of a stage's target into numbered units of work.

    A unit is a box of whole stored objects: one tile, or one shard that holds several.

    Units are numbered panel by panel. A panel runs the length of the axis `order[0]`, and is
    thin enough that a layer of it is still cached when the next layer needs its halo.
    """

    layout: Layout  # The target's layout.
    tile: Shape  # A tile's shape, in elements.
    panel: Shape  # A panel's shape, in units.
    order: tuple[int, ...]  # The axes, slowest first.

    @cached_property
    def unit(self) -> Shape:
        """A unit's shape, in stored objects."""
        return count_chunks(self.tile, self.layout.stored_object_shape)

    @cached_property
    def grid(self) -> Shape:
        """The number of units along each axis."""
        return count_chunks(self.layout.grid, self.unit)

    @property
    def total(self) -> int:
        """The number of units."""
        return math.prod(self.grid)

    def position(self, number: Any) -> list[Any]:
        """Where a unit, or each of an array of units, lies in the grid of units."""
        extent: list[Any] = list(self.grid)
        position: list[Any] = [0] * len(extent)
        # First find the panel, one axis at a time. `extent` narrows to its shape, which is smaller at the grid's edge.
        for axis in self.order:
            units_per_slab = math.prod(extent) // extent[axis] * self.panel[axis]
            slab, number = divmod(number, units_per_slab)
            position[axis] = slab * self.panel[axis]
            extent[axis] = np.minimum(self.panel[axis], self.grid[axis] - position[axis])
        # Then find the unit within that panel.
        for axis in reversed(self.order):
            number, offset = divmod(number, extent[axis])
            position[axis] = position[axis] + offset
        return position

    def unit_box(self, number: int) -> Box:
        """The box of stored objects that make up a unit."""
        return Box.single(tuple(map(int, self.position(number)))).scaled(self.unit).clipped(self.layout.grid)

    def element_box(self, stored_objects: Box) -> Box:
        """The elements that a box of stored objects holds."""
        return stored_objects.scaled(self.layout.stored_object_shape).clipped(self.layout.shape)

    def pending(self, done: NDArray[np.bool_]) -> range | NDArray[np.int64]:
        """The numbers of the units with a stored object that is not done."""
        if not done.any():
            return range(self.total)
        is_pending = ~done.reshape(self.layout.grid)
        for axis, step in enumerate(self.unit):  # From a flag for each stored object to one for each unit.
            is_pending = np.logical_or.reduceat(is_pending, np.arange(0, is_pending.shape[axis], step), axis)
        pending = []
        for start in range(0, self.total, _UNITS_PER_BATCH):
            numbers = np.arange(start, min(start + _UNITS_PER_BATCH, self.total))
            pending.append(numbers[is_pending[tuple(self.position(numbers))]])
        return np.concatenate(pending)


def check_tile(tile: Shape, layout: Layout) -> None:
    """Refuses a tile whose edge would fall inside a chunk of the output."""
    lengths = zip(tile, layout.chunks, layout.shape, strict=True)
    if any(length % chunk and length < array_length for length, chunk, array_length in lengths):
        aligned = Box.whole(count_chunks(tile, layout.chunks)).scaled(layout.chunks).shape
        raise RefusedError(
            f"A tile of {format_shape(tile)} does not align with the output's chunks of {format_shape(layout.chunks)}, "
            f"so two tiles would write one chunk. Use a multiple, such as --tile {format_shape(aligned)}."
        )


def chunks_needed(stage: Stage, name: str, shape: Shape) -> int:
    """The most chunks of an input that a box of this shape, on a grid of such boxes, can need."""
    whole = Box.whole(stage.target.layout.shape)
    spans = stage.spans(name, whole, shape, stage.inputs[name].layout.chunks)
    counts = [stop - start for start, stop in spans]
    for axis, used in enumerate(stage.used_chunks.get(name, ())):
        totals, first = np.concatenate([[0], used, used]).cumsum(), spans[axis][0] % len(used)
        counts[axis] = totals[first + counts[axis]] - totals[first]
    return math.prod(int(count.max()) for count in counts)


def chunk_bytes_needed(stage: Stage, shape: Shape) -> int:
    """The decoded size of the most chunks, of all the input arrays, that a box of this shape can need."""
    return sum(
        chunks_needed(stage, name, shape) * source.layout.chunk_bytes for name, source in stage.input_arrays.items()
    )


def working_bytes(stage: Stage, shape: Shape) -> int:
    """The memory that evaluating a box of this shape takes in the middle of the array, where its halo is largest."""
    array_shape = stage.target.layout.shape
    middle = tuple((boxes - 1) // 2 for boxes in count_chunks(array_shape, shape))
    return stage.working_bytes(Box.single(middle).scaled(shape).clipped(array_shape))


def _aligned(tile: Shape, layout: Layout) -> Shape:
    """A tile cut down to the array's shape, and then rounded up to whole chunks."""
    clipped = tuple(map(min, tile, layout.shape))
    return Box.whole(count_chunks(clipped, layout.chunks)).scaled(layout.chunks).shape


def smallest_tile(stage: Stage, tile: Shape | None) -> Shape:
    """The smallest tile that a stage can be computed in. `tile` is the one that the user asked for, if any.

    It spans each new axis, which would otherwise be computed again for every chunk along it.
    """
    layout = stage.target.layout
    if stage.tile_multiple:
        return _aligned(stage.tile_multiple, layout)
    if tile and not stage.computation.splittable:
        return _aligned(tile, layout)
    smallest = (
        layout.chunks[axis] if axis in stage.divisible_axes else length for axis, length in enumerate(layout.shape)
    )
    return _aligned(tuple(smallest), layout)


def plan_tiling(stage: Stage, tile: Shape | None, memory: int, *, gpu: bool) -> Tiling:
    """Chooses a stage's panels, and its tile unless the user gave one, for workers with a budget of `memory`."""
    layout, tile = stage.target.layout, stage.own_tile(tile)
    rank = len(layout.shape)
    if not layout.total:
        return Tiling(layout, layout.chunks, (1,) * rank, tuple(range(rank)))
    if isinstance(stage.computation, ChainTables) and stage.computation.is_slow:
        tile = layout.chunks
    elif tile is None or stage.tile_multiple:
        target_bytes = min(_GPU_TILE_BYTES if gpu else _CPU_TILE_BYTES, memory // _TILES_IN_BUDGET)
        tile = _widened(stage, _choose_tile(stage, target_bytes, memory), memory)
    tile = _aligned(tuple(map(max, tile, smallest_tile(stage, tile))), layout)
    grid = count_chunks(layout.grid, count_chunks(tile, layout.stored_object_shape))
    order = tuple(sorted(range(rank), key=lambda axis: -grid[axis]))
    # Begin with the whole grid as one panel, and halve its widest side until a layer fits in the cache.
    tiling = Tiling(layout, tile, grid, order)
    while True:
        layer_units = replace_axis(tiling.panel, order[0], 1)
        layer_bytes = chunk_bytes_needed(stage, panel_layer(tiling))
        if layer_bytes <= _layer_share(stage, gpu=gpu) * CACHE_SHARE * memory:
            return tiling
        # Tiles that read the very same chunks stay together, or each would read them again.
        thinnest = (replace(tiling, panel=replace_axis(tiling.panel, axis, 1)) for axis in range(rank))
        axes = [
            axis for axis, thin in enumerate(thinnest) if chunk_bytes_needed(stage, panel_layer(thin)) < layer_bytes
        ]
        if not axes:
            return tiling
        widest = max(axes, key=layer_units.__getitem__)
        tiling = replace(tiling, panel=replace_axis(tiling.panel, widest, -(-layer_units[widest] // 2)))


def _layer_share(stage: Stage, *, gpu: bool) -> float:
    """The most that a layer of a panel may take, as a part of the cache's share of the memory."""
    if stage.computation.caches_predictions:  # The predictions leave less to the cache.
        return 0.75
    # A GPU's cache is larger when the CPU decodes. And its tiles are so large that a layer's first chunks are needed
    # again before its last are loaded.
    return 1.1 if gpu else 1.0


def panel_layer(tiling: Tiling) -> Shape:
    """The shape, in elements, of one layer of a panel."""
    units = Box.whole(replace_axis(tiling.panel, tiling.order[0], 1))
    return units.scaled(tiling.unit).scaled(tiling.layout.stored_object_shape).shape


def _choose_tile(stage: Stage, target_bytes: int, memory: int) -> Shape:
    """Doubles a chunk, each time along the axis that most lowers the cost of halos and partly used chunks."""
    layout = stage.target.layout
    input_itemsizes = [source.layout.dtype.itemsize for source in stage.input_arrays.values()]
    itemsize = max([layout.dtype.itemsize, *input_itemsizes])
    max_size = min(target_bytes / itemsize / stage.computation.expansion, _MAX_TILE_CHUNKS * math.prod(layout.chunks))
    tile = smallest_tile(stage, None)
    needed = cache(partial(chunk_bytes_needed, stage))

    def cost(shape: Shape) -> tuple[float, int]:
        """The bytes read for each element of the result. The longest side breaks a tie."""
        size = math.prod(map(min, shape, layout.shape))
        return needed(shape) / size, max(shape)

    while True:
        growable_axes = [axis for axis in reversed(range(len(tile))) if tile[axis] < layout.shape[axis]]
        doubled = [_doubled(tile, axis, layout) for axis in growable_axes]
        candidates = [
            shape
            for shape in doubled
            if math.prod(shape) <= max_size
            and math.prod(count_chunks(layout.shape, shape)) >= _MIN_UNITS
            and needed(shape) <= max(CACHE_SHARE * memory / 2, needed(tile))
        ]
        if not candidates:
            return tile
        tile = min(candidates, key=cost)


def _widened(stage: Stage, tile: Shape, memory: int) -> Shape:
    """Doubles a tile until it is as long as wide filters reach, or the memory is used. Each tile repeats its halo."""
    layout = stage.target.layout
    halos = enumerate(stage.computation.total_halo)
    goals = {axis: min(halo, layout.shape[axis]) for axis, halo in halos if halo > _WIDE_HALO}
    while short_axes := [axis for axis, goal in goals.items() if tile[axis] < goal]:
        furthest_from_goal = min(short_axes, key=lambda axis: tile[axis] / goals[axis])
        larger = _doubled(tile, furthest_from_goal, layout)
        if (
            math.prod(count_chunks(larger, layout.chunks)) > _MAX_TILE_CHUNKS
            or chunk_bytes_needed(stage, larger) > CACHE_SHARE * memory
            or working_bytes(stage, larger) > COMPUTE_SHARE * memory
        ):
            break
        tile = larger
    return tile


def choose_block(layout: Layout) -> Shape:
    """The shape of a block, which is the part of an array that one table is made from.

    Unlike a tile it is part of the checkpoint, so only the layout may decide it.
    """
    max_size = min(_MAX_BLOCK_ELEMENTS, _MAX_BLOCK_CHUNKS * math.prod(layout.chunks))
    block = tuple(map(min, layout.chunks, (max(length, 1) for length in layout.shape)))
    while True:
        growable_axes = [axis for axis in reversed(range(len(block))) if block[axis] < layout.shape[axis]]
        shortest_first = sorted(growable_axes, key=block.__getitem__)
        doubled = [_doubled(block, axis, layout) for axis in shortest_first]
        candidates = [
            shape
            for shape in doubled
            if math.prod(shape) <= max_size and math.prod(count_chunks(layout.shape, shape)) >= _MIN_UNITS
        ]
        if not candidates:
            return block
        block = candidates[0]


def _doubled(tile: Shape, axis: int, layout: Layout) -> Shape:
    """A tile about twice as long along one axis, stopping at a shard's length on the way, and at the array's."""
    chunk, shard = layout.chunks[axis], layout.stored_object_shape[axis]
    length = min(2 * tile[axis], shard) if tile[axis] < shard else 2 * tile[axis]
    step = shard if length > shard else chunk
    return replace_axis(tile, axis, min(length, -(-layout.shape[axis] // step) * step))
