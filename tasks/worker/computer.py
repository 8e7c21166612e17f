"""The middle section of the pipeline: from cached chunks to the chunks of a tile's result."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.tables import Table, TableSource, encode_table
from tilewright.storage.checkpoint.partials import PartialResults
from tilewright.storage.checkpoint.sink import Sink
from tilewright.tasks.chunkio.cache import ChunkCache
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import Evaluate
from tilewright.tasks.compute.context import Interrupted, StopSignal, TileRun
from tilewright.tasks.compute.device import Device, ResultChunks, row_addresses
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.prediction_cache import PredictionCache
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.input_guards import SourceGuard
from tilewright.tasks.worker.source_reads import reading_of
from tilewright.tasks.worker.unit import Tile, Unit

StoreChunks = Callable[[Unit, ResultChunks], None]

# When memory runs out, a tile is computed in more and more pieces.
_PIECES_BEFORE_SHRINKING = 16  # Beyond so many, the pipeline's buffers shrink instead, if they can.
_MAX_PIECES = 4096  # Beyond so many, the tile fails.
_TILES_BEFORE_GROWING = 4  # After so many tiles that fitted, the pieces double again.
_HELD_TABLE_BYTES = 1 << 20  # A tile's tables go to the writer together if they take no more.


class ComputedTile(NamedTuple):
    """The result of a tile, on which the device may still be working."""

    wait: Callable[[], None]  # Waits for the device. Until then the result is unknown, and its sources in use.
    chunks: ResultChunks


class BuffersTooLarge(BaseException):
    """Memory ran out although the tile was split, so the pipeline must start again with smaller buffers."""


class TileMemoryError(MemoryError):
    """Memory ran out at every size, so it was the tile's own fault and shrinking was in vain."""


