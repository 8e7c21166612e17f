"""Finds the copies that lead from the chunks that an array has to chunks that a stage can read within its budget."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.grid import Box, Shape, count_chunks, replace_axis
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.footprint import footprint
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import chunk_bytes_needed, chunks_needed
from tilewright.tasks.passes.temporaries import Temporaries, with_chunks, with_input

_READ_SHARE = 0.15  # Of the budget, for what one tile reads. The cache then has room for the next tile's too.
_STRADDLING = 2  # A tile may read so much more where its edges fall inside chunks.
_GOOD_CHUNK_BYTES = 64 << 10  # Smaller chunks cost more than a further pass would.
_MAX_CHUNK_BYTES = 8 << 20  # One thread writes a chunk, so larger ones would leave the others idle.
_CHUNKS_PER_READ = 256  # Under a small budget, chunks may be as small as this part of what a tile reads.
_MAX_COPIES = 8  # Of one input.


def rechunked(stage: Stage, tile: Shape, budget: int, temporaries: Temporaries) -> list[Stage]:
    """Stages that do the work of one whose smallest `tile` does not fit the budget. They need not fit either.

    Its inputs are rechunked to suit that tile. If no chunks would do, as when each element needs a whole time series
    and the output's chunks are whole maps, it is computed in smaller tiles, and its result is rechunked too.
    """
    chain = stage.computation
    if chunk_bytes_needed(stage, tile) <= _STRADDLING * math.prod(tile) * stage.target.layout.dtype.itemsize:
        return [stage]  # What it reads is not the trouble.
    if isinstance(chain, Chain) and chain.splittable and _least_bytes(stage, tile) > budget:
        for chunks in _smaller_tiles(stage, tile):
            trial = replace(stage, target=Target(replace(stage.target.layout, chunks=chunks, shards=None)))
            if _least_bytes(trial, chunks) <= budget / 2:
                first, last = temporaries.cut(stage, chain.operations, (), chunks, compress=True)
                return [
                    *_with_suitable_inputs(first, chunks, budget, temporaries),
                    *_with_suitable_inputs(last, stage.target.layout.chunks, budget, temporaries),
                ]
    return _with_suitable_inputs(stage, tile, budget, temporaries)


def _smaller_tiles(stage: Stage, tile: Shape) -> Iterator[Shape]:
    """Ever smaller tiles. They stay at least as long as a halo, for as long as other axes can shrink instead."""
    shape = stage.target.layout.shape
    least = [1] * len(shape)
    for name in stage.input_arrays:
        for axis, extent in zip(stage.result_axes(name), _extents(stage, name, (1,) * len(shape)), strict=True):
            if axis is not None:
                least[axis] = max(least[axis], min(extent, shape[axis]))
    tile = tuple(map(min, map(max, tile, least), shape))
    while axes := [axis for axis in stage.divisible_axes if tile[axis] > least[axis]]:
        yield tile
        axis = max(axes, key=lambda axis: tile[axis] / least[axis])
        tile = replace_axis(tile, axis, -(-tile[axis] // 2))
    yield tile


def _least_bytes(stage: Stage, tile: Shape) -> int:
    """The memory that a tile would take if each input had the chunks that suit it."""
    inputs = {name: with_chunks(each, _suitable_chunks(stage, name, tile)) for name, each in stage.inputs.items()}
    return footprint(replace(stage, inputs=inputs), tile).total


def _extents(stage: Stage, name: str, tile: Shape) -> Shape:
    """The shape of what a tile in the middle of the result reads of an input."""
    shape = stage.target.layout.shape
    middle = Box.single(tuple((count - 1) // 2 for count in count_chunks(shape, tile))).scaled(tile).clipped(shape)
    return stage.needed_blocks(name, middle, (1,) * len(stage.inputs[name].layout.shape)).shape


def _suitable_chunks(stage: Stage, name: str, tile: Shape) -> Shape:
    """The chunks of an input of which a tile would read little more than it needs: about its own, less any halo."""
    of_one = _extents(stage, name, (1,) * len(tile))
    axes = zip(
        stage.result_axes(name), _extents(stage, name, tile), of_one, stage.inputs[name].layout.shape, strict=True
    )
    return tuple(
        extent if axis is None or extent == length else max(extent - single + 1, single // 2)
        for axis, extent, single, length in axes
    )


def _with_suitable_inputs(stage: Stage, tile: Shape, budget: int, temporaries: Temporaries) -> list[Stage]:
    """The copies of those inputs that a tile reads too much of, and then the stage that reads the copies."""
    copies = []
    max_bytes = _READ_SHARE * budget
    for name, source in stage.input_arrays.items():
        goal = _suitable_chunks(stage, name, tile)
        share = _STRADDLING * max_bytes / len(stage.inputs)
        allowed = max(share, 1.25 * _bytes_read(stage, name, with_chunks(source, goal), tile))
        for _ in range(_MAX_COPIES):
            if _bytes_read(stage, name, source, tile) <= allowed:
                break
            chunks = _grown(name, source, goal, max_bytes, temporaries)
            # Small chunks are worth another copy, in which they can grow further.
            least_bytes = min(_GOOD_CHUNK_BYTES, max_bytes / _CHUNKS_PER_READ) if chunks != source.layout.chunks else 0
            while _bytes_read(stage, name, with_chunks(source, chunks), tile) > allowed:
                smaller = _shrunk(chunks, goal)
                if smaller == chunks or math.prod(smaller) * source.layout.dtype.itemsize < least_bytes:
                    break
                chunks = smaller
            # The copy's own chunks are held several times on their way out.
            most_bytes = min(max_bytes / 4, _MAX_CHUNK_BYTES)
            while math.prod(chunks) * source.layout.dtype.itemsize > most_bytes and _shrunk(chunks, goal) != chunks:
                chunks = _shrunk(chunks, goal)
            copies.append(temporaries.copy(name, source, chunks))
            source = temporaries.result_of(copies[-1])
        stage = with_input(stage, name, source)
    return [*copies, stage]


def _bytes_read(stage: Stage, name: str, source: Source, tile: Shape) -> int:
    """What a tile of a stage would read of this array as its input."""
    return chunks_needed(with_input(stage, name, source), name, tile) * source.layout.chunk_bytes


def _grown(name: str, source: Source, goal: Shape, max_bytes: float, temporaries: Temporaries) -> Shape:
    """An array's chunks, doubled towards the goal at least once, and while one copy can make them."""
    chunks = source.layout.chunks
    while short_axes := [axis for axis, length in enumerate(chunks) if length < goal[axis]]:
        axis = max(short_axes, key=lambda axis: goal[axis] / chunks[axis])
        larger = replace_axis(chunks, axis, min(2 * chunks[axis], goal[axis]))
        too_large = _bytes_read(temporaries.copy(name, source, larger), name, source, larger) > max_bytes
        if too_large and chunks != source.layout.chunks:
            break
        chunks = larger
    return chunks


def _shrunk(chunks: Shape, goal: Shape) -> Shape:
    """Chunks about halved along the axis that is furthest above the goal, to a multiple of that."""
    counts = count_chunks(chunks, goal)
    axis = counts.index(max(counts))
    return replace_axis(chunks, axis, min(-(-counts[axis] // 2) * goal[axis], chunks[axis]))
