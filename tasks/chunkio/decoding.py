"""Reads source chunks and decodes them into the cache: the decoders' interface, and the CPU's decoder."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from tilewright.storage import bulk
from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.source import Source, StoredChunk
from tilewright.tasks.chunkio.cache import CacheEntry
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.device import Device

GROUP_BYTES = 16 << 20  # The most that one I/O thread takes at a time.

EncodedChunks = list[tuple[CacheEntry, memoryview]]  # Each entry with its chunk's stored bytes.


class Decoder(Protocol):
    """Reads and decodes batches of one input's chunks. Each belongs to one lane."""

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""

    def load(self, source: Source, entries: Sequence[CacheEntry], meter: Meter) -> list[CacheEntry]:
        """Fills in the entries, and returns those that it leaves to the CPU's codecs."""


class CpuDecoder:
    """Decodes any layout on the I/O threads, and copies each chunk to the device. It declines nothing."""

    def __init__(self, device: Device, source: Source) -> None:
        self._device = device
        self._codec = CpuCodec(source.layout)
        self._chunk_bytes = source.layout.chunk_bytes

    def cost(self, count: int) -> int:
        return 2 * count * self._chunk_bytes

    def load(self, source: Source, entries: Sequence[CacheEntry], meter: Meter) -> list[CacheEntry]:
        def decode(group: EncodedChunks) -> None:
            for entry, data in group:
                try:
                    plain = self._codec.decode(data)
                except MemoryError:
                    raise
                except Exception as error:  # Each codec has its own kinds.
                    entry.error = source.corrupt(entry.chunk, error)
                else:
                    self._device.put(entry.row, plain)

        threads = self._device.readers
        groups = group_for_threads(source, entries, self._device.threads)
        with meter.phase("read"):
            encoded = map_and_wait(threads, lambda group: read_chunks(source, group, meter), groups)
        with meter.phase("decode"):
            map_and_wait(threads, decode, encoded)
        return []


def group_for_threads(source: Source, entries: Sequence[CacheEntry], threads: int) -> list[Sequence[CacheEntry]]:
    """Cuts entries into groups for the I/O threads. The chunks of a shard stay next to each other."""
    layout = source.layout
    if layout.shards:
        entries = sorted(entries, key=lambda entry: layout.stored_object_of(entry.chunk))
    return split_for_threads(entries, threads, GROUP_BYTES // layout.chunk_bytes)


def read_chunks(
    source: Source, entries: Sequence[CacheEntry], meter: Meter, buffer: memoryview | None = None
) -> EncodedChunks:
    """Reads the entries' chunks, and returns the bytes of those that are stored.

    Each entry gets its version and checksum, or its error. The bytes are read into `buffer`, at multiples of 16, as
    far as it has room.
    """
    encoded = []
    used = 0

    def reserve(size: int) -> memoryview | None:
        nonlocal used
        if buffer is None or used + size > len(buffer):
            return None
        space = buffer[used : used + size]
        used += -(-size // 16) * 16
        return space

    def fill_in(entry: CacheEntry, stored: StoredChunk) -> None:
        entry.version = stored.version
        entry.present = stored.data is not None
        entry.checksum = source.checksum(stored)
        if stored.data is not None:
            encoded.append((entry, stored.data))

    if buffer is not None:  # The C library reads what it can in one call, and Python reads the rest.
        bulk_results = list(zip(entries, bulk.read(source, [entry.chunk for entry in entries], buffer), strict=True))
        entries = [entry for entry, stored in bulk_results if stored is None]
        for entry, stored in bulk_results:
            if stored is not None:
                fill_in(entry, stored)
                reserve(len(stored.data or b""))  # The library has used this much of the buffer.
    objects = [
        list(group)
        for _, group in itertools.groupby(entries, lambda entry: source.layout.stored_object_of(entry.chunk))
    ]
    outcomes = source.read_each([[entry.chunk for entry in same_object] for same_object in objects], reserve)
    for same_object, outcome in zip(objects, outcomes, strict=True):
        if isinstance(outcome, Exception):
            for entry in same_object:
                entry.error = outcome
        else:
            for entry, stored in zip(same_object, outcome, strict=True):
                fill_in(entry, stored)
    meter.add("chunks read", len(encoded))
    meter.add("bytes read", sum(len(data) for _, data in encoded))
    return encoded
