"""The first section of the pipeline: claims each tile's source chunks, and loads those not cached."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.chunkio.cache import ChunkCache
from tilewright.tasks.chunkio.channel import ArrayChannel
from tilewright.tasks.chunkio.decoding import CpuDecoder, Decoder
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.unit import Tile, Unit

# The first batches have these shares of the full size. So the first tile is soon computed, and the lanes take turns at
# reading and decoding rather than keep in step.
_FIRST_BATCH_SHARES = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875)


class Loader:
    """Loads the source chunks of tiles ahead of the computer, and hands the tiles over in order."""

    def __init__(self, stage: Stage, device: Device, budget: Budget, meter: Meter) -> None:
        self._stage = stage
        self._device = device
        self._budget = budget
        self._meter = meter
        self.caches = {
            name: ChunkCache(device.allocate(budget.cache_slots[name], source.layout))
            for name, source in stage.input_arrays.items()
        }
        self._changed = threading.Condition()  # Guards the caches, and the tiles that wait.
        self._units: deque[Iterator[Tile]] = deque()  # For each unit, its tiles that are not claimed yet.
        self._blocked: Tile | None = None  # The next tile, while the cache has no room for it.
        self._claimed: deque[Tile] = deque()  # Tiles that hold their slots of the cache, and wait to be computed.
        self._missing: ArrayChannel[str] = ArrayChannel()  # The slots to load, by their input's name.
        self._closed = False
        # A batch from a bucket takes one round trip, however many requests it has.
        is_remote = any(source.store.remote for source in stage.input_arrays.values())
        self._batch_shares = iter(() if is_remote else _FIRST_BATCH_SHARES)

    def add(self, unit: Unit) -> None:
        """Queues a unit's tiles."""
        with self._changed:
            self._units.append(unit.tiles(self._budget.tile))
            self._claim_tiles()

    def next_tile(self) -> Tile | None:
        """Waits until the next tile's chunks are loaded, and returns it. Returns None once closed."""

        def first_is_loaded() -> bool:
            return all(self.caches[name].is_ready[slots].all() for name, slots in self._claimed[0].slots.items())

        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._claimed and first_is_loaded()))
            return None if self._closed else self._claimed.popleft()

    def release(self, tile: Tile) -> None:
        """Gives a tile's slots of the cache back, which may make room for further tiles."""
        with self._changed:
            for name, slots in tile.slots.items():
                self.caches[name].release(slots)
            self._claim_tiles()

    def close(self) -> None:
        """Stops loading, and wakes every thread that waits."""
        with self._changed:
            self._closed = True
            self._missing.close(discard=True)
            self._changed.notify_all()

    def _claim_tiles(self) -> None:
        """Claims slots of the cache for as many tiles as fit, and queues the missing chunks. Call it under the lock."""
        while not self._closed and len(self._claimed) < self._budget.tiles_ahead and (self._blocked or self._units):
            tile = self._blocked or next(self._units[0], None)
            self._blocked = None
            if tile is None:
                self._units.popleft()
            elif not tile.unit.ended:
                # All or nothing, and in order, so that no two tiles can wait for each other's room.
                if not all(self.caches[name].has_room(chunks.numbers) for name, chunks in tile.needed.items()):
                    self._blocked = tile
                    return
                for name, chunks in tile.needed.items():
                    tile.slots[name], new = self.caches[name].claim(chunks.numbers)
                    self.caches[name].decode_on_cpu[new] = tile.unit.decode_on_cpu
                    self._missing.put(name, new)
                self._claimed.append(tile)
                self._changed.notify_all()

    def run_lane(self, decoders: Mapping[str, Decoder | None]) -> None:
        """Loads batches of missing chunks until closed. `decoders` are this lane's on the device, by input."""
        fallbacks = {name: CpuDecoder(self._device, source) for name, source in self._stage.input_arrays.items()}
        while batch := self._missing.take(math.ceil(next(self._batch_shares, 1) * self._budget.load_batch)):
            for name, fallback in fallbacks.items():
                if runs := [slots for of_input, slots in batch if of_input == name]:
                    self._load(name, slots := np.concatenate(runs), decoders[name], fallback)
                    with self._changed:
                        self.caches[name].is_ready[slots] = True
                        self._changed.notify_all()

    def _load(self, name: str, slots: Integers, decoder: Decoder | None, fallback: Decoder) -> None:
        """Loads slots with the device's decoder, if there is one, and whatever that declines with the CPU's."""
        source, cache = self._stage.inputs[name], self.caches[name]
        on_cpu = cache.decode_on_cpu[slots]
        if decoder and not on_cpu.all():
            try:
                declined = decoder.load(source, cache, slots[~on_cpu], self._meter)
            except MemoryError:
                self._device.sync()
                declined = slots[~on_cpu]
            slots = np.concatenate([declined, slots[on_cpu]])
            self._meter.add("chunks left to the CPU", len(slots))
        if len(slots):
            fallback.load(source, cache, slots, self._meter)
