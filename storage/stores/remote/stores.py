"""A prefix in a bucket as a store, and what that shares with a folder on a web server."""

import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tilewright.storage.stores.remote.connection import Connection
from tilewright.storage.stores.remote.errors import Absent, Folder
from tilewright.storage.stores.remote.parallel import parallel_map
from tilewright.storage.stores.remote.reader import RemoteReader, version_of
from tilewright.storage.stores.store import ABSENT, Extent, Store, Version

T = TypeVar("T")
R = TypeVar("R")

PAGE_SIZE = 1000  # Keys in one page of a listing, or in one request to delete.
_PARALLEL_LISTINGS = 16  # Folders that are listed at a time. Each listing is held whole.


@dataclass(frozen=True)
class RemoteStore(Store):
    """What buckets and web servers have in common: objects that are read through a connection."""

    connection: Connection = field(compare=False, repr=False)

    remote = True

    def locate(self, key: str) -> str:
        """A key's path within the bucket or on the server."""
        return self.path(key)[len(str(self.connection.origin)) + 1 :]

    def split(self) -> tuple[Store, str]:
        if not self.locate(""):  # Nothing lies above a bucket or a server.
            return self, ""
        above, _, name = self.root.rpartition("/")
        return replace(self, root=above), name

    def path_from(self, other: Store) -> str:
        if isinstance(other, RemoteStore) and other.connection.origin == self.connection.origin:
            return posixpath.relpath(f"/{self.locate('')}", f"/{other.locate('')}")
        return self.root

    def open(self, key: str, first: Extent | None = None) -> RemoteReader | None:
        try:
            return RemoteReader(self.connection, self.locate(key), first)
        except Absent:
            return None

    def _version(self, key: str, meta: Mapping[str, Any]) -> Version:
        """An object's version, from its metadata if that tells it, or else from its content."""
        if version := version_of(meta):
            return version
        reader = self.open(key)  # Only its content can tell.
        return ABSENT if reader is None else reader.version

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return parallel_map(request, items)


class BucketStore(RemoteStore):
    """A prefix in an S3, Google Cloud or Azure bucket."""

    def head(self, key: str) -> dict[str, Any] | None:
        """An object's metadata as obstore gives it, or None if it is absent."""
        path = self.locate(key)
        try:
            return dict(self.connection.request(path, lambda client: client.head(path)))
        except Absent:
            return None

    def version(self, key: str) -> Version:
        meta = self.head(key)
        return ABSENT if meta is None else self._version(key, meta)

    def entries(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The names of the folders, and of the objects, directly within a folder. An empty folder does not count."""
        folders, objects = self.listed_entries(folder)
        keys = [posixpath.join(folder, name) for name in folders]
        if keys and self.keeps_folders(keys[0]):
            folders = list(itertools.compress(folders, self.map(self._holds_objects, keys)))
        return folders, objects

    def keeps_folders(self, folder: str) -> bool:
        """Whether folders outlive their objects here. The first time, it finds out from this one, which must exist.

        They do in Azure with a hierarchical namespace. There, `entries` takes a further request for each folder, to
        leave out the empty ones.
        """
        traits = self.connection.traits
        if traits.keeps_folders is None and self.connection.origin.scheme == "az":
            path = self.locate(folder)
            try:
                self.connection.request(path, lambda client: client.head(path))
            except Absent as error:
                traits.keeps_folders = isinstance(error, Folder)
        return bool(traits.keeps_folders)

    def _holds_objects(self, folder: str) -> bool:
        return next(self.objects(folder), None) is not None

    def listed_entries(self, folder: str) -> tuple[list[str], list[str]]:
        """What `entries` gives, but with any empty folders that the server lists."""
        path = self.locate(folder)
        listing = self.connection.multi_request(path, lambda client: client.list_with_delimiter(path))
        # Some tools mark a folder with an empty object of its name.
        objects = [meta["path"] for meta in listing["objects"] if meta["path"] != path]
        return list(map(posixpath.basename, listing["common_prefixes"])), list(map(posixpath.basename, objects))

    def names(self, folder: str = "") -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.entries(folder))))

    def exists(self) -> bool:
        return self._holds_objects("")

    def objects(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        """The key and version of every object within a folder, at any depth, fetched a page at a time."""
        path = self.locate(folder)
        root = self.locate("")
        pages = self.connection.multi_request(path, lambda client: client.list(path, chunk_size=PAGE_SIZE))
        while page := self.connection.multi_request(path, lambda client: next(pages, None)):
            for meta in page:
                if meta["path"] != path:
                    key = meta["path"][len(root) :].lstrip("/")
                    yield key, self._version(key, meta)

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        start = len(folder) + 1 if folder else 0  # Of the part of a key below the folder.
        for key, version in self._list_in_parallel(folder, depth):
            hidden = "/." in f"/{key[start:]}"
            if key.count("/", start) == depth - 1 and not hidden:
                yield key, version

    def walk_root(self) -> Iterator[tuple[str, Version]]:
        last_folder = None
        for key, version in self.objects():
            name, slash, _ = key.partition("/")
            if name.startswith("."):
                continue
            if not slash:
                yield name, version
            elif name != last_folder:
                last_folder = name
                yield name, ABSENT

    def _list_in_parallel(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """Lists the objects within a folder. Pages come one after another, so a large array is listed by subfolder."""
        listing = self.objects(folder)
        first_page = list(itertools.islice(listing, PAGE_SIZE))
        if depth > 1 and len(first_page) == PAGE_SIZE:
            names, _ = self.listed_entries(folder)
            subfolders = [posixpath.join(folder, name) for name in names if not name.startswith(".")]
            if len(subfolders) == 1:
                return self._list_in_parallel(subfolders[0], depth - 1)
            # Where the first page spans many folders, a request for each would be slower.
            spanned = {key[len(folder) :].lstrip("/").partition("/")[0] for key, _ in first_page}
            if len(spanned) < _PARALLEL_LISTINGS:
                listings = parallel_map(lambda subfolder: list(self.objects(subfolder)), subfolders, _PARALLEL_LISTINGS)
                return itertools.chain.from_iterable(listings)
        return itertools.chain(first_page, listing)

    def require_writable(self) -> None:
        pass
