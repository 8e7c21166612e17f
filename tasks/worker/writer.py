"""The last section of the pipeline: encodes chunks, commits stored objects, and records finished units."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.core.errors import FencedError
from tilewright.core.grid import Index
from tilewright.storage import bulk
from tilewright.storage.checkpoint.sink import Sink
from tilewright.storage.stores.retry import retrying
from tilewright.tasks.chunkio.channel import Channel
from tilewright.tasks.chunkio.decoding import GROUP_BYTES
from tilewright.tasks.chunkio.encoding import Encoder, host_encoder
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.device import Device, Row
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.unit import PendingWrite, Unit


class _ResultChunk(NamedTuple):
    """A computed chunk that waits to be encoded."""

    unit: Unit
    pending: PendingWrite  # The stored object that it belongs to.
    chunk_index: Index
    row: Row | None  # None if it is all fill.


class _ObjectPart(NamedTuple):
    """The chunks of a batch that belong to one stored object."""

    unit: Unit
    pending: PendingWrite
    chunk_count: int  # Including the chunks that are all fill.
    stored_chunks: list[Index]  # The chunks that are not all fill.
    batch_offset: int  # Where the stored chunks begin in the encoder's batch.


class Writer:
    """Takes computed chunks, and stores them. Several lanes encode and write, and one more writes the ledger."""

    def __init__(self, sink: Sink, device: Device, budget: Budget, meter: Meter) -> None:
        self._sink = sink
        self._device = device
        self._meter = meter
        self._layout = sink.target.layout
        self._batch_size = budget.store_batch
        self._store = store = sink.staging.store
        # Whether the C library commits a group of files in one call. Each is then a single chunk.
        self._in_bulk = bool(bulk.library()) and not (self._layout.shards or store.remote or sink.emitter)
        # Far more requests are in flight than there should be pinned buffers.
        self._fetch_limit = threading.Semaphore(device.threads) if store.remote else contextlib.nullcontext()
        self._lock = threading.Lock()  # Guards each unit's count of uncommitted stored objects.
        self.chunks: Channel[_ResultChunk] = Channel(budget.store_batch)  # Those that wait to be encoded.
        # Units that wait to be recorded, each with the error that stopped it, if any.
        self.written: Channel[tuple[Unit, Exception | None]] = Channel()

    def add(self, unit: Unit, rows: Iterable[tuple[Index, Row | None]]) -> None:
        """Queues the chunks of a result that the unit wants. Waits while the queue is full."""
        owner = self._layout.stored_object_of
        chunks = [
            _ResultChunk(unit, unit.pending[stored_object], index, row)
            for index, row in rows
            if (stored_object := owner(index)) in unit.pending
        ]
        self.chunks.put(sorted(chunks, key=lambda chunk: chunk.pending.writer.number))

    def run_lane(self, encoder: Encoder | None) -> None:
        """Encodes and writes batches until `chunks` is closed. `encoder` is this lane's on the device, if any."""
        fallback = host_encoder(self._device, self._sink.target)
        while batch := self.chunks.take(self._batch_size):
            parts: list[_ObjectPart] = []
            rows: list[Row] = []
            for pending, same_object in itertools.groupby(batch, lambda chunk: chunk.pending):
                chunks = list(same_object)
                stored = [chunk.chunk_index for chunk in chunks if chunk.row]
                parts.append(_ObjectPart(chunks[0].unit, pending, len(chunks), stored, len(rows)))
                rows += [chunk.row for chunk in chunks if chunk.row]
            with self._meter.phase("encode"):
                used_encoder, lengths = self._encode(rows, encoder, fallback)
            del batch, chunks, same_object, rows  # The tiles' memory is free while their bytes are written.
            with self._meter.phase("write"):
                group_size = GROUP_BYTES // max(lengths, default=1) if self._in_bulk else 1
                groups = split_for_threads(parts, self._device.threads, group_size)
                write = partial(self._write_group, used_encoder, lengths)
                if self._store.remote:
                    list(self._store.map(write, groups))
                else:
                    map_and_wait(self._device.writers, write, groups)
            self._meter.add("bytes written", sum(lengths))

    def _encode(self, rows: list[Row], encoder: Encoder | None, fallback: Encoder) -> tuple[Encoder, list[int]]:
        """Encodes on the device if it can, or else on the CPU. Returns the encoder used, and the chunks' lengths."""
        if encoder and rows:
            try:
                return encoder, encoder.encode(rows)
            except MemoryError:
                self._device.sync()
                self._meter.add("chunks left to the CPU", len(rows))
        return fallback, fallback.encode(rows)

    def _write_group(self, encoder: Encoder, lengths: list[int], group: Sequence[_ObjectPart]) -> None:
        """Writes one I/O thread's parts of a batch: in bulk if it can, and any that are left one by one."""
        if self._in_bulk and (nonempty := [part for part in group if part.stored_chunks]):
            start = nonempty[0].batch_offset
            stop = nonempty[-1].batch_offset + 1
            with encoder.fetch(start, stop) as data, contextlib.ExitStack() as locks:
                for part in nonempty:
                    locks.enter_context(part.pending.lock)
                if not any(part.unit.ended for part in nonempty):
                    writers = [part.pending.writer for part in nonempty]
                    bulk.commit(self._sink.staging, writers, lengths[start:stop], data)
        for part in group:
            if part.pending.writer.stored:
                self._count_commit(part.unit)
            else:
                self._write_part(part, encoder, lengths)

    def _write_part(self, part: _ObjectPart, encoder: Encoder, lengths: list[int]) -> None:
        """Appends chunks to their stored object, and commits that if they are its last."""
        unit, pending = part.unit, part.pending
        writer = pending.writer
        step = max(GROUP_BYTES // self._layout.chunk_bytes, 1)

        def append() -> None:
            for offset in range(0, len(part.stored_chunks), step):
                chunks = part.stored_chunks[offset : offset + step]
                start = part.batch_offset + offset
                with self._fetch_limit, encoder.fetch(start, start + len(chunks)) as data:
                    writer.add(chunks, lengths[start : start + len(chunks)], data)
            if part.chunk_count == pending.remaining_chunks:
                writer.commit()

        def rewrite() -> None:
            writer.reset()
            append()

        failure = None
        with pending.lock:
            if unit.ended:
                return
            try:
                # Only a stored object that is all in this batch can be written again. Otherwise its unit is retried.
                if part.chunk_count == pending.total_chunks:
                    retrying(rewrite)
                else:
                    append()
                pending.remaining_chunks -= part.chunk_count
            except (OSError, FencedError) as error:
                failure = error
                pending.remaining_chunks = -1  # Its file is in an unknown state: it must never be committed.
            finished = not pending.remaining_chunks
        if failure:
            self.written.put([(unit, failure)])
        elif finished:
            self._count_commit(unit)

    def _count_commit(self, unit: Unit) -> None:
        """Counts a committed stored object. After a unit's last, queues the unit to be recorded."""
        with self._lock:
            unit.uncommitted -= 1
            if not unit.uncommitted:
                self.written.put([(unit, None)])

    def run_ledger_lane(self, on_written: Callable[[Unit, Exception | None], None]) -> None:
        """Records written units until `written` is closed. `on_written` hears of each unit, recorded or not."""
        while written := self.written.take(1 << 10):
            units = [unit for unit, error in written if error is None]
            failure = None
            try:
                if units:
                    with self._meter.phase("record"):
                        self._sink.publish([item for unit in units for item in unit.digests()])
                        for partials in itertools.chain.from_iterable(unit.partials for unit in units):
                            partials.discard()
            except (OSError, FencedError) as error:
                failure = error
            for unit, cause in written:
                on_written(unit, cause or failure)
