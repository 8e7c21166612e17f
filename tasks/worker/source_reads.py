"""What a worker read for a box of stored objects, and the digests of it that go into their records."""

import secrets
from typing import NamedTuple

import numpy as np

from tilewright.core.digest import Hashes, Integers, content_hashes, source_hashes
from tilewright.core.grid import Box, Index, Shape, count_chunks
from tilewright.storage.stores.store import Version
from tilewright.tasks.compute.job import Stage


class ChunkReading(NamedTuple):
    """What identifies a source chunk as it was when it was read."""

    size: int  # The size of the stored object that holds the chunk, or -1 if that is absent.
    stamp: int  # The stored object's modification time, or a hash of its ETag.
    checksum: int  # The checksum of the chunk's own stored bytes, or 0 if it has none.

    @classmethod
    def of(cls, version: Version, checksum: int) -> "ChunkReading":
        """The reading of a chunk with this checksum, from a stored object of this version."""
        return cls(version.size, version.stamp, checksum)


class SourceReadings:
    """Collects the readings of the source chunks behind a box of the result's stored objects."""

    def __init__(self, stage: Stage, objects: Box) -> None:
        layout = stage.target.layout
        self._stage = stage
        self._objects = objects
        self._region = objects.scaled(layout.stored_object_shape).clipped(layout.shape)  # The same box, in elements.
        self._readings: dict[str, dict[Index, ChunkReading]] = {name: {} for name in stage.inputs}

    def add(self, name: str, chunk: Index, reading: ChunkReading) -> None:
        """Adds a reading of a chunk of the named input."""
        if self._readings[name].setdefault(chunk, reading) != reading:
            # It changed between two reads. No audit will match this, so the result is computed again.
            self._readings[name][chunk] = ChunkReading(0, secrets.randbits(64), secrets.randbits(64))

    def digests(self) -> Hashes:
        """Two digests for each stored object of the box, along a last axis: of its sources' versions, and content."""
        total = np.zeros((*self._objects.shape, 2), np.uint64)
        total[..., 1] = 1  # In a record, 0 means that the content is not known.
        for position, (name, source) in enumerate(self._stage.inputs.items()):
            layout = source.layout
            readings = self._readings[name]
            chunks = np.array(list(readings))
            sizes, stamps, checksums = zip(*readings.values(), strict=True)
            owners = chunks // layout.chunks_per_object
            numbers = np.ravel_multi_index(tuple(owners.T), layout.grid)
            versions = source_hashes(position, numbers, sizes, np.array(stamps, np.uint64))
            contents = content_hashes(position, chunks, np.array(checksums, np.uint64))
            if layout.shards is None:  # Each chunk is a stored object, so both digests are summed in one go.
                total += self._sum_over_reach(name, layout.chunks, chunks, np.stack([versions, contents], axis=-1))
            else:
                versions = _randomise_changed_shards(numbers, versions)
                total[..., :1] += self._sum_over_reach(name, layout.stored_object_shape, owners, versions[:, None])
                total[..., 1:] += self._sum_over_reach(name, layout.chunks, chunks, contents[:, None])
        return total

    def _sum_over_reach(self, name: str, step: Shape, indices: Integers, hashes: Hashes) -> Hashes:
        """Sums the hashes of an input's chunks or shards, of shape `step`, over each stored object's reach."""
        stage = self._stage
        grid = count_chunks(stage.inputs[name].layout.shape, step)
        needed = stage.needed_blocks(name, self._region, step)
        # Lays the hashes out in the needed box, whose indices may wrap around the input's edges.
        placed = np.zeros((*needed.shape, hashes.shape[-1]), np.uint64)
        placed[tuple(((indices - needed.start) % grid).T)] = hashes
        spans = []
        reach = stage.spans(name, self._region, stage.target.layout.stored_object_shape, step)
        for (start, stop), origin, length in zip(reach, needed.start, grid, strict=True):
            first = (start - origin) % length
            spans.append((first, first + stop - start))
        return stage.digest_terms(name, placed, spans, self._objects.shape)


def _randomise_changed_shards(shards: Integers, versions: Hashes) -> Hashes:
    """Each chunk's hash of its shard's version, made random for a shard that changed between the reads of two chunks.

    No audit will match that, so the result is computed again.
    """
    _, first, shard_of = np.unique(shards, return_index=True, return_inverse=True)
    changed = shards[versions != versions[first][shard_of]]
    return np.where(np.isin(shards, changed), np.uint64(secrets.randbits(64)), versions)
