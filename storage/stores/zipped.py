"""Reads a folder within a zip file as a store."""

import contextlib
import errno
import functools
import os
import struct
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import xxhash

from tilewright.storage.stores.folder import FileReader, version_of
from tilewright.storage.stores.readonly import ReadOnly
from tilewright.storage.stores.store import ABSENT, Extent, Reader, Store, Version


class _Archive:
    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = threading.Lock()  # zipfile counts its open members without one.
        with _naming(path):
            self.file = zipfile.ZipFile(path)
        self.members = {info.filename.removeprefix("./"): info for info in self.file.infolist() if not info.is_dir()}
        self.folders: dict[str, set[str]] = defaultdict(set)
        for name in self.members:
            while name:
                name, _, last = name.rpartition("/")
                self.folders[name].add(last)


@functools.lru_cache(8)
def _archive(path: str, version: Version) -> _Archive:
    return _Archive(path)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, UnicodeError) as error:
        cause = f"the zip is cut short, corrupt or encrypted ({str(error) or 'it ends early'})"
        raise OSError(errno.EBADMSG, cause, path) from None


def _version(info: zipfile.ZipInfo) -> Version:
    """The member's own, so that zipping an edited store again recomputes only what changed."""
    return Version(info.file_size, xxhash.xxh3_64_intdigest(repr((info.CRC, info.date_time)).encode()))


class _MemberReader(Reader):
    """A member that is read whole has its checksum checked."""

    def __init__(self, archive: _Archive, info: zipfile.ZipInfo) -> None:
        self._archive, self._info, self._path = archive, info, f"{archive.path}/{info.filename}"
        self.version = _version(info)
        # zipfile would inflate the other methods without a bound.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise OSError(errno.EBADMSG, "only stored and deflated members of a zip can be read", self._path)
        with _naming(self._path), archive.lock:
            self._stream: IO[bytes] = archive.file.open(info)

    def read(self, offset: int, size: int) -> bytes:
        size = max(min(size, self.version.size - offset), 0)
        with _naming(self._path):
            if self._info.compress_type == zipfile.ZIP_STORED and size < self.version.size:
                data = self._part(offset, size)
            else:
                self._stream.seek(offset)
                data = self._stream.read(size)
            if len(data) < size:
                raise EOFError("it ends early")
        return data

    def _part(self, offset: int, size: int) -> bytes:
        """Without reading the whole shard up to there, as zipfile would."""
        with FileReader(self._archive.path) as file:
            header = 30 + sum(struct.unpack("<HH", file.read(self._info.header_offset + 26, 4)))
            return file.read(self._info.header_offset + header + offset, size)

    def __exit__(self, *error: object) -> None:
        with self._archive.lock:
            self._stream.close()


@dataclass(frozen=True)
class Zipped(ReadOnly):
    file: str  # The zip itself, with which `root` begins.

    def _find(self, key: str) -> tuple[_Archive, str]:
        return _archive(self.file, version_of(os.stat(self.file))), self.path(key)[len(self.file) + 1 :]

    def split(self) -> tuple[Store, str]:
        above, name = super().split()
        return above if self.root == self.file else Zipped(above.root, self.file), name

    def consists_of(self, path: str) -> bool:
        return path == self.file

    def exists(self) -> bool:
        return self.root == self.file or bool(self.names())

    def open(self, key: str, first: Extent | None = None) -> _MemberReader | None:
        archive, name = self._find(key)
        return _MemberReader(archive, archive.members[name]) if name in archive.members else None

    def version(self, key: str) -> Version:
        archive, name = self._find(key)
        return _version(archive.members[name]) if name in archive.members else ABSENT

    def names(self, folder: str = "") -> list[str]:
        archive, name = self._find(folder)
        return sorted(archive.folders.get(name, ()))

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        for name in self.names(folder):
            if not name.startswith("."):
                key = f"{folder}/{name}" if folder else name
                if depth > 1:
                    yield from self.walk(key, depth - 1)
                elif (version := self.version(key)) != ABSENT:
                    yield key, version
