"""Values that one tile computed and its neighbours need again, such as a model's prediction for a window."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping

from tilewright.tasks.compute.arrays import Array

Versions = Mapping[Hashable, Hashable]  # What each source chunk held, such as its checksum.


class PredictionCache:
    """A cache of up to `capacity` bytes, which evicts the least recently used. It is for the computing thread alone."""

    def __init__(self, capacity: int = 0) -> None:
        self._capacity = capacity
        self._held_bytes = 0
        # Each value, with the versions of the tile that computed it.
        self._entries: OrderedDict[Hashable, tuple[Array, Versions]] = OrderedDict()
        self._versions: Versions = {}  # The current tile's.
        # Whether an earlier tile's versions match the current tile's, by their id. Holding them keeps the id unique.
        self._matches: dict[int, tuple[Versions, bool]] = {}

    def begin(self, versions: Versions) -> None:
        """Begins a tile, which reads these versions of the source's chunks."""
        self._versions = versions
        self._matches = {}

    def get(self, key: Hashable) -> Array | None:
        """The cached value, or None.

        It must have been made from the same source as this tile, since this tile's digest will stand for it too.
        """
        if key not in self._entries:
            return None
        value, versions = self._entries[key]
        if not self._matches_current_tile(versions):
            self.drop(key)
            return None
        self._entries.move_to_end(key)
        return value

    def _matches_current_tile(self, versions: Versions) -> bool:
        """Whether each chunk that both tiles read has the same version in both."""
        if id(versions) not in self._matches:
            same = all(self._versions.get(chunk, version) == version for chunk, version in versions.items())
            self._matches[id(versions)] = versions, same
        return self._matches[id(versions)][1]

    def put(self, key: Hashable, value: Array) -> None:
        """Caches a value, which must not be a view of something larger."""
        self.drop(key)
        self._entries[key] = value, self._versions
        self._held_bytes += value.nbytes
        while self._held_bytes > self._capacity:
            self.drop(next(iter(self._entries)))

    def drop(self, key: Hashable) -> None:
        """Forgets a value, if it is cached."""
        if entry := self._entries.pop(key, None):
            self._held_bytes -= entry[0].nbytes

    def shrink(self) -> None:
        """Empties the cache and halves its capacity. Called when memory has run out."""
        self._capacity //= 2
        self._entries.clear()
        self._held_bytes = 0
