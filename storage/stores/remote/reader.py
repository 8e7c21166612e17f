"""Reads one remote object, whole or in ranges, never mixing two versions of it."""

import bisect
import contextlib
import errno
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from tilewright.storage.stores.remote.connection import Connection
from tilewright.storage.stores.remote.errors import Absent, NoRange, StoreError
from tilewright.storage.stores.remote.fetch import fetch_range, fetch_whole
from tilewright.storage.stores.remote.parallel import parallel_map
from tilewright.storage.stores.store import Extent, Reader, Version

_MAX_GAP = 256 << 10  # Fetching this many bytes in vain is quicker than another request.


def stamp_of(etag: str) -> int:
    """A hash of an ETag, less the quotes and prefix in which listings and headers differ."""
    return xxhash.xxh3_64_intdigest(etag.removeprefix("W/").strip('"').encode())


def version_of(meta: Mapping[str, Any]) -> Version | None:
    """An object's version, from obstore's metadata. None if the server gives neither an ETag nor a time."""
    if meta["e_tag"]:
        return Version(meta["size"], stamp_of(meta["e_tag"]))
    seconds = int(meta["last_modified"].timestamp())
    return Version(meta["size"], seconds * 10**9) if seconds > 0 else None


class _Piece(NamedTuple):
    """A range of an object that has been fetched."""

    offset: int
    data: memoryview


class RemoteReader(Reader):
    """An open remote object. It keeps the ranges that were fetched ahead, and serves reads from them."""

    def __init__(self, connection: Connection, path: str, first: Extent | None) -> None:
        """Fetches the first range, or the whole, and the version with it in one request. Raises Absent."""
        self._connection = connection
        self._path = path
        if first and first[0] < 0 and connection.origin.scheme == "az":  # Azure cannot count from the end.
            size = connection.request(path, lambda client: client.head(path))["size"]
            first = max(size + first[0], 0), first[1]
        self.version, piece = self._fetch(first)
        self._pieces = [piece]  # In order of offset.

    def _fetch(self, extent: Extent | None) -> tuple[Version, _Piece]:
        """Fetches a range, or the whole object if the server gives no ranges or no version."""
        if extent:
            with contextlib.suppress(NoRange):  # A simple server, or an empty object.
                meta, offset, data = fetch_range(self._connection, self._path, extent)
                if version := version_of(meta):
                    return version, _Piece(offset, data)
        meta, _, data = fetch_whole(self._connection, self._path)
        # Without an ETag or a time, only the whole content can tell the version.
        return version_of(meta) or Version(len(data), xxhash.xxh3_64_intdigest(data)), _Piece(0, data)

    def _fetch_same_version(self, extent: Extent) -> _Piece:
        """Fetches a further range, and raises if the object has changed since it was opened."""
        try:
            version, piece = self._fetch(extent)
        except Absent:
            version = None
        if version != self.version:  # ESTALE has the caller begin again.
            raise StoreError(errno.ESTALE, "it keeps changing", f"{self._connection.origin}/{self._path}")
        return piece

    def _cached(self, offset: int, size: int) -> memoryview | None:
        """A range of bytes, if one of the pieces holds all of it."""
        following = bisect.bisect_right(self._pieces, offset, key=lambda piece: piece.offset)
        if following > 0:
            start, data = self._pieces[following - 1]
            if offset + size <= start + len(data):
                return memoryview(data[offset - start : offset - start + size])
        return None

    def has(self, offset: int, size: int) -> bool:
        """Whether a range can be read with no request."""
        return self._cached(offset, size) is not None

    def prefetch(self, extents: Sequence[Extent]) -> None:
        missing = [extent for extent in _coalesce(extents) if self._cached(*extent) is None]
        fetch_all = parallel_map if len(missing) > 1 else map
        pieces = [*self._pieces, *fetch_all(self._fetch_same_version, missing)]
        # A piece that lies within another is dropped, so that `_cached` has just one to look at.
        self._pieces = []
        for piece in sorted(pieces, key=lambda piece: (piece.offset, -len(piece.data))):
            if self._cached(piece.offset, len(piece.data)) is None:
                self._pieces.append(piece)

    def read(self, offset: int, size: int) -> memoryview:
        size = min(size, self.version.size - offset)
        if size <= 0:
            return memoryview(b"")
        if (cached := self._cached(offset, size)) is not None:
            return cached
        start, data = self._fetch_same_version((offset, size))
        return data[offset - start : offset - start + size]

    def __exit__(self, *error: object) -> None:
        self._pieces = []


def _coalesce(extents: Sequence[Extent]) -> list[Extent]:
    """Joins ranges that lie close together, and drops empty ones."""
    runs: list[list[int]] = []  # The start and stop of each.
    for offset, size in sorted(extents):
        if size == 0:
            continue
        if runs and offset <= runs[-1][1] + _MAX_GAP:
            runs[-1][1] = max(runs[-1][1], offset + size)
        else:
            runs.append([offset, offset + size])
    return [(start, stop - start) for start, stop in runs]