class Computer:
    """Evaluates a stage's computation on one tile at a time, in smaller pieces if memory runs out."""

    def __init__(
        self,
        stage: Stage,
        evaluate: Evaluate,
        caches: Mapping[str, ChunkCache],
        device: Device,
        sink: Sink,
        stop: StopSignal,
        meter: Meter,
        budget: Budget,
        buffers_at_minimum: bool,
        check_dependencies: Callable[[], None],
    ) -> None:
        """`check_dependencies` raises if a result must not be stored."""
        self._stage = stage
        self._evaluate = evaluate
        self._caches = caches
        self._device = device
        self._sink = sink
        self._stop = stop
        self._meter = meter
        self._buffers_at_minimum = buffers_at_minimum
        self._check_dependencies = check_dependencies
        self._source_guard = SourceGuard(stage, sink.ledger.store, sink.ledger.job_id)
        self._budgeted_elements = budget.piece_elements if stage.computation.splittable else math.inf
        self._piece_elements = self._budgeted_elements  # The most to compute at once. It falls when memory runs out.
        self._tiles_since_shrink = 0
        self._predictions = PredictionCache(budget.prediction_bytes)

    def compute(self, tile: Tile, store: StoreChunks, check_cancelled: Callable[[], None]) -> ComputedTile:
        """Queues the work of a loaded tile on the device, and returns its result.

        `check_cancelled` runs before each step, and raises if the tile is no longer needed. Tables may be too many to
        hold, so some may go to `store` as they come.
        """
        for name, slots in tile.slots.items():
            if error := self._caches[name].first_error(slots):
                raise error
            self._source_guard.check(name, chunks := self._caches[name].chunks.take(slots))
            tile.unit.readings.add(name, chunks)

        partials_of_tile = functools.cache(lambda: self._open_partials(tile))
        run = TileRun(
            self._device, self._stop, partials_of_tile, self._predictions, check_cancelled, self._check_dependencies
        )
        if self._stage.computation.caches_predictions:
            self._predictions.begin(
                {(name, chunk): checksum for name, chunk, checksum in self._noted(tile, "checksum")}
            )
        while True:
            try:
                if self._stage.makes_tables:
                    result = self._compute_tables(tile, run, store)
                else:
                    result = self._compute_chunks(tile, run)
                break
            except Exception as error:
                if not self._device.is_out_of_memory(error):
                    raise
                if not self._shrink_pieces(tile.box.size):
                    raise TileMemoryError(str(error)) from error
            self._device.sync()
            self._device.release_memory()  # Out here, the traceback no longer holds the task's arrays.
        self._tiles_since_shrink += 1
        if self._tiles_since_shrink % _TILES_BEFORE_GROWING == 0:  # What ran out may have been one tile's need.
            self._piece_elements = min(2 * self._piece_elements, self._budgeted_elements)
        if run.has_partials and (partials := run.partials()):
            tile.unit.partials.append(partials)
        self._check_dependencies()
        return ComputedTile(self._device.record_event(), result)

    def _shrink_pieces(self, tile_elements: int) -> bool:
        """Halves the pieces after memory ran out. Returns False if they are as small as they may be.

        Raises BuffersTooLarge if the pipeline's buffers should shrink first.
        """
        self._predictions.shrink()
        piece = min(self._piece_elements, tile_elements) // 2 if self._stage.computation.splittable else 0
        if not self._buffers_at_minimum and piece < max(tile_elements // _PIECES_BEFORE_SHRINKING, 1):
            raise BuffersTooLarge
        if piece < max(tile_elements // _MAX_PIECES, 1):
            return False
        self._piece_elements = piece
        self._tiles_since_shrink = 0
        self._meter.add("times out of memory", 1)
        return True

    def _read(self, tile: Tile, name: str, box: Box) -> Any:
        """Gathers a box of an input from the tile's cached chunks. For an input of tables, gives an iterator."""
        source = self._stage.inputs[name]
        if isinstance(source, TableSource):
            return self._read_tables(tile.unit, name, source, box)
        layout = source.layout
        cache = self._caches[name]
        places = tile.needed[name].places(box.covering(layout.chunks))
        slots = tile.slots[name][places]
        is_stored = (cache.chunks["length"][slots] >= 0) & (places >= 0)  # No result depends on what lies in a gap.
        return self._device.gather(row_addresses(cache.block, slots) * is_stored, layout, box)

    def _read_tables(self, unit: Unit, name: str, source: TableSource, box: Box) -> Iterator[Table]:
        """Reads tables from their store as they are asked for, since they are not cached."""
        for index, outcome in zip(box.indices(), source.read_each([[index] for index in box.indices()]), strict=True):
            if self._stop.requested:
                raise Interrupted
            if isinstance(outcome, Exception):
                raise outcome
            (stored,) = outcome
            unit.readings.add(name, reading_of(source, index, stored))
            yield source.table(index, stored)

    def _compute_tables(self, tile: Tile, run: TileRun, store: StoreChunks) -> ResultChunks:
        """Computes a tile's tables. Returns all if they are small, or else the last, after giving `store` the rest."""
        tables = self._evaluate(tile.box, functools.partial(self._read, tile), run)
        held: dict[Index, bytes] = {}
        total_bytes = 0
        for index, table in zip(tile.box.indices(), tables, strict=True):
            if total_bytes > _HELD_TABLE_BYTES:
                for earlier, data in held.items():
                    store(tile.unit, _table_chunks(Box.single(earlier), [data]))
                held.clear()
            held[index] = encode_table(table) if table else b""
            total_bytes += len(held[index])
        return _table_chunks(tile.box if len(held) == tile.box.size else Box.single(index), list(held.values()))

    def _compute_chunks(self, tile: Tile, run: TileRun) -> ResultChunks:
        """Computes a tile's values, and cuts them into the output's chunks."""
        layout = self._stage.target.layout
        return self._device.split(self._compute_values(tile, run), layout, tile.box.covering(layout.chunks))

    def _compute_values(self, tile: Tile, run: TileRun) -> Array:
        """Computes a tile's values as one array, a piece at a time if the tile is too large."""
        read = functools.partial(self._read, tile)
        axes = self._stage.divisible_axes
        if tile.box.size <= self._piece_elements:
            return self._evaluate(tile.box, read, run)
        values = self._device.xp.empty(tile.box.shape, self._stage.target.layout.dtype)
        boxes = [tile.box]
        while boxes:
            box = boxes.pop()
            if box.size > self._piece_elements and max(box.shape[axis] for axis in axes) > 1:
                boxes += reversed(box.halves(axes))  # In rising order, which a prediction cache counts on.
            else:
                values[box.slices(tile.box)] = self._evaluate(box, read, run)
        return values

    def _noted(self, tile: Tile, fields: str | list[str]) -> list[tuple[str, Index, Any]]:
        """For each source chunk of a tile: its input's name, its index, and these fields of what was read."""
        noted = []
        for name, slots in tile.slots.items():
            indices = self._stage.inputs[name].layout.chunk_indices(tile.needed[name].numbers).tolist()
            values = self._caches[name].chunks[fields][slots].tolist()
            noted += [(name, tuple(index), value) for index, value in zip(indices, values, strict=True)]
        return noted

    def _open_partials(self, tile: Tile) -> PartialResults:
        """The saved states of the tile's loops, tied to the content and versions of its source chunks."""
        content, stamps = self._noted(tile, "checksum"), self._noted(tile, ["size", "stamp"])
        digests = (xxhash.xxh3_64_intdigest(repr(sources).encode()) for sources in (content, stamps))
        ledger = self._sink.ledger
        return PartialResults(self._sink.staging, ledger.job_id, f"{ledger.stage} {tile.box}", *digests)


def _table_chunks(box: Box, tables: list[bytes]) -> ResultChunks:
    """A box of encoded tables, in C order. An empty one is not stored."""
    return ResultChunks(box, tables, np.array([bool(table) for table in tables]))
