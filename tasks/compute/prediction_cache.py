"""Values that one tile computed and its neighbours need again, such as a model's prediction for a window."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping

from tilewright.tasks.compute.arrays import Array

Versions = Mapping[Hashable, Hashable]  # What each source chunk held, such as its checksum.


class PredictionCache:
    """The least recently used go first. For the computing thread alone."""

    def __init__(self, capacity: int = 0) -> None:
        self._capacity, self._held = capacity, 0
        self._entries: OrderedDict[Hashable, tuple[Array, Versions]] = OrderedDict()
        self._versions: Versions = {}
        self._agree: dict[int, tuple[Versions, bool]] = {}

    def begin(self, versions: Versions) -> None:
        """A tile begins, with these versions of the source's chunks."""
        self._versions, self._agree = versions, {}

    def get(self, key: Hashable) -> Array | None:
        """Only what was made from the same source as this tile, whose digest will vouch for it."""
        if key not in self._entries:
            return None
        value, versions = self._entries[key]
        if id(versions) not in self._agree:
            same = all(self._versions.get(chunk, version) == version for chunk, version in versions.items())
            self._agree[id(versions)] = versions, same
        if not self._agree[id(versions)][1]:
            self.drop(key)
            return None
        self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: Array) -> None:
        """`value` must not be a view of something larger."""
        self.drop(key)
        self._entries[key] = value, self._versions
        self._held += value.nbytes
        while self._held > self._capacity:
            self.drop(next(iter(self._entries)))

    def drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._held -= entry[0].nbytes

    def shrink(self) -> None:
        """Memory has run out."""
        self._capacity //= 2
        self._entries.clear()
        self._held = 0
