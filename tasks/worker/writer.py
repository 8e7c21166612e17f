"""The last section of the pipeline: encodes chunks, commits stored objects, and records finished units."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.errors import FencedError
from tilewright.core.records import joined
from tilewright.storage.checkpoint.sink import Sink
from tilewright.storage.native.chunks import Chunks, new_chunks
from tilewright.storage.native.relay import GpuBytes
from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.retry import retrying
from tilewright.tasks.chunkio.channel import ArrayChannel, Channel
from tilewright.tasks.chunkio.decoding import GROUP_BYTES
from tilewright.tasks.chunkio.encoding import Encoder, GpuEncoder, Rows, host_encoder
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Device, ResultChunks
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.unit import Unit

# A computed chunk: its number in the grid of chunks, and its stored object's place in its unit. Its row is at first
# that of its tile's block, and then its position in the encoder's batch. One that is all fill has the row -1.
_RESULT = np.dtype([("number", "i8"), ("place", "i8"), ("row", "i8")])
_Results = NDArray[Any]
_Run = tuple[Unit, _Results]  # Chunks of one unit.


class _EncodedBatch(NamedTuple):
    """Chunks that an encoder holds."""

    encoder: Encoder
    lengths: Integers


class Writer:
    """Takes computed chunks, and stores them. Several lanes encode and write, and one more writes the ledger."""

    def __init__(self, sink: Sink, device: Device, budget: Budget, meter: Meter) -> None:
        self._sink = sink
        self._device = device
        self._meter = meter
        self._layout = sink.target.layout
        self._batch_size = budget.store_batch
        self._store = store = sink.staging.store
        # Far more requests are in flight than there should be pinned buffers.
        self._fetch_limit = threading.Semaphore(device.threads) if store.remote else contextlib.nullcontext()
        self._lock = threading.Lock()  # Guards each unit's count of uncommitted stored objects.
        # The chunks that wait to be encoded, each run with its unit and its tile's block.
        self.chunks: ArrayChannel[tuple[Unit, Array]] = ArrayChannel(budget.store_batch)
        # Units that wait to be recorded, each with the error that stopped it, if any.
        self.written: Channel[tuple[Unit, Exception | None]] = Channel()

    def add(self, unit: Unit, computed: ResultChunks) -> None:
        """Queues the chunks of a result that the unit wants. Waits while the queue is full."""
        box = computed.chunks
        indices = np.indices(box.shape).reshape(len(box.shape), -1).T + box.start
        results = np.empty(box.size, _RESULT)
        results["number"] = np.ravel_multi_index(tuple(indices.T), self._layout.chunk_grid)
        results["place"] = unit.places_of(indices)
        results["row"] = np.where(computed.has_data, np.arange(box.size), -1)
        results = results.compress(results["place"] >= 0)
        self.chunks.put((unit, computed.block), results.take(np.argsort(results["place"], kind="stable")))

    def run_lane(self, encoder: Encoder | None) -> None:
        """Encodes and writes batches until `chunks` is closed. `encoder` is this lane's on the device, if any."""
        fallback = host_encoder(self._device, self._sink.target)
        # Two lanes that each had a part of a tile would take turns at its shard.
        while batch := self.chunks.take(self._batch_size, keep_whole=bool(self._layout.shards)):
            runs = [(unit, results) for (unit, _), results in batch]
            rows = _number_rows([(block, results) for (_, block), results in batch])
            with self._meter.phase("encode"):
                encoded = self._encode(rows, encoder, fallback)
            del batch, rows  # The tiles' memory is free while their bytes are written.

            with self._meter.phase("write"):
                self._write(encoded, runs)
            self._meter.add("bytes written", int(encoded.lengths.sum()))

    def _encode(self, rows: list[Rows], encoder: Encoder | None, fallback: Encoder) -> _EncodedBatch:
        """Encodes on the device if it can, or else on the CPU."""
        if encoder and rows:
            try:
                return _EncodedBatch(encoder, encoder.encode(rows))
            except MemoryError:
                self._device.sync()
                self._meter.add("chunks left to the CPU", sum(len(each.numbers) for each in rows))
        return _EncodedBatch(fallback, fallback.encode(rows))

    def _write(self, encoded: _EncodedBatch, runs: list[_Run]) -> None:
        """Writes a batch: in one native call from a GPU to local files, and otherwise in groups on the I/O threads."""
        commits_batches = self._sink.commits_batches
        if commits_batches and isinstance(encoded.encoder, GpuEncoder):
            self._write_files(encoded, runs)
            return

        def write(group: _Run) -> None:
            if commits_batches:
                self._write_files(encoded, [group])
            else:
                self._write_object(encoded, *group)

        groups = self._group_for_threads(runs, encoded.lengths)
        if self._store.remote:
            list(self._store.map(write, groups))
        else:
            map_and_wait(self._device.writers, write, groups)

    def _group_for_threads(self, runs: list[_Run], lengths: Integers) -> list[_Run]:
        """Cuts a batch into the chunks of one unit that an I/O thread writes: many files, or one stored object."""
        groups = []
        total = sum(len(results) for _, results in runs)
        for unit, of_unit in itertools.groupby(runs, lambda run: run[0]):
            results = joined([results for _, results in of_unit])
            if self._sink.commits_batches:
                threads = -(-self._device.threads * len(results) // total)
                cuts = split_for_threads(len(results), threads, GROUP_BYTES // int(lengths.max(initial=1)))
                groups += [(unit, results[cut]) for cut in cuts]
            else:
                groups += [(unit, part) for part in np.split(results, np.flatnonzero(np.diff(results["place"])) + 1)]
        return groups

    def _write_files(self, encoded: _EncodedBatch, runs: list[_Run]) -> None:
        """Commits chunks that are files of their own in one call, and any that meet an error one by one."""
        with contextlib.ExitStack() as writing:
            runs = [(unit, results) for unit, results in runs if writing.enter_context(unit.writing())]
            if not runs:
                return
            chunks = self._commit_files(encoded, joined([results for _, results in runs]))
        ends = itertools.accumulate(len(results) for _, results in runs)
        for (unit, results), end in zip(runs, ends, strict=True):
            own = chunks[end - len(results) : end]
            served = own["served"] != 0
            for field in ("size", "stamp", "checksum"):
                unit.records[field][results["place"][served]] = own[field][served]
            self._count_commits(unit, int(served.sum()))
            for position in np.flatnonzero(~served):
                self._write_object(encoded, unit, results[position : position + 1])

    def _commit_files(self, encoded: _EncodedBatch, results: _Results) -> Chunks:
        """Makes the one call, and returns the chunks' records."""
        encoder, lengths = encoded
        is_stored = results["row"] >= 0
        rows = results["row"][is_stored]
        chunks = new_chunks(results["number"])
        chunks["length"] = -1
        lending: AbstractContextManager[BytesLike | GpuBytes] = contextlib.nullcontext(b"")
        if len(rows):
            first, stop = rows[0], rows[-1] + 1
            starts = lengths[first:stop].cumsum() - lengths[first:stop]
            chunks["offset"][is_stored], chunks["length"][is_stored] = starts[rows - first], lengths[rows]
            if isinstance(encoder, GpuEncoder):
                lending = encoder.locate(first, len(chunks))
            else:
                lending = encoder.fetch(first, stop)
        with lending as data:
            self._sink.commit_batch(chunks, data)
        return chunks

    def _write_object(self, encoded: _EncodedBatch, unit: Unit, results: _Results) -> None:
        """Appends chunks to their one stored object, and commits that if they are its last."""
        place = int(results["place"][0])
        pending = unit.pending(place)
        writer = pending.writer
        stored = results[results["row"] >= 0]
        step = max(GROUP_BYTES // int(encoded.lengths[stored["row"]].max(initial=1)), 1)

        def append() -> None:
            for start in range(0, len(stored), step):
                numbers, rows = (stored[field][start : start + step] for field in ("number", "row"))
                with self._fetch_limit, encoded.encoder.fetch(rows[0], rows[-1] + 1) as data:
                    writer.add(numbers, encoded.lengths[rows], data)
            if len(results) == pending.remaining_chunks:
                writer.commit()

        def rewrite() -> None:
            writer.reset()
            append()

        failure = None
        with pending.lock, unit.writing() as may_write:
            if not may_write:
                return
            try:
                # Only a stored object that is all in this batch can be written again. Otherwise its unit is retried.
                if len(results) == pending.total_chunks:
                    retrying(rewrite)
                else:
                    append()
                pending.remaining_chunks -= len(results)
            except (OSError, FencedError) as error:
                failure = error
                pending.remaining_chunks = -1  # Its file is in an unknown state: it must never be committed.
            finished = not pending.remaining_chunks
        if failure:
            self.written.put([(unit, failure)])
        elif finished:
            assert writer.stored
            version, checksum = writer.stored
            unit.records[["size", "stamp", "checksum"]][place] = version.size, version.stamp, checksum
            self._count_commits(unit, 1)

    def _count_commits(self, unit: Unit, count: int) -> None:
        """Counts committed stored objects. After a unit's last, queues the unit to be recorded."""
        with self._lock:
            unit.uncommitted -= count
            if count and not unit.uncommitted:
                self.written.put([(unit, None)])

    def run_ledger_lane(self, on_written: Callable[[Unit, Exception | None], None]) -> None:
        """Records written units until `written` is closed. `on_written` hears of each unit, recorded or not."""
        while written := self.written.take(1 << 10):
            units = [unit for unit, error in written if error is None]
            failure = None
            try:
                if units:
                    with self._meter.phase("record"):
                        self._sink.publish(joined([unit.finished_records() for unit in units]))
                        for partials in itertools.chain.from_iterable(unit.partials for unit in units):
                            partials.discard()
            except (OSError, FencedError) as error:
                failure = error
            for unit, cause in written:
                on_written(unit, cause or failure)


def _number_rows(runs: list[tuple[Array, _Results]]) -> list[Rows]:
    """The rows to encode, from each run's block and chunks. It changes the chunks' rows to their positions in those."""
    rows: list[Rows] = []
    count = 0
    for block, results in runs:
        is_stored = results["row"] >= 0
        if len(numbers := results["row"][is_stored]):
            rows.append(Rows(block, numbers))
            results["row"][is_stored] = np.arange(count, count := count + len(numbers))
    return rows
