"""A unit of work on its way through a worker, with its tiles and the stored objects that it writes."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.grid import Box, Index, Shape, mask_to_boxes
from tilewright.storage.checkpoint.partials import PartialResults
from tilewright.storage.checkpoint.sink import ObjectWriter, Sink
from tilewright.tasks.chunkio.cache import CacheEntry
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.worker.messages import Work
from tilewright.tasks.worker.source_reads import SourceReadings


@dataclass(eq=False)
class PendingWrite:
    """A stored object (a chunk or a shard) that a unit writes, and how many of its chunks are still to come."""

    writer: ObjectWriter
    total_chunks: int
    remaining_chunks: int  # Those not written yet, or -1 after a failed write.
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Tile:
    """A box of the result that is computed in one go, and the source chunks that it reads."""

    unit: "Unit"
    box: Box
    needed_chunks: dict[str, list[Index]]  # By input.
    entries: dict[str, dict[Index, CacheEntry]] = field(default_factory=dict)  # Their cache entries, once claimed.

    def all_entries(self) -> Iterator[tuple[str, Index, CacheEntry]]:
        """Each cache entry that the tile holds, after the name of its input and the index of its chunk."""
        for name, entries in self.entries.items():
            for chunk, entry in entries.items():
                yield name, chunk, entry


class Unit:
    """A box of whole stored objects that this worker must write, and how far it has got with them."""

    def __init__(self, work: Work, stage: Stage, tiling: Tiling, sink: Sink) -> None:
        layout = stage.target.layout
        self.number = work.unit
        self.decode_on_cpu = work.decode_on_cpu
        self._stage = stage
        self._tiling = tiling
        self._objects = tiling.unit_box(work.unit)
        self._wanted = np.ones(self._objects.shape, bool) if work.wanted is None else work.wanted
        self._ctimes = work.ctimes
        self.readings = SourceReadings(stage, self._objects)
        self.pending: dict[Index, PendingWrite] = {}  # The wanted stored objects, by index.
        for index in itertools.compress(self._objects.indices(), self._wanted.flat):
            chunks = tiling.element_box(Box.single(index)).covering(layout.chunks).size if layout.shards else 1
            self.pending[index] = PendingWrite(sink.writer(index), chunks, chunks)
        self.uncommitted = len(self.pending)  # How many of its stored objects are still to be committed.
        self.partials: list[PartialResults] = []  # Saved states of its tiles, to discard once it is recorded.
        self.tiles_computing = 0
        self.dropped = False  # The driver has withdrawn it. It ends once no tile of it is being computed.
        self.ended = False  # It has left the pipeline, and nothing more of it may be written.

    def tiles(self, shape: Shape) -> Iterator[Tile]:
        """Cuts the wanted part of the unit into tiles of this shape."""
        stage = self._stage
        wanted_boxes = mask_to_boxes(self._wanted, self._objects) if stage.computation.splittable else [self._objects]
        for objects in wanted_boxes:
            for box in self._tiling.element_box(objects).tiles(shape):
                yield Tile(self, box, {name: stage.needed_chunks(name, box) for name in stage.input_arrays})

    def digests(self) -> list[tuple[ObjectWriter, tuple[int, int, int]]]:
        """Each committed stored object, with a record's digests of its sources: of versions, ctimes and content."""
        digests = self.readings.digests()[self._wanted].tolist()
        rows = zip(self.pending.values(), digests, self._ctimes or [0] * len(digests), strict=True)
        return [(pending.writer, (digest, ctimes, content)) for pending, (digest, content), ctimes in rows]

    def discard_writes(self) -> None:
        """Drops half-written stored objects. `ended` must be set, so that no more are begun."""
        for pending in self.pending.values():
            with pending.lock:
                pending.writer.reset()
