"""Brings source chunks into the cache."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from tilewright.storage import bulk
from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.source import Source, Stored
from tilewright.tasks.chunkio.cache import Entry
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import each, grouped
from tilewright.tasks.compute.device import Device

GROUP_BYTES = 16 << 20  # The most that one I/O thread takes at a time.

Encoded = list[tuple[Entry, memoryview]]


class Decoder(Protocol):
    """Belongs to one lane."""

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""

    def load(self, source: Source, entries: Sequence[Entry], meter: Meter) -> list[Entry]:
        """Fills in the entries, and returns those that it leaves to the CPU's codecs."""


class CpuDecoder:
    def __init__(self, device: Device, source: Source) -> None:
        self._device = device
        self._codec = CpuCodec(source.layout)
        self._chunk_bytes = source.layout.chunk_bytes

    def cost(self, count: int) -> int:
        return 2 * count * self._chunk_bytes

    def load(self, source: Source, entries: Sequence[Entry], meter: Meter) -> list[Entry]:
        def decode(group: Encoded) -> None:
            for entry, data in group:
                try:
                    plain = self._codec.decode(data)
                except MemoryError:
                    raise
                except Exception as error:  # Each codec has its own kinds.
                    entry.error = source.corrupt(entry.chunk, error)
                else:
                    self._device.put(entry.row, plain)

        threads, portions = self._device.readers, groups(source, entries, self._device.threads)
        with meter.phase("read"):
            found = each(threads, lambda group: read(source, group, meter), portions)
        with meter.phase("decode"):
            each(threads, decode, found)
        return []


def groups(source: Source, entries: Sequence[Entry], threads: int) -> list[Sequence[Entry]]:
    """Portions for the I/O threads. The chunks of a shard stay next to each other."""
    layout = source.layout
    if layout.shards:
        entries = sorted(entries, key=lambda entry: layout.owner(entry.chunk))
    return grouped(entries, threads, GROUP_BYTES // layout.chunk_bytes)


def read(source: Source, entries: Sequence[Entry], meter: Meter, buffer: memoryview | None = None) -> Encoded:
    """Notes each entry's version and checksum, or its error, and returns the bytes of those that are stored.

    They are read into `buffer`, at multiples of 16, as far as it has room.
    """
    found, used = [], 0

    def reserve(size: int) -> memoryview | None:
        nonlocal used
        if buffer is None or used + size > len(buffer):
            return None
        space, used = buffer[used : used + size], used + -(-size // 16) * 16
        return space

    def note(entry: Entry, stored: Stored) -> None:
        entry.version, entry.present = stored.version, stored.data is not None
        entry.checksum = source.checksum(stored)
        if stored.data is not None:
            found.append((entry, stored.data))

    if buffer is not None:
        served = list(zip(entries, bulk.read(source, [entry.chunk for entry in entries], buffer), strict=True))
        entries = [entry for entry, stored in served if stored is None]
        for entry, stored in served:
            if stored is not None:
                note(entry, stored)
                reserve(len(stored.data or b""))
    objects = [list(some) for _, some in itertools.groupby(entries, lambda entry: source.layout.owner(entry.chunk))]
    outcomes = source.read_each([[entry.chunk for entry in together] for together in objects], reserve)
    for together, outcome in zip(objects, outcomes, strict=True):
        if isinstance(outcome, Exception):
            for entry in together:
                entry.error = outcome
        else:
            for entry, stored in zip(together, outcome, strict=True):
                note(entry, stored)
    meter.add("chunks read", len(found))
    meter.add("bytes read", sum(len(data) for _, data in found))
    return found
