"""One worker's pipeline for one stage: loader, computer and storer, each on its own threads and streams."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from tilewright.core.errors import FencedError
from tilewright.core.grid import count
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.sink import Sink
from tilewright.storage.stores.retry import unwritable
from tilewright.storage.stream.emit import Emitter
from tilewright.tasks.chunkio.decoding import CpuDecoder
from tilewright.tasks.chunkio.device_codecs import DeviceCodecs
from tilewright.tasks.chunkio.encoding import Encoder, host_encoder
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.computation import Evaluate
from tilewright.tasks.compute.context import Interrupted, Stop
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.budget import MOST_FOR_ENCODING, Budget, Cost, divide, least_memory
from tilewright.tasks.worker.computer import Computed, Computer, Squeezed, TileMemoryError
from tilewright.tasks.worker.input_guards import Halt
from tilewright.tasks.worker.loader import Loader
from tilewright.tasks.worker.messages import (
    Begin,
    Broken,
    Done,
    Dropped,
    Duplicate,
    Ending,
    Failed,
    Fault,
    Ready,
    Report,
    Work,
)
from tilewright.tasks.worker.speculation import Speculation
from tilewright.tasks.worker.unit import Tile, Unit
from tilewright.tasks.worker.writer import Writer

_LEAST_BUFFERS = 64 << 20  # Shrinking them below this frees nothing worth having.


class _Needless(BaseException):
    """Unwinds a tile whose unit has ended, or is no longer this worker's."""


