"""The least memory in which a worker can compute a tile. The driver plans by it, and a worker divides its budget.

It counts the source chunks that the tile reads, one of those while it is decoded, the steps' arrays with their halos,
one temporary copy of a task's tile, and up to five copies of the result on the way to the output.
"""

import math
from dataclasses import astuple, dataclass

from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import chunk_bytes_needed, working_bytes

_TILES_BEHIND = 2  # While a tile is computed, one may wait to be encoded and another be encoded.
_RESULT_COPIES = 3  # A tile's result is held as an array, as chunks, and encoded.
_WORTH_SPLITTING = 0.7  # A half that takes more than this share of the memory is mostly halo, and repeats the work.


@dataclass(frozen=True)
class Footprint:
    """The bytes that one tile needs, by what they hold."""

    cached: int  # The source chunks that the tile reads.
    decoding: int  # One source chunk while it is decoded, both as stored and decoded.
    working: int  # The arrays of the steps.
    results: int  # The tile's result as an array, as chunks and encoded, and the results of the tiles before it.

    @property
    def total(self) -> int:
        """The sum of all the parts."""
        return sum(astuple(self))


def footprint(stage: Stage, tile: Shape) -> Footprint:
    """What a tile takes when it is computed in small pieces, if it can be, and chunks are handled one at a time."""
    layout = stage.target.layout
    cached = chunk_bytes_needed(stage, tile)
    result_bytes = math.prod(tile) * layout.dtype.itemsize
    tiles_behind = min(math.prod(count_chunks(layout.shape, tile)) - 1, _TILES_BEHIND)
    working = working_bytes(stage, largest_piece(stage, tile, (cached + result_bytes) // 8))
    decoding = 2 * max((source.layout.chunk_bytes for source in stage.input_arrays.values()), default=0)
    if all(cached == source.layout.chunk_bytes for source in stage.input_arrays.values()):
        # A cache of one chunk is filled only between tiles, when the steps' arrays and the result's are gone.
        decoding = max(decoding - working - result_bytes, 0)
    return Footprint(cached, decoding, working, (_RESULT_COPIES + tiles_behind) * result_bytes)


def largest_piece(stage: Stage, tile: Shape, allowed: float) -> Shape:
    """Halves a tile until computing it takes at most `allowed` bytes, or further halving saves little."""
    piece = best = tuple(map(min, tile, stage.target.layout.shape))
    piece_bytes = best_bytes = working_bytes(stage, best)
    poor_halvings = 0  # In a row. A halo may hide the saving along one axis and not the next, so each gets its turn.
    while stage.computation.splittable and best_bytes > allowed and poor_halvings < len(stage.divisible_axes):
        if max(piece[axis] for axis in stage.divisible_axes) == 1:
            break
        piece = Box.whole(piece).halves(stage.divisible_axes)[1].shape
        previous_bytes = piece_bytes
        piece_bytes = working_bytes(stage, piece)
        if piece_bytes <= _WORTH_SPLITTING * previous_bytes:
            best, best_bytes = piece, piece_bytes
            poor_halvings = 0
        else:
            poor_halvings += 1
    return best
