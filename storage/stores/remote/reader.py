"""Reads one remote object, whole or in ranges, never mixing two versions of it."""

import bisect
import errno
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from tilewright.storage.stores.remote.connection import Connection, in_flight
from tilewright.storage.stores.remote.errors import Absent, NoRange, StoreError
from tilewright.storage.stores.store import Extent, Reader, Version

_GAP = 256 << 10  # Fetching this much in vain is quicker than another request.


def stamp_of(etag: str) -> int:
    """Listings and headers spell one ETag differently."""
    return xxhash.xxh3_64_intdigest(etag.removeprefix("W/").strip('"').encode())


def version_of(meta: Mapping[str, Any]) -> Version | None:
    """None if the server gives neither an ETag nor a time."""
    if meta["e_tag"]:
        return Version(meta["size"], stamp_of(meta["e_tag"]))
    seconds = int(meta["last_modified"].timestamp())
    return Version(meta["size"], seconds * 10**9) if seconds > 0 else None


class RemoteReader(Reader):
    def __init__(self, connection: Connection, path: str, first: Extent | None) -> None:
        """Raises Absent. The version comes with the first bytes, in one request."""
        self._connection, self._path = connection, path
        if first and first[0] < 0 and connection.origin.scheme == "az":  # Azure cannot count from the end.
            size = connection.request(path, lambda client: client.head(path))["size"]
            first = max(size + first[0], 0), first[1]
        self.version, *piece = self._fetch(first)
        self._pieces: list[Any] = [piece]  # Offsets and bytes, in order.

    def _fetch(self, extent: Extent | None) -> tuple[Version, int, memoryview]:
        options: dict[str, Any] = {}
        if extent:
            options["range"] = {"suffix": extent[1]} if extent[0] < 0 else (extent[0], sum(extent))

        def get(client: Any) -> tuple[Version | None, int, memoryview]:
            answer = client.get(self._path, options=options)
            return version_of(answer.meta), answer.range[0], memoryview(answer.bytes())

        try:
            version, offset, data = self._connection.request(self._path, get)
        except NoRange:  # A simple server, or an empty object.
            if extent is None:
                raise
            return self._fetch(None)
        if version is None and extent:
            return self._fetch(None)
        return version or Version(len(data), xxhash.xxh3_64_intdigest(data)), offset, data

    def _more(self, extent: Extent) -> tuple[int, memoryview]:
        try:
            version, offset, data = self._fetch(extent)
        except Absent:
            version = None
        if version != self.version:  # ESTALE has the caller begin again.
            raise StoreError(errno.ESTALE, "it keeps changing", f"{self._connection.origin}/{self._path}")
        return offset, data

    def _held(self, offset: int, size: int) -> memoryview | None:
        if (at := bisect.bisect_right(self._pieces, offset, key=lambda piece: piece[0])) > 0:
            start, data = self._pieces[at - 1]
            if offset + size <= start + len(data):
                return memoryview(data[offset - start : offset - start + size])
        return None

    def expect(self, extents: Sequence[Extent]) -> None:
        runs: list[list[int]] = []
        for offset, size in sorted(extent for extent in extents if extent[1]):
            if runs and offset <= runs[-1][1] + _GAP:
                runs[-1][1] = max(runs[-1][1], offset + size)
            else:
                runs.append([offset, offset + size])
        wanted = [(start, stop - start) for start, stop in runs if self._held(start, stop - start) is None]
        pieces = [*self._pieces, *(in_flight if len(wanted) > 1 else map)(self._more, wanted)]
        self._pieces = []
        for start, data in sorted(pieces, key=lambda piece: (piece[0], -len(piece[1]))):
            if self._held(start, len(data)) is None:
                self._pieces.append((start, data))

    def read(self, offset: int, size: int) -> memoryview:
        if (size := min(size, self.version.size - offset)) <= 0:
            return memoryview(b"")
        if (held := self._held(offset, size)) is not None:
            return held
        start, data = self._more((offset, size))
        return data[offset - start : offset - start + size]

    def __exit__(self, *error: object) -> None:
        self._pieces = []
