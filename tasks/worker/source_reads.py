"""What a worker read for a box of stored objects, and the digests of it that go into their records."""

import secrets

import numpy as np

from tilewright.core.digest import Hashes, Integers
from tilewright.core.grid import Box, Index, Shape, count_chunks, ravel
from tilewright.core.records import joined
from tilewright.storage.arrays.source import Source, StoredChunk
from tilewright.storage.native.chunks import Chunks, new_chunks
from tilewright.storage.native.hashes import content_hashes, source_hashes
from tilewright.tasks.compute.job import Stage


def reading_of(source: Source, index: Index, stored: StoredChunk) -> Chunks:
    """The record of one chunk that was read by itself."""
    chunks = new_chunks([ravel(index, source.layout.chunk_grid)])
    chunks[["size", "stamp", "checksum"]] = stored.version.size, stored.version.stamp, source.checksum(stored)
    return chunks


class SourceReadings:
    """Collects the readings of the source chunks behind a box of the result's stored objects."""

    def __init__(self, stage: Stage, objects: Box) -> None:
        layout = stage.target.layout
        self._stage = stage
        self._objects = objects
        self._region = objects.scaled(layout.stored_object_shape).clipped(layout.shape)  # The same box, in elements.
        self._readings: dict[str, list[Chunks]] = {name: [] for name in stage.inputs}

    def add(self, name: str, chunks: Chunks) -> None:
        """Adds the versions and checksums with which chunks of the named input were read."""
        self._readings[name].append(chunks)

    def digests(self) -> Hashes:
        """Two digests for each stored object of the box, along a last axis: of its sources' versions, and content."""
        total = np.zeros((*self._objects.shape, 2), np.uint64)
        total[..., 1] = 1  # In a record, 0 means that the content is not known.
        for position, (name, source) in enumerate(self._stage.inputs.items()):
            layout = source.layout
            readings = _one_for_each_chunk(self._readings[name])
            chunks = layout.chunk_indices(readings["number"])
            owners = chunks // layout.chunks_per_object
            numbers = np.ravel_multi_index(tuple(owners.T), layout.grid)
            versions = source_hashes(position, numbers, readings["size"], readings["stamp"])
            contents = content_hashes(position, chunks, readings["checksum"])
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
        reach = stage.spans(name, self._region, stage.digest_step(name), step)
        for (start, stop), origin, length in zip(reach, needed.start, grid, strict=True):
            first = (start - origin) % length
            spans.append((first, first + stop - start))
        return stage.digest_terms(name, placed, spans, self._objects.shape)


def _one_for_each_chunk(batches: list[Chunks]) -> Chunks:
    """One reading of each chunk. That of a chunk which changed between two reads is random, so no audit will match."""
    if len(batches) == 1:
        return batches[0]
    readings = joined(batches)
    _, first, chunk_of = np.unique(readings["number"], return_index=True, return_inverse=True)
    distinct: Chunks = readings.take(first)
    identifying = ["size", "stamp", "checksum"]
    changed = chunk_of[readings[identifying] != distinct[identifying][chunk_of]]
    distinct[identifying][changed] = 0, secrets.randbits(64), secrets.randbits(64)
    return distinct


def _randomise_changed_shards(shards: Integers, versions: Hashes) -> Hashes:
    """Each chunk's hash of its shard's version, made random for a shard that changed between the reads of two chunks.

    No audit will match that, so the result is computed again.
    """
    _, first, shard_of = np.unique(shards, return_index=True, return_inverse=True)
    changed = shards[versions != versions[first][shard_of]]
    return np.where(np.isin(shards, changed), np.uint64(secrets.randbits(64)), versions) if len(changed) else versions
