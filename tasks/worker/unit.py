"""A unit of work on its way through a worker."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.grid import Box, Index, Shape, full_boxes
from tilewright.storage.checkpoint.partials import Partials
from tilewright.storage.checkpoint.sink import ObjectWriter, Sink
from tilewright.tasks.chunkio.cache import Entry
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.worker.messages import Work
from tilewright.tasks.worker.source_reads import Readings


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
        self.number, self.decode_on_cpu = work.unit, work.decode_on_cpu
        self._stage, self._tiling = stage, tiling
        self._objects = tiling.objects(work.unit)
        self._wanted = np.ones(self._objects.shape, bool) if work.wanted is None else work.wanted
        self._ctimes = work.ctimes
        self.readings = Readings(stage, self._objects)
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
                yield Tile(self, box, {name: stage.chunks(name, box) for name in stage.arrays})

    def digests(self) -> list[tuple[ObjectWriter, tuple[int, int, int]]]:
        """Each committed object with the three digests of its source, as a record has them."""
        read = self.readings.digests()[self._wanted].tolist()
        rows = zip(self.pending.values(), read, self._ctimes or [0] * len(read), strict=True)
        return [(pending.writer, (digest, ctimes, content)) for pending, (digest, content), ctimes in rows]

    def abandon(self) -> None:
        """Drops half-written objects. `ended` must be set, so that no more are begun."""
        for pending in self.pending.values():
            with pending.lock:
                pending.writer.reset()
