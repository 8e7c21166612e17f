"""The interface for reading a store, and the versions that tell whether its objects have changed."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

from tilewright.storage.native.files import ContiguousArray

T = TypeVar("T")
R = TypeVar("R")

ARRAY_FILES = ("zarr.json", ".zarray")  # Without one of them, no reader sees an array.
METADATA_FILES = (*ARRAY_FILES, ".zgroup", ".zattrs")
SIBLING_PREFIX = "../"  # Begins the key of what lies next to a store, such as a pyramid's next level.
Extent = tuple[int, int]  # The offset and size of a range of bytes.


class Version(NamedTuple):
    """What tells one content of an object from the next without reading it."""

    size: int
    stamp: int  # A file's modification time, or a hash of an ETag.
    ctime: int = 0  # A file's change time. Unlike its modification time, no program can set it back.


ABSENT = Version(-1, 0)  # The version of an object that does not exist.


class Reader(Protocol):
    """One open object. Nothing read through it is older than its version, so an edit can only make it look stale."""

    version: Version

    def read(self, offset: int, size: int) -> bytes | memoryview:
        """Reads a range of bytes, which is cut short at the object's end."""

    def read_into(self, buffer: memoryview, offset: int = 0) -> int:
        """Fills a buffer from this offset on, and returns how many bytes were read."""
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def pieces(self, step: int) -> Iterator[tuple[int, bytes | memoryview]]:
        """Reads the whole object, `step` bytes at a time. Yields each piece's offset and bytes."""
        size = self.version.size
        for offset in range(0, size, step):
            yield offset, self.read(offset, min(step, size - offset))

    def prefetch(self, extents: Sequence[Extent]) -> None:
        """Says which ranges will be read, so that they can be fetched together."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None


@dataclass(frozen=True)
class Store(ABC):
    """Keyed objects to read: a folder, or a prefix in a bucket or on a web server."""

    root: str  # A path or URL, with no secret in it.

    remote: ClassVar[bool] = False  # Whether a request takes so long that many must be in flight.
    listable: ClassVar[bool] = True  # Whether `names` and `walk` work.
    is_virtual: ClassVar[bool] = False  # Whether its chunks are made from a file of another format.

    def path(self, key: str) -> str:
        """The path or URL of a key. The empty key gives the root."""
        if key.startswith(SIBLING_PREFIX):
            return self.split()[0].path(key.removeprefix(SIBLING_PREFIX))
        return f"{self.root}/{key}" if key else self.root

    def child(self, key: str) -> Self:
        """The store whose root is at this key."""
        return replace(self, root=self.path(key))

    def contains_path(self, path: str) -> bool:
        """Whether a path or URL is the store's root, or lies below it."""
        return f"{path}/".startswith(self.root.rstrip("/") + "/")

    def is_backed_by(self, path: str) -> bool:
        """Whether a local file is one of those that the store is read from."""
        return self.contains_path(path)

    def contains(self, other: "Store") -> bool:
        """Whether another store is this one, or lies within it."""
        return self.contains_path(other.root)

    @abstractmethod
    def split(self) -> "tuple[Store, str]":
        """The store above this one, and this one's name there."""

    @abstractmethod
    def path_from(self, other: "Store") -> str:
        """The path to this store from another, relative where possible, so that it holds if both move together."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether there is anything at the store's root."""

    @abstractmethod
    def open(self, key: str, first: Extent | None = None) -> Reader | None:
        """Opens an object, or returns None if it is absent.

        `first` is the range that will be read first, if not the whole. A negative offset counts from the end.
        """

    def get(self, key: str) -> bytes | None:
        """Reads a whole object, or returns None if it is absent."""
        if (reader := self.open(key)) is None:
            return None
        with reader:
            return bytes(reader.read(0, reader.version.size))

    def version(self, key: str) -> Version:
        """An object's current version, or ABSENT. A store that can tell it without opening the object does so."""
        if (reader := self.open(key)) is None:
            return ABSENT
        with reader:
            return reader.version

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The names of the objects and folders directly within a folder."""

    @abstractmethod
    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """The keys and versions of the objects `depth` levels below `folder`, hidden ones aside."""

    def keys(self, folder: str, depth: int) -> Iterator[str]:
        """The keys that `walk` gives. It is quicker where versions cost something."""
        return (key for key, _ in self.walk(folder, depth))

    def walk_root(self) -> Iterator[tuple[str, Version]]:
        """What `walk` gives for the root itself, and also the names of the folders there, with any version."""
        return ((name, self.version(name)) for name in self.names() if not name.startswith("."))

    def is_folder(self, key: str) -> bool:
        """Whether a key names a folder. Only on a file system can that be empty."""
        return bool(self.names(key))

    def contiguous_array(self) -> ContiguousArray | None:
        """Where the native library can read a virtual store's chunks, if they are plain boxes of one local file."""
        return None

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Calls `request` for each item like the built-in `map`, with many in flight where that pays."""
        return map(request, items)

    @abstractmethod
    def require_writable(self) -> None:
        """Refuses a place where no output can be."""

    def __str__(self) -> str:
        return self.root


def is_in_stores(path: str, stores: Iterable[Store]) -> bool:
    """Whether a local file, or the one that it links to, is part of any of these stores."""
    spellings = {os.path.abspath(path), os.path.realpath(path)}
    return any(store.is_backed_by(spelling) for store in stores for spelling in spellings)
