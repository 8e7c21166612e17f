"""Decoded source chunks, kept on the device so that a neighbour's halo costs no second read."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.core.grid import Index
from tilewright.storage.stores.store import ABSENT, Version
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Row


@dataclass(eq=False, slots=True)
class CacheEntry:
    """One source chunk in the cache, and the row of device memory that holds its values."""

    chunk: Index
    row: Row
    users: int = 0  # How many tiles hold it.
    decode_on_cpu: bool = False  # Decode it on the CPU: its tile was in flight when a worker crashed.
    # Filled in by a loader, which sets `ready` last.
    present: bool = False  # False for a chunk that is not stored, and so is all fill.
    version: Version = ABSENT  # The version of the stored object that holds the chunk.
    checksum: int = 0  # The checksum of the chunk's stored bytes.
    error: Exception | None = None
    ready: bool = False


class ChunkCache:
    """The cached chunks of one input, each in a row of one block. The least recently used go first. Not thread-safe."""

    def __init__(self, block: Array) -> None:
        self._block = block
        self._never_used = len(block)  # So many rows, at the start of the block, have never held a chunk.
        self._free: list[Row] = []  # The rows of entries that failed to load.
        self._entries: dict[Index, CacheEntry] = {}
        self._idle: OrderedDict[Index, CacheEntry] = OrderedDict()  # Entries that no tile holds, oldest first.

    def has_room(self, chunks: Sequence[Index]) -> bool:
        """Whether these chunks can be claimed without evicting one that a tile holds."""
        rows_needed = sum(chunk not in self._entries or chunk in self._idle for chunk in chunks)
        return rows_needed <= self._never_used + len(self._free) + len(self._idle)

    def claim(self, chunks: Sequence[Index]) -> tuple[dict[Index, CacheEntry], list[CacheEntry]]:
        """Holds these chunks until `release`. Returns them all, and those that must now be loaded."""
        for chunk in chunks:  # First, so that none of them is evicted to make room for another.
            self._idle.pop(chunk, None)
        held, new = {}, []
        for chunk in chunks:
            entry = self._entries.get(chunk)
            if entry is None:
                entry = self._entries[chunk] = CacheEntry(chunk, self._take_row())
                new.append(entry)
            entry.users += 1
            held[chunk] = entry
        return held, new

    def release(self, entries: Iterable[CacheEntry]) -> None:
        """Lets go of entries, which must be ready. One that failed is forgotten, so that a retry reads it again."""
        for entry in entries:
            entry.users -= 1
            if entry.error and self._entries.get(entry.chunk) is entry:
                del self._entries[entry.chunk]
            if entry.users == 0 and entry.error:
                self._free.append(entry.row)
            elif entry.users == 0:
                self._idle[entry.chunk] = entry

    def _take_row(self) -> Row:
        """A row for a new entry: an empty one, or else that of the least recently used idle entry."""
        if self._free:
            return self._free.pop()
        if self._never_used:
            self._never_used -= 1
            return Row(self._block, self._never_used)
        chunk, entry = self._idle.popitem(last=False)
        del self._entries[chunk]
        return entry.row
