"""Splits a reduction over long axes into a pass that folds blocks of them, and what remains."""

import math
from dataclasses import replace

from tilewright.core.grid import Shape, count_chunks, replace_axis
from tilewright.storage.arrays.regrid import regridded_layout
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Folding
from tilewright.tasks.compute.tiling import chunk_bytes_needed
from tilewright.tasks.passes.temporaries import Temporaries

_READ_SHARE = 0.2  # Of the budget, for what one tile reads. The cache then has room for the next tile's too.
_MAX_READ_BYTES = 256 << 20  # Beyond this a tile is too much work to lose, or to leave to one worker.
_CHUNKS_PER_READ = 8  # At least so many chunks of partial results fit in that, so that the next pass shrinks them.
_CHUNK_BYTES = 4 << 10, 4 << 20  # The least and the most that those chunks are halved down to.


def split_folding(stage: Stage, tile: Shape, budget: int, temporaries: Temporaries) -> tuple[Stage, Stage] | None:
    """The two stages, if a stage's smallest `tile` reads too much for a reduction. Either may need splitting again."""
    chain, max_bytes = stage.computation, min(int(_READ_SHARE * budget), _MAX_READ_BYTES)
    assert isinstance(chain, Chain)
    operations = enumerate(chain.operations)
    foldings = {depth: each for depth, each in operations if isinstance(each, Folding) and not each.factors}
    if not foldings or chunk_bytes_needed(stage, tile) <= max_bytes:
        return None

    def chunks_folded(depth: int) -> int:
        grid = count_chunks(chain.descriptions[depth].shape, _chunks_at(stage, chain, depth))
        return math.prod(grid[axis] for axis in foldings[depth].folded_axes)

    depth = max(foldings, key=chunks_folded)
    folding, shape, given_chunks = foldings[depth], chain.descriptions[depth].shape, _chunks_at(stage, chain, depth)
    if chunks_folded(depth) == 1:
        return None

    max_chunk_bytes = min(max(max_bytes // _CHUNKS_PER_READ, _CHUNK_BYTES[0]), _CHUNK_BYTES[1])

    def stages_for(factors: Shape) -> tuple[Stage, Stage]:
        first, rest = folding.split(factors)
        assert first.regrid
        chunks = first.regrid.shape(given_chunks)
        kept = [axis for axis, own in enumerate(first.regrid.axes) if own.origin is not None]
        while math.prod(chunks) * first.dtype.itemsize > max_chunk_bytes:
            axis = max(kept, key=chunks.__getitem__)
            chunks = replace_axis(chunks, axis, -(-chunks[axis] // 2))
        head, tail = (*chain.operations[:depth], first), (rest, *chain.operations[depth + 1 :])
        return temporaries.cut(stage, head, tail, chunks, compress=False)

    def bytes_read(factors: Shape) -> int:
        first, _ = stages_for(factors)
        return chunk_bytes_needed(first, first.target.layout.chunks)

    factors = (1,) * len(folding.folded_axes)
    allowed = max(max_bytes, bytes_read(factors))
    for place, axis in enumerate(folding.folded_axes):
        while factors[place] < shape[axis]:
            larger = replace_axis(factors, place, 2 * factors[place])
            if max(factors) > 1 and bytes_read(larger) > allowed:
                return stages_for(factors)
            factors = larger
    return stages_for(factors)


def _chunks_at(stage: Stage, chain: Chain, depth: int) -> Shape:
    """The source's chunks on the grid of what the operation at `depth` is given."""
    regrid, shape = replace(chain, operations=chain.operations[:depth]).regrid(), chain.descriptions[depth].shape
    layout = stage.inputs[SOURCE].layout
    return tuple(map(min, regridded_layout(layout, regrid, shape, layout.dtype.itemsize).chunks, shape))
