"""Reads a batch of an array's stored chunks, as records and one buffer."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.errors import CorruptChunkError
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.local_keys import local_keys
from tilewright.storage.arrays.source import Source, StoredChunk
from tilewright.storage.native import files
from tilewright.storage.native.chunks import ALIGNMENT, Chunks, new_chunks
from tilewright.storage.stores.folder import FileReader, FolderStore


@dataclass
class ChunkBatch:
    """Chunks as they are stored. Each that is not among the `errors` has its version, its length and its checksum."""

    chunks: Chunks
    buffer: NDArray[np.uint8]
    used: int = 0  # The bytes of the buffer that hold chunks.
    # Both are by a chunk's place in the batch.
    elsewhere: dict[int, memoryview] = field(default_factory=dict)  # The bytes for which the buffer had no room.
    errors: dict[int, Exception] = field(default_factory=dict)

    @property
    def present(self) -> Integers:
        """The places of the chunks that have bytes. The others are all fill, or met an error."""
        return np.flatnonzero((self.chunks["served"] != 0) & (self.chunks["length"] >= 0))

    @property
    def buffered(self) -> Integers:
        """The places of the chunks whose bytes are in the buffer."""
        return np.setdiff1d(self.present, list(self.elsewhere)) if self.elsewhere else self.present

    def contents(self, places: Integers | None = None) -> list[tuple[int, memoryview]]:
        """The place and the bytes of each chunk that has any, or of these among them."""
        present, buffer = self.present if places is None else places, self.buffer.data
        extents = zip(present.tolist(), self.chunks[["offset", "length"]][present].tolist(), strict=True)
        return [(place, self.elsewhere.get(place, buffer[at : at + length])) for place, (at, length) in extents]


def usual_room(layout: Layout) -> int:
    """The room in a buffer for one stored chunk, even if compressing it has made it a little larger."""
    return (layout.chunk_bytes + layout.chunk_bytes // 64 + 1024) // ALIGNMENT * ALIGNMENT


def native_source(source: Source) -> files.Keys | files.RawArray | None:
    """How the native library can read an array's chunks by their numbers, if it can."""
    if source.layout.shards:
        return None
    with contextlib.suppress(OSError, CorruptChunkError):  # The source meets it again, and retries or names it.
        return local_keys(source.store, source.layout) or source.store.raw_array()
    return None


def read_batch(source: Source, numbers: Integers, buffer: NDArray[np.uint8] | None = None) -> ChunkBatch:
    """Reads the chunks with these numbers, into `buffer` as far as it has room. Those of a shard should be adjacent."""
    native = native_source(source)
    has_local_shards = bool(source.layout.shards and local_keys(source.store, source.layout))
    if buffer is None:  # Other stores bring buffers of their own.
        buffer = np.empty(len(numbers) * usual_room(source.layout) if native or has_local_shards else 0, np.uint8)
    batch = ChunkBatch(new_chunks(numbers), buffer)
    if has_local_shards:
        for places in _by_stored_object(source.layout, numbers):
            with contextlib.suppress(OSError, ValueError):  # The source meets it again, and retries or names it.
                _read_shard(source, batch, batch.chunks[places[0] : places[-1] + 1])
    elif native:
        batch.used = files.read_files(native, batch.chunks, buffer)
    if len(unserved := np.flatnonzero(batch.chunks["served"] == 0)):
        _read_through_store(source, batch, unserved)
    settle_versions(source, batch.chunks)
    return batch


def settle_versions(source: Source, chunks: Chunks) -> None:
    """Puts checksums in place of the stamps of chunks that were read, if their source goes by those."""
    if source.by_checksum:
        chunks["stamp"] = chunks["checksum"]


def _by_stored_object(layout: Layout, numbers: Integers) -> list[Integers]:
    """Cuts the places of chunks into runs that lie in one stored object."""
    return np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(layout.stored_objects_of(numbers))) + 1)


def _read_shard(source: Source, batch: ChunkBatch, chunks: Chunks) -> None:
    """Reads some of the batch's chunks, all of one local shard."""
    assert isinstance(source.store, FolderStore)
    layout = source.layout
    indices = layout.chunk_indices(chunks["number"])
    with FileReader(source.store.path(layout.key(layout.stored_object_of(indices[0].tolist())))) as shard:
        offsets, lengths = shards.read_index(shard, layout)[tuple((indices % layout.chunks_per_object).T)].T
        size = shard.version.size
        is_absent = (offsets == shards.NO_CHUNK) & (lengths == shards.NO_CHUNK)
        if (is_absent | ((offsets <= size) & (lengths <= size - offsets))).all():
            chunks["offset"], chunks["length"] = offsets.view(np.int64), lengths.view(np.int64)  # NO_CHUNK is -1.
            chunks["size"], chunks["stamp"] = size, shard.version.stamp
            batch.used = files.read_ranges(shard.descriptor, chunks, batch.buffer, batch.used)


def _read_through_store(source: Source, batch: ChunkBatch, places: Integers) -> None:
    """Reads some of the batch's chunks one stored object at a time, as any store can."""
    numbers = batch.chunks["number"][places]
    runs = _by_stored_object(source.layout, numbers)
    indices = source.layout.chunk_indices(numbers)
    outcomes = source.read_each([list(map(tuple, indices[run].tolist())) for run in runs])
    for run, outcome in zip(runs, outcomes, strict=True):
        if isinstance(outcome, Exception):
            batch.errors |= dict.fromkeys(places[run].tolist(), outcome)
        else:
            for place, stored in zip(places[run].tolist(), outcome, strict=True):
                _add(batch, place, stored, source.checksum(stored))


def _add(batch: ChunkBatch, place: int, stored: StoredChunk, checksum: int) -> None:
    """Fills in a chunk's record, and copies its bytes to the buffer if that has room."""
    data, version, offset = stored.data, stored.version, batch.used
    length = -1 if data is None else len(data)
    batch.chunks[place] = batch.chunks["number"][place], offset, length, version.size, version.stamp, 0, checksum, 1
    if data is not None and offset + length <= batch.buffer.size:
        batch.buffer[offset : offset + length] = np.frombuffer(data, np.uint8)
        batch.used += -(-length // ALIGNMENT) * ALIGNMENT
    elif data is not None:
        batch.elsewhere[place] = data
