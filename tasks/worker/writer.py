"""The last section of the pipeline: encodes chunks, commits objects, and records finished units."""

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
from tilewright.tasks.chunkio.parallel import each, grouped
from tilewright.tasks.compute.device import Device, Row
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.unit import Pending, Unit


class _Chunk(NamedTuple):
    unit: Unit
    pending: Pending
    position: Index
    row: Row | None


class _Portion(NamedTuple):
    """The chunks of one object in a batch."""

    unit: Unit
    pending: Pending
    settled: int  # With those that are all fill.
    stored: list[Index]
    first: int  # Where those begin in the encoder's batch.


class Writer:
    def __init__(self, sink: Sink, device: Device, budget: Budget, meter: Meter) -> None:
        self._sink, self._device, self._meter = sink, device, meter
        self._layout = sink.target.layout
        self._batch = budget.store_batch
        self._store = store = sink.staging.store
        self._in_bulk = bool(bulk.library()) and not (self._layout.shards or store.remote or sink.emitter)
        # Far more requests are in flight than there should be pinned buffers.
        self._fetching = threading.Semaphore(device.threads) if store.remote else contextlib.nullcontext()
        self._lock = threading.Lock()
        self.chunks: Channel[_Chunk] = Channel(budget.store_batch)
        self.written: Channel[tuple[Unit, Exception | None]] = Channel()  # With the error that stopped it.

    def add(self, unit: Unit, rows: Iterable[tuple[Index, Row | None]]) -> None:
        owner = self._layout.owner
        chunks = [_Chunk(unit, pending, at, row) for at, row in rows if (pending := unit.pending.get(owner(at)))]
        self.chunks.put(sorted(chunks, key=lambda chunk: chunk.pending.writer.number))

    def serve(self, encoder: Encoder | None) -> None:
        """The work of one lane."""
        fallback = host_encoder(self._device, self._sink.target)
        while batch := self.chunks.take(self._batch):
            portions: list[_Portion] = []
            rows: list[Row] = []
            for pending, together in itertools.groupby(batch, lambda chunk: chunk.pending):
                chunks = list(together)
                stored = [chunk.position for chunk in chunks if chunk.row]
                portions.append(_Portion(chunks[0].unit, pending, len(chunks), stored, len(rows)))
                rows += [chunk.row for chunk in chunks if chunk.row]
            with self._meter.phase("encode"):
                used, lengths = self._encode(rows, encoder, fallback)
            del batch, chunks, together, rows  # The tiles' memory is free while their bytes are written.
            with self._meter.phase("write"):
                most = GROUP_BYTES // max(lengths, default=1) if self._in_bulk else 1
                groups = grouped(portions, self._device.threads, most)
                write = partial(self._write_group, used, lengths)
                if self._store.remote:
                    list(self._store.map(write, groups))
                else:
                    each(self._device.writers, write, groups)
            self._meter.add("bytes written", sum(lengths))

    def _encode(self, rows: list[Row], encoder: Encoder | None, fallback: Encoder) -> tuple[Encoder, list[int]]:
        if encoder and rows:
            try:
                return encoder, encoder.encode(rows)
            except MemoryError:
                self._device.sync()
                self._meter.add("chunks left to the CPU", len(rows))
        return fallback, fallback.encode(rows)

    def _write_group(self, encoder: Encoder, lengths: list[int], group: Sequence[_Portion]) -> None:
        if self._in_bulk and (stored := [portion for portion in group if portion.stored]):
            start, stop = stored[0].first, stored[-1].first + 1
            with encoder.fetch(start, stop) as data, contextlib.ExitStack() as locks:
                for portion in stored:
                    locks.enter_context(portion.pending.lock)
                if not any(portion.unit.ended for portion in stored):
                    writers = [portion.pending.writer for portion in stored]
                    bulk.commit(self._sink.staging, writers, lengths[start:stop], data)
        for portion in group:
            if portion.pending.writer.stored:
                self._committed(portion.unit)
            else:
                self._write(portion, encoder, lengths)

    def _write(self, portion: _Portion, encoder: Encoder, lengths: list[int]) -> None:
        unit, pending, writer = portion.unit, portion.pending, portion.pending.writer
        step = max(GROUP_BYTES // self._layout.chunk_bytes, 1)

        def append() -> None:
            for at in range(0, len(portion.stored), step):
                chunks, start = portion.stored[at : at + step], portion.first + at
                with self._fetching, encoder.fetch(start, start + len(chunks)) as data:
                    writer.add(chunks, lengths[start : start + len(chunks)], data)
            if portion.settled == pending.remaining:
                writer.commit()

        def afresh() -> None:
            writer.reset()
            append()

        failure = None
        with pending.lock:
            if unit.ended:
                return
            try:
                # Only an object that is all in hand can be written again. Otherwise its unit is retried.
                retrying(afresh) if portion.settled == pending.chunks else append()
                pending.remaining -= portion.settled
            except (OSError, FencedError) as error:
                failure = error
                pending.remaining = -1  # Its file is in an unknown state: it must never be committed.
            finished = not pending.remaining
        if failure:
            self.written.put([(unit, failure)])
        elif finished:
            self._committed(unit)

    def _committed(self, unit: Unit) -> None:
        """Counts one of its objects."""
        with self._lock:
            unit.uncommitted -= 1
            if not unit.uncommitted:
                self.written.put([(unit, None)])

    def record(self, end: Callable[[Unit, Exception | None], None]) -> None:
        """The work of the one lane that writes the ledger. `end` hears of each unit, recorded or not."""
        while written := self.written.take(1 << 10):
            units, failure = [unit for unit, error in written if error is None], None
            try:
                if units:
                    with self._meter.phase("record"):
                        self._sink.publish([item for unit in units for item in unit.digests()])
                        for partials in itertools.chain.from_iterable(unit.partials for unit in units):
                            partials.discard()
            except (OSError, FencedError) as error:
                failure = error
            for unit, cause in written:
                end(unit, cause or failure)
