"""The first section of the pipeline: claims each tile's source chunks, and loads those not cached."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Mapping

from tilewright.tasks.chunkio.cache import ChunkCache, Entry
from tilewright.tasks.chunkio.channel import Channel
from tilewright.tasks.chunkio.decoding import CpuDecoder, Decoder
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.budget import Budget
from tilewright.tasks.worker.unit import Tile, Unit


class Loader:
    def __init__(self, stage: Stage, device: Device, budget: Budget, meter: Meter) -> None:
        self._stage, self._device, self._budget, self._meter = stage, device, budget, meter
        self._caches = {
            name: ChunkCache(device.allocate(budget.slots[name], source.layout))
            for name, source in stage.arrays.items()
        }
        self._changed = threading.Condition()
        self._units: deque[Iterator[Tile]] = deque()
        self._blocked: Tile | None = None  # The next tile, while the cache has no room for it.
        self._claimed: deque[Tile] = deque()
        self._missing: Channel[tuple[str, Entry]] = Channel()
        self._closed = False

    def add(self, unit: Unit) -> None:
        with self._changed:
            self._units.append(unit.tiles(self._budget.tile))
            self._claim()

    def next_tile(self) -> Tile | None:
        """Waits for the next tile's chunks. None once closed."""

        def loaded() -> bool:
            held = self._claimed[0].held.values()
            return all(entry.ready for entries in held for entry in entries.values())

        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._claimed and loaded()))
            return None if self._closed else self._claimed.popleft()

    def release(self, tile: Tile) -> None:
        with self._changed:
            for name, entries in tile.held.items():
                self._caches[name].release(entries.values())
            self._claim()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._missing.close(discard=True)
            self._changed.notify_all()

    def _claim(self) -> None:
        while not self._closed and len(self._claimed) < self._budget.ahead and (self._blocked or self._units):
            tile, self._blocked = self._blocked or next(self._units[0], None), None
            if tile is None:
                self._units.popleft()
            elif not tile.unit.ended:
                # All or nothing, and in order, so that no two tiles can wait for each other's room.
                if not all(self._caches[name].has_room(chunks) for name, chunks in tile.needs.items()):
                    self._blocked = tile
                    return
                for name, chunks in tile.needs.items():
                    tile.held[name], new = self._caches[name].claim(chunks)
                    for entry in new:
                        entry.decode_on_cpu = tile.unit.decode_on_cpu
                    self._missing.put((name, entry) for entry in new)
                self._claimed.append(tile)
                self._changed.notify_all()

    def serve(self, decoders: Mapping[str, Decoder | None]) -> None:
        """The work of one lane."""
        fallbacks = {name: CpuDecoder(self._device, source) for name, source in self._stage.arrays.items()}
        while batch := self._missing.take(self._budget.load_batch):
            for name, grouped in itertools.groupby(sorted(batch, key=lambda item: item[0]), lambda item: item[0]):
                self._load(name, [entry for _, entry in grouped], decoders[name], fallbacks[name])
            with self._changed:
                for _, entry in batch:
                    entry.ready = True
                self._changed.notify_all()

    def _load(self, name: str, entries: list[Entry], decoder: Decoder | None, fallback: Decoder) -> None:
        source = self._stage.inputs[name]
        if decoder and (bold := [entry for entry in entries if not entry.decode_on_cpu]):
            try:
                left = decoder.load(source, bold, self._meter)
            except MemoryError:
                self._device.sync()
                left = bold
            entries = left + [entry for entry in entries if entry.decode_on_cpu]
            self._meter.add("chunks left to the CPU", len(entries))
        if entries:
            fallback.load(source, entries, self._meter)
