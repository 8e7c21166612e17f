"""A prefix in a bucket, or on a web server, as a store."""

import errno
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tilewright.core.errors import RefusedError
from tilewright.storage.stores.remote import urls
from tilewright.storage.stores.remote.connection import Connection, in_flight
from tilewright.storage.stores.remote.errors import Absent, StoreError
from tilewright.storage.stores.remote.reader import RemoteReader, version_of
from tilewright.storage.stores.store import ABSENT, Extent, Store, Version

T = TypeVar("T")
R = TypeVar("R")

PAGE = 1000
_LISTINGS = 16  # At a time. Each is held whole.


def remote_store(url: str) -> "RemoteStore":
    origin, path = urls.parse(url)
    kind = Website if origin.scheme in urls.WEB else Bucket
    return kind(f"{origin}/{path}".rstrip("/"), Connection(origin))


@dataclass(frozen=True)
class RemoteStore(Store):
    connection: Connection = field(compare=False, repr=False)

    remote = True

    def locate(self, key: str) -> str:
        """A key as the server knows it."""
        return self.path(key)[len(str(self.connection.origin)) + 1 :]

    def split(self) -> tuple[Store, str]:
        above, _, name = self.root.rpartition("/")
        return (replace(self, root=above), name) if self.locate("") else (self, "")

    def path_from(self, other: Store) -> str:
        if isinstance(other, RemoteStore) and other.connection.origin == self.connection.origin:
            return posixpath.relpath(f"/{self.locate('')}", f"/{other.locate('')}")
        return self.root

    def open(self, key: str, first: Extent | None = None) -> RemoteReader | None:
        try:
            return RemoteReader(self.connection, self.locate(key), first)
        except Absent:
            return None

    def head(self, key: str) -> dict[str, Any] | None:
        path = self.locate(key)
        try:
            return dict(self.connection.request(path, lambda client: client.head(path)))
        except Absent:
            return None

    def version(self, key: str) -> Version:
        meta = self.head(key)
        return ABSENT if meta is None else self._version(key, meta)

    def _version(self, key: str, meta: dict[str, Any]) -> Version:
        if version := version_of(meta):
            return version
        reader = self.open(key)  # Only its content can tell.
        return ABSENT if reader is None else reader.version

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return in_flight(request, items)


class Bucket(RemoteStore):
    def entries(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The folders and the objects directly within a folder."""
        path = self.locate(folder)
        found = self.connection.series(path, lambda client: client.list_with_delimiter(path))
        # Some tools mark a folder with an empty object of its name.
        objects = [meta["path"] for meta in found["objects"] if meta["path"] != path]
        return list(map(posixpath.basename, found["common_prefixes"])), list(map(posixpath.basename, objects))

    def names(self, folder: str = "") -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.entries(folder))))

    def exists(self) -> bool:
        return next(self.objects(), None) is not None

    def objects(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        """Every object within a folder, at any depth, a page at a time."""
        path, root = self.locate(folder), self.locate("")
        pages = self.connection.series(path, lambda client: client.list(path, chunk_size=PAGE))
        while page := self.connection.series(path, lambda client: next(pages, None)):
            for meta in page:
                if meta["path"] != path:
                    key = meta["path"][len(root) :].lstrip("/")
                    yield key, self._version(key, meta)

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        start = len(folder) + bool(folder)
        for key, version in self._objects_quickly(folder, depth):
            if key.count("/", start) == depth - 1 and "/." not in f"/{key[start:]}":
                yield key, version

    def _objects_quickly(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """Pages come one after another, so a large array is listed in parts, side by side."""
        listing = self.objects(folder)
        first = list(itertools.islice(listing, PAGE))
        if depth > 1 and len(first) == PAGE:
            inner = [posixpath.join(folder, name) for name in self.entries(folder)[0] if not name.startswith(".")]
            if len(inner) == 1:
                return self._objects_quickly(inner[0], depth - 1)
            # Where the first page spans many folders, a request for each would be slower.
            if len({key[len(folder) :].lstrip("/").partition("/")[0] for key, _ in first}) < _LISTINGS:
                return itertools.chain.from_iterable(in_flight(lambda each: list(self.objects(each)), inner, _LISTINGS))
        return itertools.chain(first, listing)

    def require_writable(self) -> None:
        pass


class Website(RemoteStore):
    listable = False

    def exists(self) -> bool:
        return any(self.head(key) for key in ("zarr.json", ".zarray", ".zgroup"))

    def names(self, folder: str = "") -> list[str]:
        """An empty answer would pass for an array of nothing but fill."""
        raise StoreError(errno.ENOTSUP, "a web server cannot be listed", self.path(folder))

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        raise StoreError(errno.ENOTSUP, "a web server cannot be listed", self.path(folder))

    def require_writable(self) -> None:
        raise self._read_only()

    def _read_only(self) -> RefusedError:
        return RefusedError(f"{self} can only be read. For an output give a path, or an s3://, gs:// or az:// URL.")
