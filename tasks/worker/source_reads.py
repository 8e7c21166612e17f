"""What a worker read for a box of stored objects, and the digests of it that go into their records."""

import secrets
from typing import NamedTuple

import numpy as np

from tilewright.core.digest import Hashes, Integers, content_hashes, source_hashes
from tilewright.core.grid import Box, Index, Shape, count
from tilewright.tasks.compute.job import Stage


class Reading(NamedTuple):
    """Of one chunk."""

    size: int  # Of the stored object that holds it, or -1 if that is absent.
    stamp: int  # Of that object.
    checksum: int  # Of the chunk's own stored bytes, or 0 if it has none.


class Readings:
    def __init__(self, stage: Stage, objects: Box) -> None:
        layout = stage.target.layout
        self._stage, self._objects = stage, objects
        self._cells = objects.scaled(layout.objects).clipped(layout.shape)
        self._chunks: dict[str, dict[Index, Reading]] = {name: {} for name in stage.inputs}

    def note(self, name: str, chunk: Index, reading: Reading) -> None:
        if self._chunks[name].setdefault(chunk, reading) != reading:
            # It changed between two reads. No audit will match this, so the result is computed again.
            self._chunks[name][chunk] = Reading(0, secrets.randbits(64), secrets.randbits(64))

    def digests(self) -> Hashes:
        """For each object of the box, along a last axis: the digest of its sources' versions, and of their content."""
        total = np.zeros((*self._objects.shape, 2), np.uint64)
        total[..., 1] = 1  # In a record, 0 means that the content is not known.
        for position, (name, source) in enumerate(self._stage.inputs.items()):
            layout, readings = source.layout, self._chunks[name]
            chunks = np.array(list(readings))
            sizes, stamps, checksums = zip(*readings.values(), strict=True)
            owners = chunks // layout.per_object
            numbers = np.ravel_multi_index(tuple(owners.T), layout.grid)
            versions = source_hashes(position, numbers, sizes, np.array(stamps, np.uint64))
            contents = content_hashes(position, chunks, np.array(checksums, np.uint64))
            if layout.shards is None:  # Both in one go.
                total += self._sums(name, layout.chunks, chunks, np.stack([versions, contents], axis=-1))
            else:
                total[..., :1] += self._sums(name, layout.objects, owners, _agreed(numbers, versions)[:, None])
                total[..., 1:] += self._sums(name, layout.chunks, chunks, contents[:, None])
        return total

    def _sums(self, name: str, step: Shape, indices: Integers, hashes: Hashes) -> Hashes:
        """Sums the hashes of an input's pieces, which have the shape `step`, over the reach of each object."""
        stage, grid = self._stage, count(self._stage.inputs[name].layout.shape, step)
        around = stage.needs(name, self._cells, step)
        placed = np.zeros((*around.shape, hashes.shape[-1]), np.uint64)
        placed[tuple(((indices - around.start) % grid).T)] = hashes
        spans = []
        reach = stage.spans(name, self._cells, stage.target.layout.objects, step)
        for (start, stop), origin, length in zip(reach, around.start, grid, strict=True):
            first = (start - origin) % length
            spans.append((first, first + stop - start))
        return stage.sums(name, placed, spans, self._objects.shape)


def _agreed(shards: Integers, versions: Hashes) -> Hashes:
    """Each chunk's hash of its shard's version, spoilt for a shard that changed between the reads of two chunks."""
    _, first, shard_of = np.unique(shards, return_index=True, return_inverse=True)
    changed = shards[versions != versions[first][shard_of]]
    return np.where(np.isin(shards, changed), np.uint64(secrets.randbits(64)), versions)
