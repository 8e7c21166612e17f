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
from tilewright.storage.stores.readonly import ReadOnlyStore
from tilewright.storage.stores.store import ABSENT, Extent, Reader, Store, Version

# A member's data follows its local header: 30 bytes that end with two lengths, then a name and an extra field.
_LOCAL_HEADER_BYTES = 30
_LENGTHS_OFFSET = 26


class _Archive:
    """An open zip file, with an index of its members and folders."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = threading.Lock()  # zipfile counts its open members without one.
        with _translating_errors(path):
            self.file = zipfile.ZipFile(path)
        self.members = {
            member.filename.removeprefix("./"): member for member in self.file.infolist() if not member.is_dir()
        }
        self.folders: dict[str, set[str]] = defaultdict(set)  # The names directly within each folder.
        for name in self.members:
            while name:
                name, _, last = name.rpartition("/")
                self.folders[name].add(last)


@functools.lru_cache(8)
def _open_archive(path: str, version: Version) -> _Archive:
    """Opens a zip once for each version of its file."""
    return _Archive(path)


@contextlib.contextmanager
def _translating_errors(path: str) -> Iterator[None]:
    """Turns the errors of a damaged zip into an OSError that names the path."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, UnicodeError) as error:
        cause = f"the zip is cut short, corrupt or encrypted ({str(error) or 'it ends early'})"
        raise OSError(errno.EBADMSG, cause, path) from None


def _member_version(member: zipfile.ZipInfo) -> Version:
    """A member's own version, so that zipping an edited store again recomputes only what changed."""
    return Version(member.file_size, xxhash.xxh3_64_intdigest(repr((member.CRC, member.date_time)).encode()))


class _MemberReader(Reader):
    """An open member of a zip. If it is read whole, its checksum is checked."""

    def __init__(self, archive: _Archive, member: zipfile.ZipInfo) -> None:
        self._archive = archive
        self._member = member
        self._path = f"{archive.path}/{member.filename}"
        self.version = _member_version(member)
        # zipfile would inflate the other methods without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise OSError(errno.EBADMSG, "only stored and deflated members of a zip can be read", self._path)
        with _translating_errors(self._path), archive.lock:
            self._stream: IO[bytes] = archive.file.open(member)

    def read(self, offset: int, size: int) -> bytes:
        size = max(min(size, self.version.size - offset), 0)
        with _translating_errors(self._path):
            if self._member.compress_type == zipfile.ZIP_STORED and size < self.version.size:
                data = self._read_stored_range(offset, size)
            else:
                self._stream.seek(offset)
                data = self._stream.read(size)
            if len(data) < size:
                raise EOFError("it ends early")
        return data

    def _read_stored_range(self, offset: int, size: int) -> bytes:
        """Reads a range of an uncompressed member directly. zipfile would read the whole shard up to there."""
        with FileReader(self._archive.path) as file:
            header = self._member.header_offset
            name_length, extra_length = struct.unpack("<HH", file.read(header + _LENGTHS_OFFSET, 4))
            return file.read(header + _LOCAL_HEADER_BYTES + name_length + extra_length + offset, size)

    def __exit__(self, *error: object) -> None:
        with self._archive.lock:
            self._stream.close()


@dataclass(frozen=True)
class ZipStore(ReadOnlyStore):
    """A zip file, or a folder within one, as a store."""

    file: str  # The zip itself, with which `root` begins.

    def _locate(self, key: str) -> tuple[_Archive, str]:
        """The open zip, and a key's name within it."""
        archive = _open_archive(self.file, version_of(os.stat(self.file)))
        return archive, self.path(key)[len(self.file) + 1 :]

    def split(self) -> tuple[Store, str]:
        above, name = super().split()
        if self.root == self.file:
            return above, name
        return ZipStore(above.root, self.file), name

    def is_backed_by(self, path: str) -> bool:
        return path == self.file

    def exists(self) -> bool:
        return self.root == self.file or bool(self.names())

    def open(self, key: str, first: Extent | None = None) -> _MemberReader | None:
        archive, name = self._locate(key)
        return _MemberReader(archive, archive.members[name]) if name in archive.members else None

    def version(self, key: str) -> Version:
        archive, name = self._locate(key)
        return _member_version(archive.members[name]) if name in archive.members else ABSENT

    def names(self, folder: str = "") -> list[str]:
        archive, name = self._locate(folder)
        return sorted(archive.folders.get(name, ()))

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        for name in self.names(folder):
            if not name.startswith("."):
                key = f"{folder}/{name}" if folder else name
                if depth > 1:
                    yield from self.walk(key, depth - 1)
                elif (version := self.version(key)) != ABSENT:
                    yield key, version
