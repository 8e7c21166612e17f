"""The middle section of the pipeline: from cached chunks to the chunks of a tile's result."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.tables import Table, TableSource, encode_table
from tilewright.storage.checkpoint.partials import Partials
from tilewright.storage.checkpoint.sink import Sink
from tilewright.storage.stores.store import ABSENT
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import Evaluate
from tilewright.tasks.compute.context import Interrupted, Stop, TileRun
from tilewright.tasks.compute.device import Device, Row
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.prediction_cache import PredictionCache
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.input_guards import SourceGuard
from tilewright.tasks.worker.source_reads import Reading
from tilewright.tasks.worker.unit import Tile, Unit

Rows = Iterable[tuple[Index, Row | None]]  # By chunk. None is one of fill.
Store = Callable[[Unit, Rows], None]

_SPLITS_BEFORE_SHRINKING = 16
_MOST_SPLITS = 4096
_TILES_BEFORE_GROWING = 4


class Computed(NamedTuple):
    wait: Callable[[], None]  # For the device. Until then the rows are unknown, and the source's chunks in use.
    rows: Rows


class Squeezed(BaseException):
    """Memory ran out although the tile was split, so the pipeline's own buffers must shrink."""


class TileMemoryError(MemoryError):
    """Memory ran out at every size, so it was the tile's own fault and shrinking was in vain."""


class Computer:
    def __init__(
        self,
        stage: Stage,
        evaluate: Evaluate,
        device: Device,
        sink: Sink,
        stop: Stop,
        meter: Meter,
        budget: Budget,
        lean: bool,
        vouch: Callable[[], None],
    ) -> None:
        """`lean` says that the buffers cannot shrink any further. `vouch` raises if a result must not be stored."""
        self._vouch, self._sources = vouch, SourceGuard(stage, sink.ledger.store, sink.ledger.job_id)
        self._stage, self._evaluate, self._device = stage, evaluate, device
        self._sink, self._stop, self._meter = sink, stop, meter
        self._calm = 0  # Tiles since memory ran out.
        self._piece = self._budgeted = budget.piece if stage.computation.splittable else math.inf
        self._lean = lean
        self._predictions = PredictionCache(budget.predictions)

    def compute(self, tile: Tile, store: Store, proceed: Callable[[], None]) -> Computed:
        """Tables may be too many to hold, so all but the last go to `store` as they come."""
        for name, entries in tile.held.items():
            for chunk, entry in entries.items():
                if entry.error:
                    raise entry.error
                if entry.version == ABSENT:
                    self._sources.allow_absence(name, chunk)
                tile.unit.readings.note(name, chunk, Reading(entry.version.size, entry.version.stamp, entry.checksum))
        partials_of_tile = functools.cache(lambda: self._partials(tile))
        run = TileRun(self._device, self._stop, partials_of_tile, self._predictions, proceed, self._vouch)
        if self._stage.computation.caches_predictions:
            held = tile.held.items()
            self._predictions.begin(
                {(name, at): entry.checksum for name, entries in held for at, entry in entries.items()}
            )
        while True:
            try:
                rows = self._tables(tile, run, store) if self._stage.makes_tables else self._chunks(tile, run)
                break
            except Exception as error:
                if not self._device.out_of_memory(error):
                    raise
                if not self._shrink(tile.box.size):
                    raise TileMemoryError(str(error)) from error
            self._device.sync()
            self._device.release_memory()  # Out here, the traceback no longer holds the task's arrays.
        self._calm += 1
        if self._calm % _TILES_BEFORE_GROWING == 0:  # What ran out may have been one tile's need.
            self._piece = min(2 * self._piece, self._budgeted)
        if run.has_partials and (partials := run.partials()):
            tile.unit.partials.append(partials)
        self._vouch()
        return Computed(self._device.mark(), rows)

    def _shrink(self, cells: int) -> bool:
        self._predictions.shrink()
        piece = min(self._piece, cells) // 2 if self._stage.computation.splittable else 0
        if not self._lean and piece < max(cells // _SPLITS_BEFORE_SHRINKING, 1):
            raise Squeezed
        if piece < max(cells // _MOST_SPLITS, 1):
            return False
        self._piece, self._calm = piece, 0
        self._meter.add("times out of memory", 1)
        return True

    def _read(self, tile: Tile, name: str, box: Box) -> Any:
        source = self._stage.inputs[name]
        if isinstance(source, TableSource):
            return self._read_tables(tile.unit, name, source, box)
        layout, held = source.layout, tile.held[name]
        entries = (held[chunk] for chunk in box.covering(layout.chunks).indices())
        return self._device.gather([entry.row if entry.present else None for entry in entries], layout, box)

    def _read_tables(self, unit: Unit, name: str, source: TableSource, box: Box) -> Iterator[Table]:
        for index, found in zip(box.indices(), source.read_each([[index] for index in box.indices()]), strict=True):
            if self._stop.requested:
                raise Interrupted
            if isinstance(found, Exception):
                raise found
            (stored,) = found
            unit.readings.note(name, index, Reading(stored.version.size, stored.version.stamp, source.checksum(stored)))
            yield source.table(index, stored)

    def _tables(self, tile: Tile, run: TileRun, store: Store) -> Rows:
        tables = self._evaluate(tile.box, functools.partial(self._read, tile), run)
        last: Rows = []
        for index, table in zip(tile.box.indices(), tables, strict=True):
            if index in tile.unit.pending:
                store(tile.unit, last)
                last = [(index, Row([encode_table(table)], 0) if table else None)]
        return last

    def _chunks(self, tile: Tile, run: TileRun) -> Rows:
        layout = self._stage.target.layout
        rows = self._device.split(self._values(tile, run), layout)
        return zip(tile.box.covering(layout.chunks).indices(), rows, strict=True)

    def _values(self, tile: Tile, run: TileRun) -> Array:
        read, axes = functools.partial(self._read, tile), self._stage.divisible
        if tile.box.size <= self._piece:
            return self._evaluate(tile.box, read, run)
        values = self._device.xp.empty(tile.box.shape, self._stage.target.layout.dtype)
        boxes = [tile.box]
        while boxes:
            if (box := boxes.pop()).size > self._piece and max(box.shape[axis] for axis in axes) > 1:
                boxes += reversed(box.halves(axes))  # In rising order, which a prediction cache counts on.
            else:
                values[box.slices(tile.box)] = self._evaluate(box, read, run)
        return values

    def _partials(self, tile: Tile) -> Partials:
        entries = [(name, chunk, entry) for name, held in tile.held.items() for chunk, entry in held.items()]
        content = [(name, chunk, entry.checksum) for name, chunk, entry in entries]
        stamps = [(name, chunk, (entry.version.size, entry.version.stamp)) for name, chunk, entry in entries]
        digests = (xxhash.xxh3_64_intdigest(repr(each).encode()) for each in (content, stamps))
        ledger = self._sink.ledger
        return Partials(self._sink.staging, ledger.job_id, f"{ledger.stage} {tile.box}", *digests)
