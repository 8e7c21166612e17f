"""An array to read: its stored chunks, and the versions that they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from tilewright.core.errors import CorruptChunkError
from tilewright.core.grid import Index
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec, max_chunk_bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.remote.errors import Unreachable
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import ABSENT, Extent, Reader, Store, Version


class StoredChunk(NamedTuple):
    """A chunk's encoded bytes, or None if it is all fill, and the version of the stored object that holds it."""

    data: memoryview | None
    version: Version


@dataclass(frozen=True)
class Source:
    """An array in a store, whose chunks are read as they are stored, without decoding."""

    store: Store
    layout: Layout
    is_intermediate: bool = False  # Whether an earlier stage of the job wrote it.

    @property
    def by_checksum(self) -> bool:
        """Whether a chunk's version is its checksum, as it is for an earlier stage's result that has no shards.

        Checksums survive copying, but a shard is read only in part.
        """
        return self.is_intermediate and not self.layout.shards

    def read(self, chunks: Sequence[Index]) -> list[StoredChunk]:
        """Reads chunks of one stored object."""
        return retrying(lambda: self._read(chunks))

    def read_each(
        self, objects: Sequence[Sequence[Index]]
    ) -> Iterator[list[StoredChunk] | OSError | CorruptChunkError]:
        """Reads the chunks of several stored objects, in parallel if they are remote.

        It yields the chunks of each, or the error that it met, which does not stop the others.
        """
        outage: list[OSError] = []

        def attempt(chunks: Sequence[Index]) -> list[StoredChunk] | OSError | CorruptChunkError:
            if outage:  # Or each request in turn would wait for the server as long again.
                return outage[0]
            try:
                return self.read(chunks)
            except (OSError, CorruptChunkError) as error:
                if isinstance(error, Unreachable):
                    outage.append(error)
                return error

        each = map if isinstance(self.store, FolderStore) else self.store.map  # A worker has its own threads for files.
        yield from each(attempt, objects)

    def _read(self, chunks: Sequence[Index]) -> list[StoredChunk]:
        layout = self.layout
        first = shards.index_extent(layout) if layout.shards else None
        reader = self.store.open(layout.key(layout.stored_object_of(chunks[0])), first)
        if reader is None:
            return [StoredChunk(None, ABSENT)] * len(chunks)
        encoded: list[memoryview | None] = [None] * len(chunks)
        limit = self._max_stored_bytes
        with reader:
            for place, (offset, size) in enumerate(self._extents(reader, chunks)):
                if offset == shards.NO_CHUNK:
                    continue
                if size > limit:  # Before it is read, since a zip may have inflated it.
                    raise self.corrupt(chunks[0], f"it has {size} bytes for values that take {layout.chunk_bytes}")
                encoded[place] = memoryview(reader.read(offset, size))
        return [StoredChunk(data, self._version(data, reader.version)) for data in encoded]

    @property
    def _max_stored_bytes(self) -> float:
        """The largest size that a valid stored chunk can have."""
        return max_chunk_bytes(self.layout)

    def _version(self, data: memoryview | None, stored: Version) -> Version:
        if self.by_checksum and data is not None:
            return Version(len(data), xxhash.xxh3_64_intdigest(data))
        return stored

    def checksum(self, stored: StoredChunk) -> int:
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
        path = self.store.path(self.layout.key(self.layout.stored_object_of(chunk)))
        if self.is_intermediate:
            return CorruptChunkError(f"{path} is corrupt: {cause}. Run `tilewright verify`, and then the job again.")
        return CorruptChunkError(f"The source {self.layout.noun} {path} is corrupt: {cause}. Restore it and run again.")
