"""Decoded source chunks, kept on the device so that a neighbour's halo costs no second read."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.core.grid import Index
from tilewright.storage.stores.store import ABSENT, Version
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Row


@dataclass(eq=False, slots=True)
class Entry:
    chunk: Index
    row: Row
    users: int = 0
    decode_on_cpu: bool = False  # Decode it on the CPU: its tile was in flight when a worker crashed.
    # Filled in by a loader, which sets `ready` last.
    present: bool = False
    version: Version = ABSENT
    checksum: int = 0
    error: Exception | None = None
    ready: bool = False


class ChunkCache:
    """The chunks of one input. The least recently used go first. Not thread-safe."""

    def __init__(self, block: Array) -> None:
        self._block = block
        self._untouched = len(block)
        self._free: list[Row] = []
        self._entries: dict[Index, Entry] = {}
        self._idle: OrderedDict[Index, Entry] = OrderedDict()

    def has_room(self, chunks: Sequence[Index]) -> bool:
        wanted = sum(chunk not in self._entries or chunk in self._idle for chunk in chunks)
        return wanted <= self._untouched + len(self._free) + len(self._idle)

    def claim(self, chunks: Sequence[Index]) -> tuple[dict[Index, Entry], list[Entry]]:
        """Holds these chunks until `release`. Returns them all, and those that must now be loaded."""
        for chunk in chunks:
            self._idle.pop(chunk, None)
        held, new = {}, []
        for chunk in chunks:
            if (entry := self._entries.get(chunk)) is None:
                entry = self._entries[chunk] = Entry(chunk, self._vacate())
                new.append(entry)
            entry.users += 1
            held[chunk] = entry
        return held, new

    def release(self, entries: Iterable[Entry]) -> None:
        """For entries that are ready. One that failed to load is forgotten, so that a retry reads it again."""
        for entry in entries:
            entry.users -= 1
            if entry.error and self._entries.get(entry.chunk) is entry:
                del self._entries[entry.chunk]
            if entry.users == 0 and entry.error:
                self._free.append(entry.row)
            elif entry.users == 0:
                self._idle[entry.chunk] = entry

    def _vacate(self) -> Row:
        if self._free:
            return self._free.pop()
        if self._untouched:
            self._untouched -= 1
            return Row(self._block, self._untouched)
        chunk, entry = self._idle.popitem(last=False)
        del self._entries[chunk]
        return entry.row
