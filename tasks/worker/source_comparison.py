"""Decides by content whether finished objects still fit sources whose times have changed. It computes nothing."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilewright.core.control import Interrupt
from tilewright.core.digest import Integers
from tilewright.core.errors import CorruptChunkError
from tilewright.core.grid import Box, Index, full_boxes, numbers_within
from tilewright.storage.checkpoint.ledger import REWRITING, Ledger, Records, rewriting_notes
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import ABSENT
from tilewright.tasks.chunkio.channel import Channel
from tilewright.tasks.chunkio.decoding import GROUP_BYTES
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.input_guards import SourceGuard
from tilewright.tasks.worker.source_reads import Reading, Readings

_REMEMBERED = 1 << 17  # Chunks, so that a neighbour's halo costs no second read.
_THREADS = 8
_WINDOW = 8  # Units that a worker is given at once.


class SourceComparer:
    """Reads the stored bytes within the reach of a stage's objects, without decoding them."""

    def __init__(self, stage: Stage, ledger: Ledger) -> None:
        self._stage, self._guard = stage, SourceGuard(stage, ledger.store, ledger.job_id)
        self._readings: OrderedDict[tuple[str, Index], Reading] = OrderedDict()

    def compare(self, objects: Box, suspects: Records) -> Records:
        """Takes the records of some objects of a box, and returns an entry of the ledger for each.

        That is the record with its sources' present stamps if their content is the same, or else a note of rewriting.
        """
        layout = self._stage.target.layout
        places = tuple(np.unravel_index(suspects["number"], layout.grid) - np.array(objects.start)[:, None])
        wanted = np.zeros(objects.shape, bool)
        wanted[places] = True
        readings = Readings(self._stage, objects)
        for name in self._stage.inputs:
            boxes = (box.scaled(layout.objects).clipped(layout.shape) for box in full_boxes(wanted, objects))
            for chunk, reading in self._read(name, {c for box in boxes for c in self._stage.chunks(name, box)}).items():
                readings.note(name, chunk, reading)
        digest, content = readings.digests()[places].T
        # A record of format 1 has no digest of the content. It gets one now, if sizes and times vouch for the source.
        same = np.where(suspects["content"] == 0, suspects["digest"] == digest, suspects["content"] == content)
        renewed = suspects.copy()
        renewed["digest"], renewed["content"] = digest, content
        return np.where(same, renewed, rewriting_notes(suspects["number"]))

    def _read(self, name: str, chunks: set[Index]) -> dict[Index, Reading]:
        layout = self._stage.inputs[name].layout
        found = {chunk: self._readings[name, chunk] for chunk in chunks if (name, chunk) in self._readings}
        unread = sorted(chunks - found.keys(), key=layout.owner)
        most = max(min(GROUP_BYTES // layout.chunk_bytes, len(unread) // _THREADS), 1)
        portions = [unread[at : at + most] for at in range(0, len(unread), most)]
        with ThreadPoolExecutor(_THREADS) as threads:
            for part in threads.map(lambda portion: self._read_portion(name, portion), portions):
                found |= part
                self._readings.update({(name, chunk): reading for chunk, reading in part.items()})
        while len(self._readings) > _REMEMBERED:
            self._readings.popitem(last=False)
        return found

    def _read_portion(self, name: str, chunks: list[Index]) -> dict[Index, Reading]:
        source, found = self._stage.inputs[name], dict[Index, Reading]()
        objects = [list(together) for _, together in itertools.groupby(chunks, source.layout.owner)]
        for together, outcome in zip(objects, source.read_each(objects), strict=True):
            if isinstance(outcome, CorruptChunkError):  # It has changed, and computing will name the fault.
                found |= dict.fromkeys(together, Reading(0, 0, 1))
                continue
            if isinstance(outcome, OSError):
                raise outcome
            for chunk, stored in zip(together, outcome, strict=True):
                if stored.version == ABSENT:
                    self._guard.allow_absence(name, chunk)
                found[chunk] = Reading(stored.version.size, stored.version.stamp, source.checksum(stored))
        return found


def same_content(stage: Stage, tiling: Tiling, ledger: Ledger, suspects: Records, interrupt: Interrupt) -> Integers:
    """The numbers of the suspects whose sources have the same content, found in this process."""
    settled = np.ones(ledger.total, bool)
    settled[suspects["number"]] = False
    comparer, same = SourceComparer(stage, ledger), [np.zeros(0, np.int64)]
    for unit in tiling.pending(settled) if len(suspects) else ():
        interrupt()
        objects = tiling.objects(int(unit))
        numbers = numbers_within(objects, ~settled.reshape(ledger.grid)[objects.slices()], ledger.grid)
        entries = comparer.compare(objects, suspects[np.searchsorted(suspects["number"], numbers)])
        same.append(entries["number"][entries["size"] != REWRITING])
    return np.concatenate(same)


class Comparison:
    """Takes the place of a worker's pipeline, in a pass that compares."""

    def __init__(
        self, stage: Stage, tiling: Tiling, ledger: Ledger, staging: Staging, report: Callable[[m.Report], None]
    ) -> None:
        self._tiling, self._ledger, self._staging, self._report = tiling, ledger, staging, report
        self._comparer = SourceComparer(stage, ledger)
        self._waiting: Channel[m.Work] = Channel()
        self.ready = m.Ready(_WINDOW, "CPU", "", "")

    def submit(self, work: m.Work) -> None:
        self._waiting.put([work])

    def add_rival(self, rival: m.Duplicate) -> None:
        """Comparing twice does no harm."""

    def drop(self, number: int) -> None:
        """Nor does finishing what another worker has."""

    def finish(self) -> None:
        self._waiting.close(discard=True)

    def run(self, wanted: Callable[[], bool]) -> m.Ending:
        while taken := self._waiting.take(1):
            work = taken[0]
            assert work.suspects is not None
            try:
                entries = self._comparer.compare(self._tiling.objects(work.unit), work.suspects)
                self._ledger.publish(self._staging, entries)
            except OSError as error:
                self._report(m.Failed(work.unit, m.Fault.of(error)))
            else:
                self._report(m.Done(work.unit))
        return "finished"
