"""Divides a worker's memory among its buffers, before the first tile.

Up to 40% goes to the chunk cache, 20% to computing, 25% to decoding and 15% to encoding. With `infer`, up to 30% comes
off the top for predictions that tiles share. Each takes only what it can use, and one that needs more for a single tile
takes it at the others' expense. A tile too large for its share is split. The codecs are faster in larger batches, so
decoding gets what computing leaves, and encoding what the cache leaves. If the CPU decodes for a GPU, its buffers are
on the host, and the cache and encoding divide its share of the GPU.
"""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright.core.grid import Box, Shape, count_chunks, replace_axis
from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.device_codecs import batch_factor
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.footprint import Footprint, footprint, largest_piece
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import (
    CACHE_SHARE,
    COMPUTE_SHARE,
    Tiling,
    chunk_bytes_needed,
    chunks_needed,
    panel_layer,
    smallest_tile,
    working_bytes,
)

# Shares of a worker's memory. With CACHE_SHARE and COMPUTE_SHARE, these two add up to 1.
_DECODE_SHARE = 0.25  # nvCOMP takes as long over a few chunks as over a hundred.
_ENCODE_SHARE = 0.15
_PREDICTION_SHARE = 0.3  # For the prediction cache. It comes off the top, if a stage has a use for it.
MAX_ENCODE_SHARE = 0.65  # An encoder that needs more than this for one chunk is not used.

_MAX_BATCH_CHUNKS = 4096
# A store lane is added only if each can then have a batch of this size. A GPU takes as long to encode a smaller one.
_MIN_STORE_BATCH_BYTES = 32 << 20
_MAX_BATCH_TABLES = 16  # Few, since their size is unknown.
_REMOTE_BATCH_BYTES = 128 << 20  # A batch's requests are in flight together, and their wait is paid once.
_MAX_CACHE_SLOTS = 1 << 18  # Beyond this the bookkeeping outweighs the chunks.

BatchCost = Callable[[int], int]  # The bytes of buffers that a codec takes for a batch of this many chunks.


@dataclass(frozen=True)
class Budget:
    """The sizes of a pipeline's buffers, batches and queues."""

    tile: Shape  # The tiling's tile, or a part of it if that would overflow the cache.
    piece_elements: int  # The most elements to compute at once. A larger tile is computed in pieces.
    prediction_bytes: int  # The size of the prediction cache.
    cache_slots: dict[str, int]  # How many chunks of each input are cached.
    load_lanes: int  # How many lanes read and decode.
    load_batch: int  # The most chunks that a lane decodes at once.
    decoder_bytes: int  # The memory for one lane's decoder of one input.
    store_batch: int  # The most chunks that a lane encodes at once.
    store_lanes: int  # How many lanes encode and write.
    tiles_ahead: int  # How many tiles may have their chunks loading or loaded before they are computed.
    window: int  # How many units in flight keep every phase busy.


def least_memory(stage: Stage, tile: Shape) -> int:
    """The bytes that one tile takes at the very least."""
    return footprint(stage, tile).total


