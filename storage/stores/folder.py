"""Reads a folder as a store of keyed objects."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from tilewright.core.errors import FailedError, RefusedError
from tilewright.storage.stores.folder_threads import threaded_map
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import ABSENT, METADATA_FILES, Extent, Reader, Store, Version

T = TypeVar("T")
R = TypeVar("R")

_UINT64_MASK = (1 << 64) - 1


def version_of(status: os.stat_result) -> Version:
    """A file's version, from its status."""
    return Version(status.st_size, status.st_mtime_ns & _UINT64_MASK, status.st_ctime_ns & _UINT64_MASK)


class FileReader(Reader):
    """An open local file. Its version is taken before any read."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        try:
            self.version = version_of(os.fstat(self.descriptor))
        except OSError:
            os.close(self.descriptor)
            raise

    def read_into(self, buffer: memoryview, offset: int = 0) -> int:
        done = 0
        while done < len(buffer) and (got := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
            done += got
        return done

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (more := os.pread(self.descriptor, size - len(data), offset + len(data))):
            data += more
        return data

    def __exit__(self, *error: object) -> None:
        os.close(self.descriptor)


class FolderStore(Store):
    """A local folder as a store, whose keys are the paths of its files."""

    @classmethod
    def named(cls, path: str) -> "FolderStore":
        """The store at a path or file:// URL that a user gave. A metadata file stands for its folder."""
        if path.startswith("file://"):
            path = unquote(urlsplit(path).path)
        path = os.path.expanduser(path)
        if os.path.basename(path) in METADATA_FILES:
            path = os.path.dirname(path)
        return cls(os.path.realpath(path))

    def split(self) -> tuple[Store, str]:
        folder, name = os.path.split(self.root)
        return FolderStore(folder), name

    def path_from(self, other: Store) -> str:
        return self.root if other.remote else os.path.relpath(self.root, other.root)

    def exists(self) -> bool:
        return os.path.exists(self.root)

    def open(self, key: str, first: Extent | None = None) -> FileReader | None:
        try:
            return FileReader(self.path(key))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def get(self, key: str) -> bytes | None:
        return retrying(functools.partial(super().get, key))

    def version(self, key: str) -> Version:
        try:
            return version_of(retrying(lambda: os.stat(self.path(key))))
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT

    def names(self, folder: str = "") -> list[str]:
        try:
            return retrying(lambda: os.listdir(self.path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        versions = self.map(lambda key: (key, self.listed_version(key)), self.keys(folder, depth))
        return ((key, version) for key, version in versions if version is not ABSENT)

    def listed_version(self, key: str) -> Version:
        """The version of a file that a listing has shown, or ABSENT if it has gone since."""
        version = self.version(key)
        if version is ABSENT:
            self._require_no_broken_link(key)
        return version

    def keys(self, folder: str, depth: int) -> Iterator[str]:
        keys: Iterator[str] = iter(self._keys_in(folder))
        for _ in range(depth - 1):
            keys = itertools.chain.from_iterable(self.map(self._keys_in, keys))
        return keys

    def _keys_in(self, folder: str) -> list[str]:
        """The keys directly within a folder, hidden ones aside."""
        names = self.names(folder)
        if not names:
            self._require_no_broken_link(folder)
        return [f"{folder}/{name}" if folder else name for name in names if not name.startswith(".")]

    def walk_root(self) -> Iterator[tuple[str, Version]]:
        return self.walk("", 1)

    def is_folder(self, key: str) -> bool:
        return os.path.isdir(self.path(key))

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return threaded_map(request, items)

    def _require_no_broken_link(self, key: str) -> None:
        """Fails on a link to nothing. Data that was never fetched, as in git-annex, must not pass for fill."""
        path = self.path(key)
        if os.path.islink(path) and not os.path.exists(path):
            raise FailedError(f"{path} is a link to something that is missing. Restore that, and run again.")

    def require_writable(self) -> None:
        existing = self.root
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        if not os.path.isdir(existing):
            raise RefusedError(f"{existing} is a file, where the output needs a folder. Choose another path.")
