"""Reads a batch of an array's stored chunks, as records and one buffer."""

import contextlib
from collections.abc import Iterator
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
from tilewright.storage.stores.store import ABSENT

_MAX_OPEN_SHARDS = 32  # One thread opens them in turn, so more are better shared out.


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


@contextlib.contextmanager
def native_source(source: Source, chunks: Chunks) -> Iterator[files.NativeSource | None]:
    """Gives where the native library can read these chunks, if it can. Those of a shard must be adjacent."""
    with contextlib.ExitStack() as open_files:
        found: files.NativeSource | None = None
        # The source meets an error again, and retries or names it.
        with contextlib.suppress(OSError, ValueError, CorruptChunkError):
            keys = local_keys(source.store, source.layout)
            if not source.layout.shards:
                found = keys or source.store.contiguous_array()
            elif keys:
                found = _open_shards(source, chunks, open_files)
        yield found


def read_batch(source: Source, numbers: Integers, buffer: NDArray[np.uint8] | None = None) -> ChunkBatch:
    """Reads the chunks with these numbers, into `buffer` as far as it has room. Those of a shard should be adjacent."""
    layout = source.layout
    batch = ChunkBatch(new_chunks(numbers), np.empty(0, np.uint8) if buffer is None else buffer)
    for chunks in _by_shard(layout, batch.chunks) if layout.shards else [batch.chunks]:
        with native_source(source, chunks) as native:
            if native:
                if buffer is None:  # Other stores bring buffers of their own.
                    batch.buffer = buffer = np.empty(len(numbers) * usual_room(layout), np.uint8)
                used = files.read_files(native, chunks, buffer[batch.used :])
                chunks["offset"] += batch.used
                batch.used += used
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


def _by_shard(layout: Layout, chunks: Chunks) -> list[Chunks]:
    """Cuts records into views of those that lie in one shard."""
    return [chunks[run[0] : run[-1] + 1] for run in _by_stored_object(layout, chunks["number"]) if len(run)]


def _open_shards(source: Source, chunks: Chunks, open_files: contextlib.ExitStack) -> files.OpenShards | None:
    """Opens the local shards of some chunks, and fills in where those lie. None if the shards are too many."""
    assert isinstance(source.store, FolderStore)
    layout, descriptors = source.layout, []
    if len(groups := _by_shard(layout, chunks)) > _MAX_OPEN_SHARDS:
        return None
    for group in groups:
        indices = layout.chunk_indices(group["number"])
        path = source.store.path(layout.key(layout.stored_object_of(indices[0].tolist())))
        try:
            shard = open_files.enter_context(FileReader(path))
        except FileNotFoundError:  # It is all fill.
            group["length"], group["size"], group["stamp"] = -1, ABSENT.size, ABSENT.stamp
            descriptors.append(-1)
            continue
        offsets, lengths = shards.read_index(shard, layout)[tuple((indices % layout.chunks_per_object).T)].T
        size = shard.version.size
        is_absent = (offsets == shards.NO_CHUNK) & (lengths == shards.NO_CHUNK)
        if not (is_absent | ((offsets <= size) & (lengths <= size - offsets))).all():
            raise ValueError("its index points beyond its end")
        group["offset"], group["length"] = offsets.view(np.int64), lengths.view(np.int64)  # NO_CHUNK is -1.
        group["size"], group["stamp"] = size, shard.version.stamp
        descriptors.append(shard.descriptor)
    return files.OpenShards.of(chunks, np.repeat(np.array(descriptors, np.int64), list(map(len, groups))))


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