class Pipeline:
    def __init__(
        self,
        begin: Begin,
        stage: Stage,
        evaluate: Evaluate,
        device: Device,
        memory: int,
        meter: Meter,
        vouch: Callable[[], None],
        report: Callable[[Report], None],
    ) -> None:
        self._stage, self._tiling, self._device = stage, begin.tiling, device
        self._meter, self._report = meter, report
        emitter = Emitter(begin.stream, begin.staging.check) if begin.stream else None  # A fenced worker stops sending.
        self._sink = Sink(stage.target, begin.staging, begin.ledger, emitter)
        layout = stage.target.layout
        codecs = device if isinstance(device, DeviceCodecs) and begin.codec_device != "cpu" else None
        self._decoders = [
            {name: codecs.decoder(source.layout) if codecs else None for name, source in stage.arrays.items()}
            for _ in range(device.load_lanes)
        ]
        decoders, encoder = self._decoders[0], codecs.encoder(layout) if codecs and not stage.makes_tables else None
        costs = {name: (decoders[name] or CpuDecoder(device, source)).cost for name, source in stage.arrays.items()}
        budget, encoder = self._divide(begin, memory, costs, encoder)
        self._encoders = [codecs.encoder(layout) if codecs and encoder else None for _ in range(budget.store_lanes)]
        places = (_place(source.layout, decoders[name]) for name, source in stage.arrays.items())
        encodes = "" if stage.makes_tables else _place(layout, encoder)
        self.ready = Ready(budget.window, device.name, " and ".join(dict.fromkeys(places)), encodes)
        meter.lanes = dict.fromkeys(("read", "decode"), device.load_lanes)
        meter.lanes |= dict.fromkeys(("encode", "write"), budget.store_lanes)

        self._stop = Stop(device)
        lean = memory <= max(least_memory(stage, budget.tile), _LEAST_BUFFERS)
        self._loader = Loader(stage, device, budget, meter)
        self._writer = Writer(self._sink, device, budget, meter)
        self._computer = Computer(stage, evaluate, device, self._sink, self._stop, meter, budget, lean, vouch)
        self._rivals = Speculation(begin.ledger)
        self._lock = threading.Lock()
        self._units: dict[int, Unit] = {}
        self._handing_on: threading.Thread | None = None

    def _divide(
        self, begin: Begin, memory: int, decode: Mapping[str, Cost], encoder: Encoder | None
    ) -> tuple[Budget, Encoder | None]:
        """The budget, and the device's encoder if that leaves it room to be of use."""
        stage, layout = self._stage, self._stage.target.layout
        using = partial(divide, stage, begin.tiling, self._device, memory, decode, remote=begin.staging.store.remote)
        if encoder and encoder.cost(1) <= MOST_FOR_ENCODING * memory:
            budget = using(encoder.cost)
            fewest = min(encoder.fewest, math.prod(count(layout.shape, layout.chunks)))
            if begin.codec_device == "gpu" or budget.store_lanes * budget.store_batch >= fewest:
                return budget, encoder
        return using(host_encoder(self._device, self._stage.target).cost), None

    def submit(self, work: Work) -> None:
        unit = Unit(work, self._stage, self._tiling, self._sink)
        with self._lock:
            self._units[unit.number] = unit
        self._loader.add(unit)

    def add_rival(self, rival: Duplicate) -> None:
        self._rivals.add(rival)

    def drop(self, number: int) -> None:
        with self._lock:
            unit = self._units.get(number)
            if unit is None:
                return
            unit.dropped = True
            if unit.computing:  # It may be hung, and the driver should know that it still is.
                return
        self._end(unit, Dropped(number))

    def finish(self) -> None:
        self._stop.request()
        self._loader.close()

    def run(self, wanted: Callable[[], bool]) -> Ending:
        """Computes on this thread, while `wanted`, until `finish` or until it needs another budget."""
        loaders = [self._spawn(f"load {i}", partial(self._loader.serve, d)) for i, d in enumerate(self._decoders)]
        writers = [self._spawn(f"store {i}", partial(self._writer.serve, e)) for i, e in enumerate(self._encoders)]
        recorder = self._spawn("record", partial(self._writer.record, self._written))
        try:
            while tile := self._loader.next_tile():
                if isinstance(self._compute(tile, wanted), TileMemoryError):
                    return "restore"
        except Squeezed:
            return "shrink"
        except Interrupted:
            pass
        finally:
            self._stop.retire()
            self._loader.close()
            if self._handing_on:
                self._handing_on.join()
            self._writer.chunks.close()
            for thread in loaders + writers:
                thread.join()
            self._writer.written.close()
            recorder.join()
            for unit in list(self._units.values()):
                self._end(unit, None)
            if self._sink.emitter:
                self._sink.emitter.close()
        return "finished"

    def _proceed(self, unit: Unit, wanted: Callable[[], bool]) -> None:
        """Asked before each step too, since a worker that was frozen may have lost its tile in the meantime."""
        while not (wanted() or self._stop.requested):
            time.sleep(0.01)
        if self._rivals.have_recorded(unit):
            self._end(unit, Done(unit.number))
        if unit.ended or unit.dropped:
            raise _Needless

    def _compute(self, tile: Tile, wanted: Callable[[], bool]) -> BaseException | None:
        """Returns the error that failed the tile, if any."""
        unit, computed, failure, began = tile.unit, None, None, time.monotonic()
        proceed = partial(self._proceed, unit, wanted)
        with self._lock:
            unit.computing += 1
        try:
            proceed()
            began = time.monotonic()
            if not self._stop.requested:
                computed = self._computer.compute(tile, self._writer.add, proceed)
        except _Needless:
            self._device.sync()
        except Halt:
            self._device.sync()
            raise
        except (Exception, SystemExit) as error:
            if self._stop.cut_short:  # A task may well trip over its own half-made result.
                raise Interrupted from None
            if self._device.poisoned():
                raise
            self._device.sync()
            self._meter.lap("compute", began)
            self._end(unit, Failed(unit.number, Fault.of(error)))
            failure = error.with_traceback(None)
        if computed is None:
            self._release(tile)
        elif self._stage.computation.runs_ahead:
            last = self._handing_on
            self._handing_on = self._spawn("hand on", partial(self._hand_on, tile, computed, began, last))
            if last:
                last.join()
        else:
            self._hand_on(tile, computed, began)
        return failure

    def _hand_on(self, tile: Tile, computed: Computed, began: float, after: threading.Thread | None = None) -> None:
        computed.wait()
        self._meter.lap("compute", began)
        self._meter.add("tiles", 1)
        self._release(tile)
        if after:
            after.join()
        if not tile.unit.ended:
            self._writer.add(tile.unit, computed.rows)

    def _release(self, tile: Tile) -> None:
        """The device is done with it."""
        self._loader.release(tile)
        unit = tile.unit
        with self._lock:
            unit.computing -= 1
            due = unit.dropped and not unit.computing
        if due:
            self._end(unit, Dropped(unit.number))

    def _written(self, unit: Unit, error: Exception | None) -> None:
        if error is None:
            self._end(unit, Done(unit.number))
        elif cause := unwritable(error, self._sink.staging.store.root):
            self._end(unit, Broken(Fault(cause), fatal=True))
        elif isinstance(error, FencedError):
            self._end(unit, Broken(Fault.of(error)))
        else:
            self._end(unit, Failed(unit.number, Fault.of(error), written=True))

    def _end(self, unit: Unit, report: Report | None) -> None:
        with self._lock:
            if unit.ended:
                return
            unit.ended = True
            del self._units[unit.number]
        unit.abandon()
        if report:
            self._report(report)

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                with self._device.lane(name):
                    work()
            except BaseException as error:
                self._report(Broken(Fault.of(error)))
                self._writer.chunks.close(discard=True)
                self.finish()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread


def _place(layout: Layout, on_device: object) -> str:
    name = "uncompressed" if layout.compressor.name == "none" else layout.compressor.name
    return f"{'GPU' if on_device else 'CPU'} ({'other codecs' if layout.general else name})"
