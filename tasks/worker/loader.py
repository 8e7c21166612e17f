"""The first section of the pipeline: claims each tile's source chunks, and loads those not cached."""

import itertools
import operator
import threading
from collections import deque
from collections.abc import Iterator, Mapping

from tilewright.tasks.chunkio.cache import CacheEntry, ChunkCache
from tilewright.tasks.chunkio.channel import Channel
from tilewright.tasks.chunkio.decoding import CpuDecoder, Decoder
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.unit import Tile, Unit


class Loader:
    """Loads the source chunks of tiles ahead of the computer, and hands the tiles over in order."""

    def __init__(self, stage: Stage, device: Device, budget: Budget, meter: Meter) -> None:
        self._stage = stage
        self._device = device
        self._budget = budget
        self._meter = meter
        self._caches = {
            name: ChunkCache(device.allocate(budget.cache_slots[name], source.layout))
            for name, source in stage.input_arrays.items()
        }
        self._changed = threading.Condition()  # Guards the caches, and the tiles that wait.
        self._units: deque[Iterator[Tile]] = deque()  # For each unit, its tiles that are not claimed yet.
        self._blocked: Tile | None = None  # The next tile, while the cache has no room for it.
        self._claimed: deque[Tile] = deque()  # Tiles that hold their cache entries, and wait to be computed.
        self._missing: Channel[tuple[str, CacheEntry]] = Channel()  # Entries to load, each with its input's name.
        self._closed = False

    def add(self, unit: Unit) -> None:
        """Queues a unit's tiles."""
        with self._changed:
            self._units.append(unit.tiles(self._budget.tile))
            self._claim_tiles()

    def next_tile(self) -> Tile | None:
        """Waits until the next tile's chunks are loaded, and returns it. Returns None once closed."""

        def first_is_loaded() -> bool:
            by_input = self._claimed[0].entries.values()
            return all(entry.ready for entries in by_input for entry in entries.values())

        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._claimed and first_is_loaded()))
            return None if self._closed else self._claimed.popleft()

    def release(self, tile: Tile) -> None:
        """Gives a tile's cache entries back, which may make room for further tiles."""
        with self._changed:
            for name, entries in tile.entries.items():
                self._caches[name].release(entries.values())
            self._claim_tiles()

    def close(self) -> None:
        """Stops loading, and wakes every thread that waits."""
        with self._changed:
            self._closed = True
            self._missing.close(discard=True)
            self._changed.notify_all()

    def _claim_tiles(self) -> None:
        """Claims cache entries for as many tiles as fit, and queues the missing chunks. Call it under the lock."""
        while not self._closed and len(self._claimed) < self._budget.tiles_ahead and (self._blocked or self._units):
            tile = self._blocked or next(self._units[0], None)
            self._blocked = None
            if tile is None:
                self._units.popleft()
            elif not tile.unit.ended:
                # All or nothing, and in order, so that no two tiles can wait for each other's room.
                if not all(self._caches[name].has_room(chunks) for name, chunks in tile.needed_chunks.items()):
                    self._blocked = tile
                    return
                for name, chunks in tile.needed_chunks.items():
                    tile.entries[name], new = self._caches[name].claim(chunks)
                    for entry in new:
                        entry.decode_on_cpu = tile.unit.decode_on_cpu
                    self._missing.put((name, entry) for entry in new)
                self._claimed.append(tile)
                self._changed.notify_all()

    def run_lane(self, decoders: Mapping[str, Decoder | None]) -> None:
        """Loads batches of missing chunks until closed. `decoders` are this lane's on the device, by input."""
        fallbacks = {name: CpuDecoder(self._device, source) for name, source in self._stage.input_arrays.items()}
        input_name = operator.itemgetter(0)
        while batch := self._missing.take(self._budget.load_batch):
            for name, items in itertools.groupby(sorted(batch, key=input_name), input_name):
                self._load(name, [entry for _, entry in items], decoders[name], fallbacks[name])
            with self._changed:
                for _, entry in batch:
                    entry.ready = True
                self._changed.notify_all()

    def _load(self, name: str, entries: list[CacheEntry], decoder: Decoder | None, fallback: Decoder) -> None:
        """Loads entries with the device's decoder, if there is one, and whatever that declines with the CPU's."""
        source = self._stage.inputs[name]
        if decoder and (for_device := [entry for entry in entries if not entry.decode_on_cpu]):
            try:
                declined = decoder.load(source, for_device, self._meter)
            except MemoryError:
                self._device.sync()
                declined = for_device
            entries = declined + [entry for entry in entries if entry.decode_on_cpu]
            self._meter.add("chunks left to the CPU", len(entries))
        if entries:
            fallback.load(source, entries, self._meter)
