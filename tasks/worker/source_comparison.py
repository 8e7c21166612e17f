"""Decides by content whether finished chunks still fit sources whose times have changed. It computes nothing.

A suspect is the record of such a chunk or shard, as an audit found it.

Of a source shard, only the chunks within reach are compared. A job stops counting ctimes if a worker's node sees other
ones than the driver's, or if they keep moving while the content does not.
"""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Integers
from tilewright.core.errors import CorruptChunkError
from tilewright.core.grid import Box, mask_to_boxes, numbers_in_mask
from tilewright.storage.arrays.chunk_batch import read_batch
from tilewright.storage.checkpoint.ledger import REWRITING, Ledger, Records, rewriting_notes
from tilewright.storage.native.chunks import CHUNK, Chunks
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.chunkio.channel import Channel
from tilewright.tasks.chunkio.decoding import GROUP_BYTES
from tilewright.tasks.chunkio.parallel import split_for_threads
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.input_guards import SourceGuard
from tilewright.tasks.worker.source_reads import SourceReadings

_MAX_CACHED_READINGS = 1 << 17  # They are kept so that a neighbour's halo costs no second read.
_CORRUPT = 0, 0, 1  # The size, stamp and checksum of a chunk that cannot be read. They match no record.
_THREADS = 8
_WINDOW = 8  # Units that a worker is given at once.


class SourceComparer:
    """Checksums the source chunks behind a stage's stored objects, without decoding them."""

    def __init__(self, stage: Stage, ledger: Ledger) -> None:
        self._stage = stage
        self._source_guard = SourceGuard(stage, ledger.store, ledger.job_id)
        self._cache: OrderedDict[tuple[str, int], tuple[int, ...]] = OrderedDict()  # By input and number.

    def compare(self, objects: Box, suspects: Records) -> Records:
        """Takes the records of some stored objects of a box, and returns an entry of the ledger for each.

        That is the record with its sources' present stamps if their content is the same, or else a note of rewriting.
        """
        layout = self._stage.target.layout
        positions = tuple(np.unravel_index(suspects["number"], layout.grid) - np.array(objects.start)[:, None])
        wanted = np.zeros(objects.shape, bool)
        wanted[positions] = True
        readings = SourceReadings(self._stage, objects)
        for name in self._stage.inputs:
            boxes = (
                box.scaled(layout.stored_object_shape).clipped(layout.shape) for box in mask_to_boxes(wanted, objects)
            )
            numbers = np.unique(np.concatenate([self._stage.needed_chunks(name, box).numbers for box in boxes]))
            readings.add(name, self._read(name, numbers))
        digest, content = readings.digests()[positions].T
        # A record of format 1 has no digest of the content. It gets one now, if the source's sizes and times match.
        content_unknown = suspects["content"] == 0
        same = np.where(content_unknown, suspects["digest"] == digest, suspects["content"] == content)
        renewed = suspects.copy()
        renewed["digest"], renewed["content"] = digest, content
        return np.where(same, renewed, rewriting_notes(suspects["number"]))

    def _read(self, name: str, numbers: Integers) -> Chunks:
        """The readings of these chunks of an input: from the cache, or else from the store, on several threads."""
        layout = self._stage.inputs[name].layout
        cached = [self._cache.get((name, number)) for number in numbers.tolist()]
        unread = numbers[[reading is None for reading in cached]]
        unread = unread[np.argsort(layout.stored_objects_of(unread), kind="stable")]
        portions = split_for_threads(len(unread), _THREADS, GROUP_BYTES // layout.chunk_bytes)
        with ThreadPoolExecutor(_THREADS) as threads:
            parts = list(threads.map(lambda portion: self._read_portion(name, unread[portion]), portions))
        self._cache.update(((name, reading[0]), reading) for part in parts for reading in part.tolist())
        while len(self._cache) > _MAX_CACHED_READINGS:
            self._cache.popitem(last=False)
        return np.concatenate([np.array(list(filter(None, cached)), CHUNK), *parts])

    def _read_portion(self, name: str, numbers: Integers) -> Chunks:
        """Reads one thread's chunks, in which those of a stored object must be next to each other."""
        batch = read_batch(self._stage.inputs[name], numbers)
        for place, error in batch.errors.items():
            if not isinstance(error, CorruptChunkError):  # One that is has changed, and computing will name its fault.
                raise error
            batch.chunks[["size", "stamp", "checksum"]][place] = _CORRUPT
        self._source_guard.check(name, batch.chunks)
        return batch.chunks


def find_unchanged_suspects(
    stage: Stage, tiling: Tiling, ledger: Ledger, suspects: Records, interrupt: InterruptCheck
) -> Integers:
    """The numbers of the suspects whose sources have the same content. It compares here, and writes nothing."""
    is_suspect = np.zeros(ledger.total, bool)
    is_suspect[suspects["number"]] = True
    comparer = SourceComparer(stage, ledger)
    same = [np.zeros(0, np.int64)]
    units = tiling.pending(~is_suspect) if len(suspects) else ()
    for unit in units:
        interrupt()
        objects = tiling.unit_box(int(unit))
        numbers = numbers_in_mask(objects, is_suspect.reshape(ledger.grid)[objects.slices()], ledger.grid)
        entries = comparer.compare(objects, suspects[np.searchsorted(suspects["number"], numbers)])
        same.append(entries["number"][entries["size"] != REWRITING])
    return np.concatenate(same)


class ComparisonPipeline:
    """Takes the place of a worker's `Pipeline` in a pass that compares sources, and updates the ledger."""

    def __init__(
        self, stage: Stage, tiling: Tiling, ledger: Ledger, staging: Staging, report: Callable[[m.Report], None]
    ) -> None:
        self._tiling = tiling
        self._ledger = ledger
        self._staging = staging
        self._report = report
        self._comparer = SourceComparer(stage, ledger)
        self._waiting: Channel[m.Work] = Channel()
        self.ready = m.Ready(_WINDOW, "CPU", "", "")

    def submit(self, work: m.Work) -> None:
        """Queues a unit."""
        self._waiting.put([work])

    def add_duplicate(self, duplicate: m.Duplicate) -> None:
        """Does nothing, since comparing twice does no harm."""

    def drop(self, number: int) -> None:
        """Does nothing, since comparing what another worker has finished does no harm."""

    def finish(self) -> None:
        """Makes `run` return after the unit that it is on."""
        self._waiting.close(discard=True)

    def run(self, may_compute: Callable[[], bool]) -> m.Ending:
        """Compares units on this thread until `finish`. It never pauses, so `may_compute` is not asked."""
        while taken := self._waiting.take(1):
            work = taken[0]
            assert work.suspects is not None
            try:
                entries = self._comparer.compare(self._tiling.unit_box(work.unit), work.suspects)
                self._ledger.publish(self._staging, entries)
            except OSError as error:
                self._report(m.Failed(work.unit, m.Fault.of(error)))
            else:
                self._report(m.Done(work.unit))
        return "finished"
