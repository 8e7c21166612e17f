"""A unit of work on its way through a worker, with its tiles and the stored objects that it writes."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, mask_to_boxes, numbers_in_mask, unravel
from tilewright.storage.checkpoint.ledger import RECORD, Records
from tilewright.storage.checkpoint.partials import PartialResults
from tilewright.storage.checkpoint.sink import ObjectWriter, Sink
from tilewright.tasks.compute.job import NeededChunks, Stage
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.worker.messages import Work
from tilewright.tasks.worker.source_reads import SourceReadings


@dataclass(eq=False)
class PendingWrite:
    """A stored object that is written piece by piece, and how many of its chunks are still to come."""

    writer: ObjectWriter
    total_chunks: int
    remaining_chunks: int  # Those not written yet, or -1 after a failed write.
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Tile:
    """A box of the result that is computed in one go, and the source chunks that it reads."""

    unit: "Unit"
    box: Box
    needed: dict[str, NeededChunks]  # By input.
    slots: dict[str, Integers] = field(default_factory=dict)  # Those chunks' slots in the cache, once claimed.


class Unit:
    """A box of whole stored objects that this worker must write, and how far it has got with them.

    Each that is wanted has a place, which is its row in `records`.
    """

    def __init__(self, work: Work, stage: Stage, tiling: Tiling, sink: Sink) -> None:
        self.number = work.unit
        self.decode_on_cpu = work.decode_on_cpu
        self._stage = stage
        self._tiling = tiling
        self._sink = sink
        self._objects = tiling.unit_box(work.unit)
        self._wanted = np.ones(self._objects.shape, bool) if work.wanted is None else work.wanted
        self._places = np.where(self._wanted, self._wanted.cumsum().reshape(self._wanted.shape) - 1, -1)
        self.readings = SourceReadings(stage, self._objects)
        self.records: Records = np.zeros(np.count_nonzero(self._wanted), RECORD)  # Each is filled in at its commit.
        self.records["number"] = numbers_in_mask(self._objects, self._wanted, stage.target.layout.grid)
        self.records["ctimes"] = 0 if work.ctimes is None else work.ctimes
        self.uncommitted = len(self.records)  # How many of its stored objects are still to be committed.
        self.partials: list[PartialResults] = []  # Saved states of its tiles, to discard once it is recorded.
        self.tiles_computing = 0
        self.dropped = False  # The driver has withdrawn it. It ends once no tile of it is being computed.
        self.ended = False  # It has left the pipeline, and nothing more of it may be written.
        self._pending: dict[int, PendingWrite] = {}  # By place.
        self._writers = 0  # The threads that are writing its stored objects.
        self._changed = threading.Condition()  # Guards those two.

    def tiles(self, shape: tuple[int, ...]) -> Iterator[Tile]:
        """Cuts the wanted part of the unit into tiles of this shape."""
        stage = self._stage
        wanted_boxes = mask_to_boxes(self._wanted, self._objects) if stage.computation.splittable else [self._objects]
        for objects in wanted_boxes:
            for box in self._tiling.element_box(objects).tiles(shape):
                yield Tile(self, box, {name: stage.needed_chunks(name, box) for name in stage.input_arrays})

    def places_of(self, chunks: Integers) -> Integers:
        """The place of each chunk's stored object, or -1 if that is not wanted. `chunks` has an index in each row."""
        objects = chunks // self._stage.target.layout.chunks_per_object
        places: Integers = self._places[tuple((objects - self._objects.start).T)]
        return places

    def pending(self, place: int) -> PendingWrite:
        """The piecewise write of a stored object, which begins when it is first asked for."""
        layout = self._stage.target.layout
        with self._changed:
            if place not in self._pending:
                index = unravel(self.records["number"][place], layout.grid)
                chunks = layout.chunks_in(index).size
                self._pending[place] = PendingWrite(self._sink.writer(index), chunks, chunks)
            return self._pending[place]

    @contextlib.contextmanager
    def writing(self) -> Iterator[bool]:
        """A block that `discard_writes` waits for. It gives False if the unit has ended, and nothing may be written."""
        with self._changed:
            self._writers += 1
        try:
            yield not self.ended
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify_all()

    def finished_records(self) -> Records:
        """The records of its stored objects, once all are committed, with the digests of their sources."""
        self.records["digest"], self.records["content"] = self.readings.digests()[self._wanted].T
        return self.records

    def discard_writes(self) -> None:
        """Drops half-written stored objects. `ended` must be set, so that no more are begun."""
        with self._changed:
            self._changed.wait_for(lambda: not self._writers)
            for pending in self._pending.values():
                pending.writer.reset()
