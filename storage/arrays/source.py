"""An array to read: its stored chunks, and the versions that they came from."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.core.control import Interrupt
from tilewright.core.errors import CorruptChunkError
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.codecs import CpuCodec, max_chunk_bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.remote.errors import Unreachable
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import ABSENT, Extent, Reader, Store, Version

# Offers a buffer of the given size to read a chunk into, or None if it has no room.
Reserve = Callable[[int], memoryview | None]

# The number and the `Version` of a stored object, as a row of a table.
VERSION = np.dtype([("number", "i8"), ("size", "i8"), ("stamp", "u8"), ("ctime", "u8")])
Versions = NDArray[Any]  # A table with such a row for each stored object.


class Stored(NamedTuple):
    """A chunk's encoded bytes, or None if it is all fill, and the version of the stored object that holds it."""

    data: memoryview | None
    version: Version


@dataclass(frozen=True)
class Source:
    """An array in a store, whose chunks are read as they are stored, without decoding."""

    store: Store
    layout: Layout
    made: bool = False  # Whether an earlier stage of the job wrote it.

    @property
    def by_checksum(self) -> bool:
        """Whether a chunk's version is its checksum, as it is for an earlier stage's result that has no shards.

        Checksums survive copying, but a shard is read only in part.
        """
        return self.made and not self.layout.shards

    def read(self, chunks: Sequence[Index], reserve: Reserve | None = None) -> list[Stored]:
        """Reads chunks of one stored object, into buffers from `reserve` where that has room."""
        return retrying(lambda: self._read(chunks, reserve))

    def read_each(
        self, objects: Sequence[Sequence[Index]], reserve: Reserve | None = None
    ) -> Iterator[list[Stored] | OSError | CorruptChunkError]:
        """Reads the chunks of several stored objects, in parallel if they are remote.

        It yields the chunks of each, or the error that it met, which does not stop the others.
        """
        remote = self.store.remote
        outage: list[OSError] = []

        def attempt(chunks: Sequence[Index]) -> list[Stored] | OSError | CorruptChunkError:
            if outage:  # Or each request in turn would wait for the server as long again.
                return outage[0]
            try:
                return self.read(chunks, None if remote else reserve)
            except (OSError, CorruptChunkError) as error:
                if isinstance(error, Unreachable):
                    outage.append(error)
                return error

        for result in self.store.map(attempt, objects):
            if remote and reserve and isinstance(result, list):  # On this thread, since `reserve` is not thread-safe.
                result = [Stored(_copy_to_reserved(data, reserve), version) for data, version in result]
            yield result

    def _read(self, chunks: Sequence[Index], reserve: Reserve | None) -> list[Stored]:
        layout = self.layout
        first = shards.index_extent(layout) if layout.shards else None
        reader = self.store.open(layout.key(layout.owner(chunks[0])), first)
        if reader is None:
            return [Stored(None, ABSENT)] * len(chunks)
        encoded: list[memoryview | None] = [None] * len(chunks)
        reserved = {}  # The buffer and offset of each chunk that has a buffer, by its place in `chunks`.
        limit = self._max_stored_bytes
        with reader:
            for place, (offset, size) in enumerate(self._extents(reader, chunks)):
                if offset == shards.NO_CHUNK:
                    continue
                if size > limit:  # Before it is read, since a zip may have inflated it.
                    raise self.corrupt(chunks[0], f"it has {size} bytes for values that take {layout.chunk_bytes}")
                space = reserve(size) if reserve else None
                if space is not None:
                    reserved[place] = space, offset
                else:
                    encoded[place] = memoryview(reader.read(offset, size))
            lengths = reader.read_parts(list(reserved.values()))
            for (place, (buffer, _)), length in zip(reserved.items(), lengths, strict=True):
                encoded[place] = buffer[:length]
        return [Stored(data, self._version(data, reader.version)) for data in encoded]

    @property
    def _max_stored_bytes(self) -> float:
        """The largest size that a valid stored chunk can have."""
        return max_chunk_bytes(self.layout)

    def _version(self, data: memoryview | None, stored: Version) -> Version:
        if self.by_checksum and data is not None:
            return Version(len(data), xxhash.xxh3_64_intdigest(data))
        return stored

    def checksum(self, stored: Stored) -> int:
        """The checksum of a chunk's stored bytes, or 0 if it has none."""
        if stored.data is None:
            return 0
        # In this form xxhash lets other threads run meanwhile.
        return stored.version.stamp if self.by_checksum else xxhash.xxh3_64(stored.data).intdigest()

    def decodes(self, index: Index) -> bool:
        """Whether every chunk of a stored object can be read."""
        codec = CpuCodec(self.layout)
        chunks = list(self.layout.chunks_in(index).indices())
        step = max((16 << 20) // self.layout.chunk_bytes, 1)  # About 16 MiB of values at a time.
        try:
            for start in range(0, len(chunks), step):
                for data, _ in self.read(chunks[start : start + step]):
                    if data is not None and not codec.accepts(data):
                        return False
        except CorruptChunkError:
            return False
        return True

    def _extents(self, reader: Reader, chunks: Sequence[Index]) -> list[Extent]:
        """Where each chunk lies within an open stored object. For a shard, it also has them prefetched."""
        if self.layout.shards is None:
            return [(0, reader.version.size)]
        try:
            index = shards.read_index(reader, self.layout)
        except ValueError as error:
            raise self.corrupt(chunks[0], error) from None
        extents = [index[shards.position(self.layout, chunk)].tolist() for chunk in chunks]
        for chunk, (offset, size) in zip(chunks, extents, strict=True):
            absent = offset == size == shards.NO_CHUNK
            if not absent and offset + size > reader.version.size:
                raise self.corrupt(chunk, "its index points past its end")
        reader.prefetch([extent for extent in extents if extent[0] != shards.NO_CHUNK])
        return extents

    def corrupt(self, chunk: Index, cause: object) -> CorruptChunkError:
        """The error to raise for a corrupt chunk, which names its stored object and the remedy."""
        path = self.store.path(self.layout.key(self.layout.owner(chunk)))
        if self.made:
            return CorruptChunkError(f"{path} is corrupt: {cause}. Run `tilewright verify`, and then the job again.")
        return CorruptChunkError(f"The source {self.layout.noun} {path} is corrupt: {cause}. Restore it and run again.")


def _copy_to_reserved(data: memoryview | None, reserve: Reserve) -> memoryview | None:
    """Moves a chunk's bytes to a buffer from `reserve`, if it has any and there is room."""
    if not data:
        return data
    space = reserve(len(data))
    if space is None:
        return data
    space[:] = data
    return space


def scan(store: Store, layout: Layout, interrupt: Interrupt) -> Iterator[tuple[int, Version]]:
    """The number and version of every stored object of an array. `interrupt` is called now and then."""
    number_of = layout.numbering()
    listing = store.walk(*_chunk_folder(layout)) if store.listable else _probe_every_key(store, layout)
    for seen, (key, version) in enumerate(listing):
        if seen % 64 == 0:
            interrupt()
        if version.size >= 0 and (number := number_of(key)) is not None:
            yield number, version


def versions(source: Source, interrupt: Interrupt) -> Iterator[Versions]:
    """The numbers and versions that `scan` gives, in tables of up to 65,536 rows."""
    rows = ((number, *version) for number, version in scan(source.store, source.layout, interrupt))
    while len(table := np.fromiter(itertools.islice(rows, 1 << 16), VERSION)):
        yield table


def presence(store: Store, layout: Layout) -> NDArray[np.bool_]:
    """For each stored object of an array, whether it exists. It takes listings only, so is quicker than `scan`."""
    numbers = map(layout.numbering(), store.keys(*_chunk_folder(layout)))
    present = np.zeros(layout.total, bool)
    present[np.fromiter((number for number in numbers if number is not None), np.int64)] = True
    return present


def _chunk_folder(layout: Layout) -> tuple[str, int]:
    """The folder that holds the stored objects, and how many levels below it they lie."""
    if layout.scalar or layout.separator != "/":
        return "", 1
    return layout.key_prefix.rstrip("/"), len(layout.shape)


def _probe_every_key(store: Store, layout: Layout) -> Iterator[tuple[str, Version]]:
    """Asks for the version of every possible stored object, for a store that cannot be listed."""
    return store.map(lambda key: (key, store.version(key)), map(layout.key, Box.whole(layout.grid).indices()))
