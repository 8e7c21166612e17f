"""The least memory in which a worker can compute a tile. The driver plans by it, and a worker divides its budget."""

import math
from dataclasses import astuple, dataclass

from tilewright.core.grid import Box, Shape, count
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import bytes_needed, working_bytes

_TILES_BEHIND = 2  # While a tile is computed, one may wait to be encoded and another be encoded.
_WORTH_SPLITTING = 0.7  # A half that takes more than this share of the memory is mostly halo, and repeats the work.


@dataclass(frozen=True)
class Footprint:
    """Bytes, by what they hold."""

    cached: int  # The source chunks that the tile reads.
    decoding: int  # One of those as stored, and decoded.
    working: int  # The arrays of the steps.
    results: int  # The tile's result as an array, as chunks and encoded, and those of the tiles before it.

    @property
    def total(self) -> int:
        return sum(astuple(self))


def footprint(stage: Stage, tile: Shape) -> Footprint:
    """What a tile takes when it is computed in small pieces, if it can be, and chunks are handled one at a time."""
    layout = stage.target.layout
    cached = bytes_needed(stage, tile)
    result = math.prod(tile) * layout.dtype.itemsize
    behind = min(math.prod(count(layout.shape, tile)) - 1, _TILES_BEHIND)
    working = working_bytes(stage, largest_piece(stage, tile, (cached + result) // 8))
    decoding = 2 * max((source.layout.chunk_bytes for source in stage.arrays.values()), default=0)
    if all(cached == source.layout.chunk_bytes for source in stage.arrays.values()):
        # A cache of one chunk is filled only between tiles, when the steps' arrays and the result's are gone.
        decoding = max(decoding - working - result, 0)
    return Footprint(cached, decoding, working, (3 + behind) * result)


def largest_piece(stage: Stage, tile: Shape, allowed: float) -> Shape:
    """Halves a tile until computing it takes at most `allowed` bytes, or further halving saves little."""
    piece = best = tuple(map(min, tile, stage.target.layout.shape))
    size = least = working_bytes(stage, best)
    futile = 0
    # A halo may hide the saving along one axis and not the next, so each gets its turn.
    while stage.computation.splittable and least > allowed and futile < len(stage.divisible):
        if max(piece[axis] for axis in stage.divisible) == 1:
            break
        piece = Box.whole(piece).halves(stage.divisible)[1].shape
        before, size = size, working_bytes(stage, piece)
        if size <= _WORTH_SPLITTING * before:
            best, least, futile = piece, size, 0
        else:
            futile += 1
    return best
