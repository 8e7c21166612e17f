"""Divides a worker's memory among its buffers, before the first tile."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright.core.grid import Box, Shape, count, replaced
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.footprint import Footprint, footprint, largest_piece
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import (
    CACHE_SHARE,
    COMPUTE_SHARE,
    Tiling,
    bytes_needed,
    chunks_needed,
    layer,
    smallest_tile,
)

_DECODE_SHARE, _ENCODE_SHARE = 0.12, 0.23
_PREDICTION_SHARE = 0.3  # Comes off the top, if a stage has a use for it.
_MOST_BATCH = 1024  # Chunks.
_MOST_TABLES = 16  # In a batch. Their size is unknown.
_REMOTE_BATCH_BYTES = 128 << 20  # A batch's requests are in flight together, and their wait is paid once.
_MOST_SLOTS = 1 << 18  # Beyond this the bookkeeping outweighs the chunks.

MOST_FOR_ENCODING = 0.65  # An encoder that needs more than this for one chunk is not used.

Cost = Callable[[int], int]


@dataclass(frozen=True)
class Budget:
    tile: Shape  # The tiling's, unless that would overflow the cache.
    piece: int  # The most cells to compute at once.
    predictions: int  # Bytes.
    slots: dict[str, int]  # Cached chunks, for each input.
    load_batch: int  # Chunks.
    store_batch: int
    store_lanes: int
    ahead: int  # Tiles whose chunks may be loading or loaded.
    window: int  # Units in flight that keep every phase busy.


def least_memory(stage: Stage, tile: Shape) -> int:
    """What one tile takes at the very least."""
    return footprint(stage, tile).total


def _shared(memory: int, least: Footprint) -> int:
    """The memory to take shares of. It is less than the budget if one tile needs more than some buffer's share."""
    needs = least.cached, least.decoding, least.working, least.results
    buffers = list(zip(needs, (CACHE_SHARE, _DECODE_SHARE, COMPUTE_SHARE, _ENCODE_SHARE), strict=True))
    while over := [(need, share) for need, share in buffers if need > share * memory]:
        total = memory * sum(share for _, share in buffers) - sum(need for need, _ in over)
        buffers = [buffer for buffer in buffers if buffer not in over]
        if total <= 0 or not buffers:
            return 0
        memory = int(total / sum(share for _, share in buffers))
    return memory


def divide(
    stage: Stage, tiling: Tiling, device: Device, memory: int, decode: Mapping[str, Cost], encode: Cost, remote: bool
) -> Budget:
    """The buffers for a budget, or for one tile if that needs more. `remote` says whether the output is."""
    layout = stage.target.layout
    sources = {name: source.layout for name, source in stage.arrays.items()}
    cell_bytes = 8 * max(2, *(each.dtype.itemsize for each in (layout, *sources.values())))
    cell_bytes = math.ceil(cell_bytes * stage.computation.expansion)
    least = footprint(stage, smallest_tile(stage, tiling.tile))
    predictions = (
        max(min(int(_PREDICTION_SHARE * memory), memory - least.total), 0) * stage.computation.caches_predictions
    )
    whole = memory - predictions
    memory = _shared(whole, least)

    remote = remote or any(source.store.remote for source in stage.inputs.values())
    batch_bytes = max(device.batch_bytes, _REMOTE_BATCH_BYTES * remote)

    def batch(chunk_bytes: int, total: int, cost: Cost, allowed: float) -> int:
        size = max(1, min(batch_bytes // chunk_bytes, _MOST_BATCH, total))
        while size > 1 and cost(size) > allowed:
            size = size * 3 // 4
        return size

    # nvCOMP's zstd encoder takes about 1 GiB whatever the batch, so a small budget has fewer lanes,
    # and leaves less to the other phases.
    encoding = max(_ENCODE_SHARE * memory, min(1.15 * encode(1), MOST_FOR_ENCODING * memory))
    most_lanes = device.shard_lanes if layout.shards else device.store_lanes
    store_lanes = max(1, min(most_lanes, int(encoding / 2 / encode(1))))
    store_batch = batch(
        layout.chunk_bytes,
        math.prod(count(layout.shape, layout.chunks)),
        lambda n: store_lanes * (encode(n) + n * layout.chunk_bytes) + n * layout.chunk_bytes,
        encoding,
    )
    store_batch = min(store_batch, _MOST_TABLES) if stage.makes_tables else store_batch
    memory = int((memory - encoding) / (1 - _ENCODE_SHARE))

    tile = tiling.tile
    while stage.computation.splittable:
        chunks = count(tile, layout.chunks)
        axis = max(stage.divisible, key=chunks.__getitem__)
        fits = math.prod(tile) * cell_bytes <= 2 * COMPUTE_SHARE * memory
        if chunks[axis] == 1 or (fits and bytes_needed(stage, tile) <= CACHE_SHARE * memory):
            break
        tile = Box.whole(replaced(chunks, axis, -(-chunks[axis] // 2))).scaled(layout.chunks).shape

    totals = {name: math.prod(count(source.shape, source.chunks)) for name, source in sources.items()}
    per_lane = _DECODE_SHARE * memory / device.load_lanes / max(len(sources), 1)
    batches = (batch(sources[name].chunk_bytes, totals[name], decode[name], per_lane) for name in sources)
    load_batch = min(batches, default=1)
    fresh = max(-(-sum(totals.values()) // math.prod(count(layout.shape, tile))), 1)  # Chunks loaded for each tile.
    ahead = min(2 + -(-device.load_lanes * load_batch // fresh), device.most_in_flight)
    behind = 1 + -(-(store_lanes + 1) * store_batch // math.prod(count(tile, layout.chunks)))
    per_unit = math.prod(count(Box.whole(tiling.unit).scaled(layout.objects).shape, tile))

    slots = {}
    affordable = CACHE_SHARE * memory / max(bytes_needed(stage, tile), 1)  # In tiles.
    for name in sources:
        one = chunks_needed(stage, name, tile)
        useful = chunks_needed(stage, name, layer(tiling)) * 5 // 4 + (ahead + 1) * one
        slots[name] = max(one, min(int(affordable * one), useful, totals[name], _MOST_SLOTS))

    # The steps' arrays are sized by the result. A halo, or padding, can make them far larger.
    cached = sum(slots[name] * source.chunk_bytes for name, source in sources.items())
    spare = whole - cached - max(least.decoding, _DECODE_SHARE * memory) - max(least.results, encoding)
    piece = max(int(max(COMPUTE_SHARE * memory, least.working)) // cell_bytes, 1)
    if (fitting := largest_piece(stage, tile, max(spare, least.working))) != tuple(map(min, tile, layout.shape)):
        piece = min(piece, math.prod(fitting))
    return Budget(
        tile=tile,
        piece=piece,
        predictions=predictions,
        slots=slots,
        load_batch=load_batch,
        store_batch=store_batch,
        store_lanes=store_lanes,
        ahead=ahead,
        window=min(2 + -(-(ahead + behind) // per_unit), device.most_in_flight),
    )