def divide_memory(
    stage: Stage,
    tiling: Tiling,
    device: Device,
    memory: int,
    load_lanes: int,
    decode_costs: Mapping[str, BatchCost],
    encode_cost: BatchCost,
    *,
    remote_output: bool,
    cpu_decodes: bool,
) -> Budget:
    """Sizes the buffers to fit in `memory` bytes, or to fit one tile if that needs more."""
    layout = stage.target.layout
    sources = {name: source.layout for name, source in stage.input_arrays.items()}
    least = footprint(stage, smallest_tile(stage, tiling.tile))
    # An estimate of the working memory for each element of the result.
    widest = max(array.dtype.itemsize for array in (layout, *sources.values()))
    element_bytes = math.ceil(8 * max(2, widest) * stage.computation.expansion)

    prediction_bytes = 0
    if stage.computation.caches_predictions:
        prediction_bytes = max(min(int(_PREDICTION_SHARE * memory), memory - least.total), 0)
    buffer_bytes = memory - prediction_bytes
    shareable = _shareable_memory(buffer_bytes, least)

    batch_bytes = device.batch_bytes
    if remote_output or any(source.store.remote for source in stage.inputs.values()):
        batch_bytes = max(batch_bytes, _REMOTE_BATCH_BYTES)

    # Encoding comes first. A budget that is small beside one chunk has fewer lanes, and leaves less to the other
    # phases.
    encode_bytes = max(_ENCODE_SHARE * shareable, min(1.15 * encode_cost(1), MAX_ENCODE_SHARE * shareable))
    shareable = int((shareable - encode_bytes) / (1 - _ENCODE_SHARE))
    lent_bytes = _DECODE_SHARE * shareable if device.gpu and cpu_decodes else 0
    encode_bytes += lent_bytes / 2
    allowed_cache_bytes = CACHE_SHARE * shareable + lent_bytes / 2
    max_lanes = device.shard_lanes if layout.shards else device.store_lanes
    least_batch = max(min(_MIN_STORE_BATCH_BYTES, batch_bytes) // layout.chunk_bytes, 1)
    least_lane_bytes = max(2 * encode_cost(1), encode_cost(least_batch) + least_batch * layout.chunk_bytes)
    store_lanes = max(1, min(max_lanes, int(encode_bytes / least_lane_bytes)))

    def store_cost(chunks: int) -> int:
        """Each lane holds a batch and its encoder's buffers, and one more batch waits for a lane."""
        batch = chunks * layout.chunk_bytes
        return store_lanes * (encode_cost(chunks) + batch) + batch

    tile = _fit_tile(stage, tiling.tile, element_bytes, shareable)

    compute_bytes = COMPUTE_SHARE * shareable
    if stage.computation.splittable:  # Should the estimate be too low, the tile is computed in pieces.
        compute_bytes = min(compute_bytes, max(math.prod(tile) * element_bytes, working_bytes(stage, tile)))
    decode_bytes = (_DECODE_SHARE + COMPUTE_SHARE) * shareable - compute_bytes
    lane_bytes = decode_bytes / load_lanes / max(len(sources), 1)
    batches = (
        _batch_size(source, batch_bytes * (batch_factor(source) if device.gpu else 1), decode_costs[name], lane_bytes)
        for name, source in sources.items()
    )
    load_batch = min(batches, default=1)

    # Enough tiles must be in flight, on either side of the computer, to give every lane a whole batch.
    source_chunks = sum(math.prod(source.chunk_grid) for source in sources.values())
    loads_per_tile = max(-(-source_chunks // math.prod(count_chunks(layout.shape, tile))), 1)
    tiles_ahead = min(2 + -(-load_lanes * load_batch // loads_per_tile), device.max_units_in_flight)
    cache_slots = _cache_slots(stage, tiling, tile, tiles_ahead, allowed_cache_bytes)
    cache_bytes = sum(cache_slots[name] * source.chunk_bytes for name, source in sources.items())

    spare_cache_bytes = max(allowed_cache_bytes - cache_bytes, 0)
    store_batch = _batch_size(layout, batch_bytes, store_cost, encode_bytes + spare_cache_bytes)
    if stage.makes_tables:
        store_batch = min(store_batch, _MAX_BATCH_TABLES)
    tiles_behind = 1 + -(-(store_lanes + 1) * store_batch // math.prod(count_chunks(tile, layout.chunks)))
    tiles_per_unit = math.prod(count_chunks(Box.whole(tiling.unit).scaled(layout.stored_object_shape).shape, tile))
    window = min(2 + -(-(tiles_ahead + tiles_behind) // tiles_per_unit), device.max_units_in_flight)

    # The steps' arrays are sized by the result. A halo, or padding, can make them far larger.
    piece_elements = max(int(max(COMPUTE_SHARE * shareable, least.working)) // element_bytes, 1)
    codec_bytes = max(least.decoding, decode_bytes) - lent_bytes + max(least.results, encode_bytes)
    piece = largest_piece(stage, tile, max(buffer_bytes - cache_bytes - codec_bytes, least.working))
    if piece != tuple(map(min, tile, layout.shape)):
        piece_elements = min(piece_elements, math.prod(piece))

    return Budget(
        tile=tile,
        piece_elements=piece_elements,
        prediction_bytes=prediction_bytes,
        cache_slots=cache_slots,
        load_lanes=load_lanes,
        load_batch=load_batch,
        decoder_bytes=int(lane_bytes),
        store_batch=store_batch,
        store_lanes=store_lanes,
        tiles_ahead=tiles_ahead,
        window=window,
    )


def _shareable_memory(memory: int, least: Footprint) -> int:
    """The memory to take shares of. It is less than the budget if one tile needs more than some buffer's share."""
    buffers = [
        (least.cached, CACHE_SHARE),
        (least.decoding, _DECODE_SHARE),
        (least.working, COMPUTE_SHARE),
        (least.results, _ENCODE_SHARE),
    ]
    # A buffer that overflows its share gets what it needs, and the others divide the rest.
    while overflowing := [(need, share) for need, share in buffers if need > share * memory]:
        rest = memory * sum(share for _, share in buffers) - sum(need for need, _ in overflowing)
        buffers = [buffer for buffer in buffers if buffer not in overflowing]
        if rest <= 0 or not buffers:
            return 0
        memory = int(rest / sum(share for _, share in buffers))
    return memory


def _batch_size(layout: Layout, batch_bytes: int, cost: BatchCost, allowed_bytes: float) -> int:
    """How many chunks make a batch: about `batch_bytes` of them, or fewer if those cost more than is allowed."""
    most = min(batch_bytes // layout.chunk_bytes, _MAX_BATCH_CHUNKS, math.prod(layout.chunk_grid))
    return max(bisect.bisect_right(range(1, most + 1), allowed_bytes, key=cost), 1)


def _fit_tile(stage: Stage, tile: Shape, element_bytes: int, shareable: int) -> Shape:
    """Halves a tile, by whole chunks, until its source chunks fit the cache and it takes at most two pieces."""
    chunk_shape = stage.target.layout.chunks
    while stage.computation.splittable:
        chunks = count_chunks(tile, chunk_shape)
        axis = max(stage.divisible_axes, key=chunks.__getitem__)
        fits_computer = math.prod(tile) * element_bytes <= 2 * COMPUTE_SHARE * shareable
        if chunks[axis] == 1 or (fits_computer and chunk_bytes_needed(stage, tile) <= CACHE_SHARE * shareable):
            break
        tile = Box.whole(replace_axis(chunks, axis, -(-chunks[axis] // 2))).scaled(chunk_shape).shape
    return tile


def _cache_slots(stage: Stage, tiling: Tiling, tile: Shape, tiles_ahead: int, allowed_bytes: float) -> dict[str, int]:
    """How many chunks of each input to cache: those of one tile at least, and no more than can be of use."""
    affordable_tiles = allowed_bytes / max(chunk_bytes_needed(stage, tile), 1)
    slots = {}
    for name, source in stage.input_arrays.items():
        per_tile = chunks_needed(stage, name, tile)
        # A layer of a panel, whose chunks the next layer's halo needs again, and the tiles in flight.
        useful = chunks_needed(stage, name, panel_layer(tiling)) * 5 // 4 + (tiles_ahead + 1) * per_tile
        limit = min(int(affordable_tiles * per_tile), useful, math.prod(source.layout.chunk_grid), _MAX_CACHE_SLOTS)
        slots[name] = max(per_tile, limit)
    return slots
