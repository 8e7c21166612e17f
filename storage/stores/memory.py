"""A store in this process's memory. Only a preview uses one, since workers could not reach it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import xxhash

from tilewright.storage.stores.store import Extent, Reader, Store, Version


class BytesReader(Reader):
    """A reader of a metadata file or a chunk that is in memory."""

    def __init__(self, data: bytes) -> None:
        self.version = Version(len(data), xxhash.xxh3_64_intdigest(data))
        self._data = data

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class MemoryFolder(Protocol):
    """The objects of one array or group. A dict of bytes is one."""

    def get(self, key: str, /) -> bytes | None:
        """The object with this key, if there is one."""


@dataclass(frozen=True)
class MemoryStore(Store):
    """Arrays and groups in memory, which cannot be listed. It stands for itself where a location is expected."""

    folders: Mapping[str, MemoryFolder] = field(default_factory=dict, compare=False, repr=False)  # By their roots.

    listable = False

    def __fspath__(self) -> str:
        return self.root

    def split(self) -> tuple[Store, str]:
        above, _, name = self.root.rpartition("/")
        return replace(self, root=above), name

    def path_from(self, other: Store) -> str:
        return self.root

    def exists(self) -> bool:
        return self.root in self.folders

    def open(self, key: str, first: Extent | None = None) -> BytesReader | None:
        data = self.folders[self.root].get(key) if self.exists() else None
        return None if data is None else BytesReader(data)

    def names(self, folder: str = "") -> list[str]:
        return []

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        return iter(())

    def require_writable(self) -> None:
        """An empty one takes the place of the output that a preview plans, and never writes."""
