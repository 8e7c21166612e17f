"""An array to read: its stored chunks, and the versions that they came from."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.core.errors import CorruptChunkError
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.codecs import CpuCodec, most_bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.remote.errors import Unreachable
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import ABSENT, Reader, Store, Version

# Offers a buffer of the given size to read a chunk into, or None if it has no room.
Reserve = Callable[[int], memoryview | None]

VERSION = np.dtype([("number", "i8"), ("size", "i8"), ("stamp", "u8"), ("ctime", "u8")])
Versions = NDArray[Any]  # A row for each stored object.


class Stored(NamedTuple):
    """A chunk's encoded bytes, or None if it is all fill, and the version of the object that holds it."""

    data: memoryview | None
    version: Version


@dataclass(frozen=True)
class Source:
    store: Store
    layout: Layout
    made: bool = False  # By an earlier stage of the job.

    @property
    def by_checksum(self) -> bool:
        """Checksums survive copying, but a shard is read only in part."""
        return self.made and not self.layout.shards

    def read(self, chunks: Sequence[Index], reserve: Reserve | None = None) -> list[Stored]:
        """Reads chunks of one stored object."""
        return retrying(lambda: self._read(chunks, reserve))

    def read_each(
        self, objects: Sequence[Sequence[Index]], reserve: Reserve | None = None
    ) -> Iterator[list[Stored] | OSError | CorruptChunkError]:
        """Reads the chunks of several objects, side by side if they are remote. An error spoils only its own."""
        remote = self.store.remote
        outage: list[OSError] = []

        def attempt(chunks: Sequence[Index]) -> list[Stored] | OSError | CorruptChunkError:
            if outage:  # Or each object in turn would wait for the server as long again.
                return outage[0]
            try:
                return self.read(chunks, None if remote else reserve)
            except (OSError, CorruptChunkError) as error:
                if isinstance(error, Unreachable):
                    outage.append(error)
                return error

        for found in self.store.map(attempt, objects):
            if remote and reserve and isinstance(found, list):  # On this thread, since `reserve` is for one.
                found = [Stored(data and _moved(data, reserve), version) for data, version in found]
            yield found

    def _read(self, chunks: Sequence[Index], reserve: Reserve | None) -> list[Stored]:
        layout = self.layout
        first = shards.index_extent(layout) if layout.shards else None
        reader = self.store.open(layout.key(layout.owner(chunks[0])), first)
        if reader is None:
            return [Stored(None, ABSENT)] * len(chunks)
        found: list[memoryview | None] = [None] * len(chunks)
        reserved, most = {}, self._most_bytes
        with reader:
            for place, (offset, size) in enumerate(self._extents(reader, chunks)):
                if offset == shards.NO_CHUNK:
                    continue
                if size > most:  # Before it is read, since a zip may have inflated it.
                    raise self.corrupt(chunks[0], f"it has {size} bytes for values that take {layout.chunk_bytes}")
                if reserve and (space := reserve(size)) is not None:
                    reserved[place] = space, offset
                else:
                    found[place] = memoryview(reader.read(offset, size))
            for place, length in zip(reserved, reader.read_parts(list(reserved.values())), strict=True):
                found[place] = reserved[place][0][:length]
        return [Stored(data, self._version(data, reader.version)) for data in found]

    @property
    def _most_bytes(self) -> float:
        """The largest size that a sound stored chunk can have."""
        return most_bytes(self.layout)

    def _version(self, data: memoryview | None, stored: Version) -> Version:
        return Version(len(data), xxhash.xxh3_64_intdigest(data)) if self.by_checksum and data is not None else stored

    def checksum(self, stored: Stored) -> int:
        """Of a chunk's stored bytes, or 0 if it has none."""
        if stored.data is None:
            return 0
        # In this form xxhash lets other threads run meanwhile.
        return stored.version.stamp if self.by_checksum else xxhash.xxh3_64(stored.data).intdigest()

    def decodes(self, index: Index) -> bool:
        """Whether every chunk of a stored object can be read."""
        codec, chunks = CpuCodec(self.layout), list(self.layout.chunks_in(index).indices())
        step = max((16 << 20) // self.layout.chunk_bytes, 1)
        try:
            for start in range(0, len(chunks), step):
                for data, _ in self.read(chunks[start : start + step]):
                    if data is not None and not codec.accepts(data):
                        return False
        except CorruptChunkError:
            return False
        return True

    def _extents(self, reader: Reader, chunks: Sequence[Index]) -> list[tuple[int, int]]:
        if self.layout.shards is None:
            return [(0, reader.version.size)]
        try:
            index = shards.read_index(reader, self.layout)
        except ValueError as error:
            raise self.corrupt(chunks[0], error) from None
        extents = [index[shards.position(self.layout, chunk)].tolist() for chunk in chunks]
        for chunk, (offset, size) in zip(chunks, extents, strict=True):
            if (offset, size) != (shards.NO_CHUNK,) * 2 and offset + size > reader.version.size:
                raise self.corrupt(chunk, "its index points past its end")
        reader.expect([extent for extent in extents if extent[0] != shards.NO_CHUNK])
        return extents

    def corrupt(self, chunk: Index, cause: object) -> CorruptChunkError:
        path = self.store.path(self.layout.key(self.layout.owner(chunk)))
        if self.made:
            return CorruptChunkError(f"{path} is corrupt: {cause}. Run `tilewright verify`, and then the job again.")
        return CorruptChunkError(f"The source {self.layout.noun} {path} is corrupt: {cause}. Restore it and run again.")


def _moved(data: memoryview, reserve: Reserve) -> memoryview:
    if (space := reserve(len(data))) is None:
        return data
    space[:] = data
    return space


def scan(store: Store, layout: Layout, interrupt: Callable[[], None]) -> Iterator[tuple[int, Version]]:
    """The number and version of every stored object of an array. `interrupt` is called now and then."""
    number_of = layout.numbering()
    for seen, (key, version) in enumerate(
        store.walk(*_chunk_folder(layout)) if store.listable else _asked(store, layout)
    ):
        if seen % 64 == 0:
            interrupt()
        if version.size >= 0 and (number := number_of(key)) is not None:
            yield number, version


def versions(source: Source, interrupt: Callable[[], None]) -> Iterator[Versions]:
    """Like `scan`, in tables."""
    rows = ((number, *version) for number, version in scan(source.store, source.layout, interrupt))
    while len(table := np.fromiter(itertools.islice(rows, 1 << 16), VERSION)):
        yield table


def presence(store: Store, layout: Layout) -> NDArray[np.bool_]:
    """Which objects of an array are stored. It takes listings only, so it is quicker than `scan`."""
    numbers = map(layout.numbering(), store.keys(*_chunk_folder(layout)))
    present = np.zeros(layout.total, bool)
    present[np.fromiter((number for number in numbers if number is not None), np.int64)] = True
    return present


def _chunk_folder(layout: Layout) -> tuple[str, int]:
    """The folder that holds the stored objects, and how many levels below it they lie."""
    if layout.scalar or layout.separator != "/":
        return "", 1
    return layout.key_prefix.rstrip("/"), len(layout.shape)


def _asked(store: Store, layout: Layout) -> Iterator[tuple[str, Version]]:
    """Without a listing, every possible object is asked for."""
    return store.map(lambda key: (key, store.version(key)), map(layout.key, Box.whole(layout.grid).indices()))
