"""A store of keyed objects, to read: a folder, or a prefix in a bucket or on a web server."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

ARRAY_FILES = ("zarr.json", ".zarray")  # Without one of them, no reader sees an array.
METADATA_FILES = (*ARRAY_FILES, ".zgroup", ".zattrs")
BESIDE = "../"  # Begins the key of what lies next to a store, such as a pyramid's next level.
Extent = tuple[int, int]  # Offset and size.


class Version(NamedTuple):
    """What tells one content of an object from the next without reading it."""

    size: int
    stamp: int  # A file's modification time, or a hash of an ETag.
    ctime: int = 0  # Of a file. Unlike its modification time, no program can set it back.


ABSENT = Version(-1, 0)


class Reader(Protocol):
    """One open object. Nothing read through it is older than its version, so an edit can only make it look stale."""

    version: Version

    def read(self, offset: int, size: int) -> bytes | memoryview: ...

    def read_into(self, buffer: memoryview, offset: int = 0) -> int:
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read_parts(self, parts: Sequence[tuple[memoryview, int]]) -> list[int]:
        """`read_into` for each buffer and offset."""
        return [self.read_into(*part) for part in parts]

    def pieces(self, step: int) -> Iterator[tuple[int, bytes | memoryview]]:
        """The whole object, each piece with its offset."""
        for offset in range(0, size := self.version.size, step):
            yield offset, self.read(offset, min(step, size - offset))

    def expect(self, extents: Sequence[Extent]) -> None:
        """Says what will be read, so that it can be fetched together."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None


@dataclass(frozen=True)
class Store(ABC):
    root: str  # A path or URL, with no secret in it.

    remote: ClassVar[bool] = False  # Whether a request takes so long that many must be in flight.
    listable: ClassVar[bool] = True
    decoded: ClassVar[bool] = False  # Whether its chunks are made from a file of another format.

    def path(self, key: str) -> str:
        if key.startswith(BESIDE):
            return self.split()[0].path(key.removeprefix(BESIDE))
        return f"{self.root}/{key}" if key else self.root

    def child(self, key: str) -> Self:
        return replace(self, root=self.path(key))

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(self.root.rstrip("/") + "/")

    def consists_of(self, path: str) -> bool:
        """Whether a local file is one of those that the store is read from."""
        return self.holds(path)

    def contains(self, other: "Store") -> bool:
        return self.holds(other.root)

    @abstractmethod
    def split(self) -> "tuple[Store, str]":
        """The store above this one, and this one's name there."""

    @abstractmethod
    def path_from(self, other: "Store") -> str:
        """A path that stays the same if both move together."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def open(self, key: str, first: Extent | None = None) -> Reader | None:
        """`first` is what will be read first, if not the whole. A negative offset counts from the end."""

    def get(self, key: str) -> bytes | None:
        if (reader := self.open(key)) is None:
            return None
        with reader:
            return bytes(reader.read(0, reader.version.size))

    @abstractmethod
    def version(self, key: str) -> Version: ...

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The objects and folders directly within a folder."""

    @abstractmethod
    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """The objects `depth` levels below `folder`, hidden ones aside."""

    def keys(self, folder: str, depth: int) -> Iterator[str]:
        """Like `walk`, without the versions, where those cost something."""
        return (key for key, _ in self.walk(folder, depth))

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like `map`, with many requests in flight where that pays."""
        return map(request, items)

    @abstractmethod
    def require_writable(self) -> None:
        """Refuses a place where no output can be."""

    def __str__(self) -> str:
        return self.root


def is_in_stores(path: str, stores: Iterable[Store]) -> bool:
    """Whether a local file, or the one that it links to, is part of any of these stores."""
    spellings = {os.path.abspath(path), os.path.realpath(path)}
    return any(store.consists_of(spelling) for store in stores for spelling in spellings)
