"""Reads source chunks and decodes them into the cache: the decoders' interface, and the CPU's decoder."""

from functools import partial
from typing import Protocol

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays.chunk_batch import ChunkBatch, read_batch
from tilewright.storage.arrays.codecs.chunk_codec import Bytes, CpuCodec
from tilewright.storage.arrays.source import Source
from tilewright.tasks.chunkio.cache import ChunkCache
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Device

GROUP_BYTES = 16 << 20  # The most that one I/O thread takes at a time.


class Decoder(Protocol):
    """Reads and decodes batches of one input's chunks. Each belongs to one lane."""

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""

    def load(self, source: Source, cache: ChunkCache, slots: Integers, meter: Meter) -> Integers:
        """Fills these slots of the cache, and returns those that it leaves to the CPU's codecs."""


class CpuDecoder:
    """Decodes any layout on the I/O threads, into the device's memory. It declines nothing."""

    def __init__(self, device: Device, source: Source) -> None:
        self._device = device
        self._codec = CpuCodec(source.layout)
        self._chunk_bytes = source.layout.chunk_bytes

    def cost(self, count: int) -> int:
        return 2 * count * self._chunk_bytes

    def load(self, source: Source, cache: ChunkCache, slots: Integers, meter: Meter) -> Integers:
        def decode(read: tuple[Integers, ChunkBatch]) -> None:
            group, batch = read
            for place, data in batch.contents(self._decode_batch(batch, cache.block, group)):
                try:
                    plain = self._codec.decode(data)
                except MemoryError:
                    raise
                except Exception as error:  # Each codec has its own kinds.
                    index = source.layout.chunk_indices(batch.chunks["number"][place]).tolist()
                    cache.errors[int(group[place])] = source.corrupt(tuple(index), error)
                else:
                    self._device.put(cache.block, int(group[place]), plain)

        threads = self._device.readers
        groups = group_for_threads(source, cache, slots, self._device.threads)
        with meter.phase("read"):
            batches = map_and_wait(threads, lambda group: read_slots(source, cache, group, meter), groups)
        with meter.phase("decode"):
            map_and_wait(threads, decode, zip(groups, batches, strict=True))
        return np.zeros(0, np.int64)

    def _decode_batch(self, batch: ChunkBatch, block: Array, rows: Integers) -> Integers:
        """Decodes what one call can into rows of a block. Returns the places of the chunks left."""
        is_left = np.zeros(len(rows), bool)
        is_left[batch.present] = True
        places = batch.buffered
        decode = partial(self._codec.decode_batch, batch.chunks.take(places), batch.buffer)
        is_left[places] = ~self._device.fill(block, rows[places], decode)
        return np.flatnonzero(is_left)


def in_order_of_shards(source: Source, cache: ChunkCache, slots: Integers) -> Integers:
    """Slots in such an order that the chunks of a shard are next to each other."""
    if not source.layout.shards:
        return slots
    return slots[np.argsort(source.layout.stored_objects_of(cache.chunks["number"][slots]), kind="stable")]


def group_for_threads(source: Source, cache: ChunkCache, slots: Integers, threads: int) -> list[Integers]:
    """Cuts slots into groups for the I/O threads. The chunks of a shard stay next to each other."""
    slots = in_order_of_shards(source, cache, slots)
    return [slots[run] for run in split_for_threads(len(slots), threads, GROUP_BYTES // source.layout.chunk_bytes)]


def read_slots(
    source: Source, cache: ChunkCache, slots: Integers, meter: Meter, buffer: Bytes | None = None
) -> ChunkBatch:
    """Reads the stored chunks for these slots, and notes their versions, checksums and errors in the cache."""
    batch = read_batch(source, cache.chunks["number"][slots], buffer)
    note_batch(batch, cache, slots, meter)
    return batch


def note_batch(batch: ChunkBatch, cache: ChunkCache, slots: Integers, meter: Meter) -> None:
    """Notes in the cache what was read for these slots, and counts it."""
    cache.fill(slots, batch)
    lengths = batch.chunks["length"][batch.present]
    meter.add("chunks read", len(lengths))
    meter.add("bytes read", int(lengths.sum()))
