"""A unit of work on its way through a worker."""

import itertools
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilewright.storage.digest import Hashes, source_hashes
from tilewright.storage.grid import Box, Index, Shape, count, full_boxes, ravel
from tilewright.storage.partials import Partials
from tilewright.storage.sink import ObjectWriter, Sink
from tilewright.storage.store import Version
from tilewright.tasks.cache import Entry
from tilewright.tasks.job import Stage
from tilewright.tasks.messages import Work
from tilewright.tasks.tiling import Tiling


@dataclass(eq=False)
class Pending:
    """A stored object of a unit, and how many of its chunks are still to come."""

    writer: ObjectWriter
    chunks: int
    remaining: int
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Tile:
    unit: "Unit"
    box: Box
    needs: dict[str, list[Index]]  # The chunks of each input.
    held: dict[str, dict[Index, Entry]] = field(default_factory=dict)


class Unit:
    def __init__(self, work: Work, stage: Stage, tiling: Tiling, sink: Sink) -> None:
        layout = stage.target.layout
        self.number, self.careful = work.unit, work.careful
        self._stage, self._tiling = stage, tiling
        self._objects = tiling.objects(work.unit)
        self._wanted = np.ones(self._objects.shape, bool) if work.wanted is None else work.wanted
        self._versions: dict[str, dict[Index, Version]] = {name: {} for name in stage.inputs}
        self.pending: dict[Index, Pending] = {}
        for index in itertools.compress(self._objects.indices(), self._wanted.flat):
            chunks = tiling.cells(Box.cell(index)).covering(layout.chunks).size if layout.shards else 1
            self.pending[index] = Pending(sink.writer(index), chunks, chunks)
        self.uncommitted = len(self.pending)
        self.partials: list[Partials] = []
        self.computing = 0  # Tiles.
        self.dropped = self.ended = False

    def tiles(self, shape: Shape) -> Iterator[Tile]:
        stage = self._stage
        for objects in full_boxes(self._wanted, self._objects) if stage.computation.splittable else [self._objects]:
            for box in self._tiling.cells(objects).tiles(shape):
                needs = {}
                for name, source in stage.arrays.items():
                    layout = source.layout
                    needs[name] = _wrapped(stage.needs(name, box, layout.chunks), count(layout.shape, layout.chunks))
                yield Tile(self, box, needs)

    def note_versions(self, tile: Tile) -> None:
        for name, entries in tile.held.items():
            owner = self._stage.inputs[name].layout.owner
            for chunk, entry in entries.items():
                self.note_version(name, owner(chunk), entry.version)

    def note_version(self, name: str, index: Index, version: Version) -> None:
        if self._versions[name].setdefault(index, version) != version:
            # It changed between two reads. No audit will match this, so the result is computed again.
            self._versions[name][index] = Version(0, secrets.randbits(64))

    def digests(self) -> list[tuple[ObjectWriter, int]]:
        """Each committed object with the digest of what was read for it."""
        total = sum(self._digests(position, name) for position, name in enumerate(self._stage.inputs))
        wanted = np.asarray(total)[self._wanted].tolist()
        return [(pending.writer, digest) for pending, digest in zip(self.pending.values(), wanted, strict=True)]

    def _digests(self, position: int, name: str) -> Hashes:
        layout, cells = self._stage.inputs[name].layout, self._tiling.cells(self._objects)
        around, grid = self._stage.needs(name, cells, layout.objects), np.array(layout.grid)
        versions = self._versions[name]
        sizes, stamps = zip(*versions.values(), strict=True)
        numbers = [ravel(index, layout.grid) for index in versions]
        hashes = np.zeros(around.shape, np.uint64)
        places = (np.array(list(versions)) - around.start) % grid
        hashes[tuple(places.T)] = source_hashes(position, numbers, sizes, np.array(stamps, np.uint64))
        spans = []
        for (start, stop), origin, length in zip(
            self._stage.object_spans(name, cells), around.start, layout.grid, strict=True
        ):
            spans.append(((start - origin) % length, (start - origin) % length + stop - start))
        return self._stage.sums(name, hashes, spans, self._objects.shape)

    def abandon(self) -> None:
        """Drops half-written objects. `ended` must be set, so that no more are begun."""
        for pending in self.pending.values():
            with pending.lock:
                pending.writer.reset()


def _wrapped(box: Box, grid: Shape) -> list[Index]:
    axes = ([i % n for i in range(a, b)] for a, b, n in zip(box.start, box.stop, grid, strict=True))
    return list(itertools.product(*axes))
