"""One worker's pipeline for one stage: loader, computer and writer, each on its own lanes.

The loader reads the source chunks within a tile's halo, and decodes those that are not cached. The computer gathers the
tile, applies the chain, and cuts the result into chunks. The writer encodes, commits and records them.

A lane waits for its stream's event before it hands a buffer on. It takes all the chunks that wait for it, up to a
batch, so codec batches span tiles. On a CPU each section has one lane. The busiest section's busiest phase is what a
run reports as its bottleneck.

A model takes hundreds of launches to fill the GPU. So with `infer` the computer queues the next tile at once, and a
thread of the last tile's own waits for its event and hands it on.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

from tilewright.core.errors import FencedError
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.sink import Sink
from tilewright.storage.stores.retry import fatal_write_message
from tilewright.storage.stream.emit import Emitter
from tilewright.tasks.chunkio.device_codecs import DeviceCodecs
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.computation import Evaluate
from tilewright.tasks.compute.context import Interrupted, StopSignal
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.budget import least_memory
from tilewright.tasks.worker.codec_choice import choose_codecs
from tilewright.tasks.worker.computer import BuffersTooLarge, ComputedTile, Computer, TileMemoryError
from tilewright.tasks.worker.input_guards import InputChanged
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

_MIN_BUFFER_BYTES = 64 << 20  # Shrinking them below this frees nothing worth having.


class _TileCancelled(BaseException):
    """Unwinds a tile whose unit has ended, or is no longer this worker's."""


class Pipeline:
    """Takes units through the loader, the computer and the writer, and reports how each one ends.

    Its buffers are sized once. To change their size, the worker ends it and makes another. `run` is for the computing
    thread, and the other public methods for the thread that takes the driver's commands.
    """

    def __init__(
        self,
        begin: Begin,
        stage: Stage,
        evaluate: Evaluate,
        device: Device,
        memory: int,
        meter: Meter,
        check_dependencies: Callable[[], None],
        report: Callable[[Report], None],
    ) -> None:
        self._stage = stage
        self._tiling = begin.tiling
        self._device = device
        self._meter = meter
        self._report = report
        emitter = Emitter(begin.stream, begin.staging.check) if begin.stream else None  # A fenced worker stops sending.
        self._sink = Sink(stage.target, begin.staging, begin.ledger, emitter)

        # Each lane has codecs of its own on the device. Where it has None, it uses the CPU's.
        layout = stage.target.layout
        codecs = device if isinstance(device, DeviceCodecs) and begin.codec_device != "cpu" else None
        budget, decoders, encoder = choose_codecs(begin, stage, device, codecs, memory)
        self._decoders = [
            {
                name: codecs.decoder(source.layout) if codecs and decoders[name] else None
                for name, source in stage.input_arrays.items()
            }
            for _ in range(budget.load_lanes)
        ]
        self._encoders = [codecs.encoder(layout) if codecs and encoder else None for _ in range(budget.store_lanes)]

        decoding = (_describe_codec(source.layout, decoders[name]) for name, source in stage.input_arrays.items())
        encoding = "" if stage.makes_tables else _describe_codec(layout, encoder)
        self.ready = Ready(budget.window, device.name, " and ".join(dict.fromkeys(decoding)), encoding)
        meter.lanes = dict.fromkeys(("read", "decode"), budget.load_lanes)
        meter.lanes |= dict.fromkeys(("encode", "write"), budget.store_lanes)

        self._stop = StopSignal(device)
        buffers_at_minimum = memory <= max(least_memory(stage, budget.tile), _MIN_BUFFER_BYTES)
        self._loader = Loader(stage, device, budget, meter)
        self._writer = Writer(self._sink, device, budget, meter)
        self._computer = Computer(
            stage,
            evaluate,
            self._loader.caches,
            device,
            self._sink,
            self._stop,
            meter,
            budget,
            buffers_at_minimum,
            check_dependencies,
        )
        self._speculation = Speculation(begin.ledger)
        self._lock = threading.Lock()  # Guards `_units`, and how far each of them has got.
        self._units: dict[int, Unit] = {}  # Those that have not ended, by number.
        self._hand_over_thread: threading.Thread | None = None  # The latest, if the computer runs ahead.

    def submit(self, work: Work) -> None:
        """Queues a unit."""
        unit = Unit(work, self._stage, self._tiling, self._sink)
        with self._lock:
            self._units[unit.number] = unit
        self._loader.add(unit)

    def add_duplicate(self, duplicate: Duplicate) -> None:
        """Notes that another worker has one of the units too."""
        self._speculation.add(duplicate)

    def drop(self, number: int) -> None:
        """Gives up a unit: at once, or else when the device is done with its tiles."""
        with self._lock:
            unit = self._units.get(number)
            if unit is None:
                return
            unit.dropped = True
            if unit.tiles_computing:  # It may be hung, and the driver should know that it still is.
                return
        self._end_unit(unit, Dropped(number))

    def finish(self) -> None:
        """Starts no more tiles, and asks the running task to stop. `run` returns once the rest is committed."""
        self._stop.request()
        self._loader.close()

    def run(self, may_compute: Callable[[], bool]) -> Ending:
        """Starts the lanes, and computes on this thread until `finish`, or until it needs another budget.

        Computing pauses while `may_compute` returns False.
        """
        loaders = [
            self._start_lane(f"load {number}", partial(self._loader.run_lane, decoders))
            for number, decoders in enumerate(self._decoders)
        ]
        writers = [
            self._start_lane(f"store {number}", partial(self._writer.run_lane, encoder))
            for number, encoder in enumerate(self._encoders)
        ]
        recorder = self._start_lane("record", partial(self._writer.run_ledger_lane, self._on_written))
        try:
            while tile := self._loader.next_tile():
                if isinstance(self._compute(tile, may_compute), TileMemoryError):
                    return "restore"  # Smaller buffers did not help this tile, and would only slow the others.
        except BuffersTooLarge:
            return "shrink"
        except Interrupted:
            pass
        finally:
            # The sections end in order, so that every tile that was computed is still written and recorded.
            self._stop.close()
            self._loader.close()
            if self._hand_over_thread:
                self._hand_over_thread.join()
            self._writer.chunks.close()
            for thread in loaders + writers:
                thread.join()
            self._writer.written.close()
            recorder.join()
            for unit in list(self._units.values()):
                self._end_unit(unit, None)
            if self._sink.emitter:
                self._sink.emitter.close()
        return "finished"

    def _check_wanted(self, unit: Unit, may_compute: Callable[[], bool]) -> None:
        """Waits for leave to compute, then raises _TileCancelled if the unit is no longer wanted.

        It is called before each step too, since a worker that was frozen may have lost its tile in the meantime.
        """
        while not (may_compute() or self._stop.requested):
            time.sleep(0.01)
        if self._speculation.is_recorded_elsewhere(unit):
            self._end_unit(unit, Done(unit.number))
        if unit.ended or unit.dropped:
            raise _TileCancelled

    def _compute(self, tile: Tile, may_compute: Callable[[], bool]) -> BaseException | None:
        """Computes a tile, and hands its result to the writer. Returns the error that failed the tile, if any."""
        unit = tile.unit
        computed = None
        failure = None
        started = time.monotonic()
        check_cancelled = partial(self._check_wanted, unit, may_compute)
        with self._lock:
            unit.tiles_computing += 1
        try:
            check_cancelled()
            started = time.monotonic()
            if not self._stop.requested:
                computed = self._computer.compute(tile, self._writer.add, check_cancelled)
        except _TileCancelled:
            self._device.sync()
        except InputChanged:
            self._device.sync()
            raise
        except (Exception, SystemExit) as error:
            if self._stop.cut_short:  # A task may well trip over its own half-made result.
                raise Interrupted from None
            if self._device.is_unusable():
                raise
            self._device.sync()
            self._meter.lap("compute", started)
            self._end_unit(unit, Failed(unit.number, Fault.of(error)))
            failure = error.with_traceback(None)
        if computed is None:
            self._release(tile)
        elif self._stage.computation.runs_ahead:
            # Another thread waits for this tile, so that the next can be queued at once. Only one is queued ahead.
            previous = self._hand_over_thread
            self._hand_over_thread = self._start_lane(
                "hand on", partial(self._hand_over, tile, computed, started, previous)
            )
            if previous:
                previous.join()
        else:
            self._hand_over(tile, computed, started)
        return failure

    def _hand_over(
        self, tile: Tile, computed: ComputedTile, started: float, previous: threading.Thread | None = None
    ) -> None:
        """Waits for the device to finish a tile, and gives it to the writer after the `previous` thread's tile."""
        computed.wait()
        self._meter.lap("compute", started)
        self._meter.add("tiles", 1)
        self._release(tile)
        if previous:
            previous.join()
        if not tile.unit.ended:
            self._writer.add(tile.unit, computed.chunks)

    def _release(self, tile: Tile) -> None:
        """Lets go of a tile that the device is done with, and ends its unit if a drop was waiting for that."""
        self._loader.release(tile)
        unit = tile.unit
        with self._lock:
            unit.tiles_computing -= 1
            drop_now = unit.dropped and not unit.tiles_computing
        if drop_now:
            self._end_unit(unit, Dropped(unit.number))

    def _on_written(self, unit: Unit, error: Exception | None) -> None:
        """Ends a unit that the writer has recorded, or has failed to."""
        if error is None:
            self._end_unit(unit, Done(unit.number))
        elif cause := fatal_write_message(error, self._sink.staging.store.root):
            self._end_unit(unit, Broken(Fault(cause), fatal=True))
        elif isinstance(error, FencedError):
            self._end_unit(unit, Broken(Fault.of(error)))
        else:
            self._end_unit(unit, Failed(unit.number, Fault.of(error), written=True))

    def _end_unit(self, unit: Unit, report: Report | None) -> None:
        """Takes a unit out of the pipeline and sends this report, unless it has ended already."""
        with self._lock:
            if unit.ended:
                return
            unit.ended = True
            del self._units[unit.number]
        unit.discard_writes()
        if report:
            self._report(report)

    def _start_lane(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Runs `work` on a new thread, with the CUDA stream of that name. An error there ends the pipeline."""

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


def _describe_codec(layout: Layout, device_codec: object) -> str:
    """Where a codec runs and which it is, such as "GPU (zstd)"."""
    name = "uncompressed" if layout.compressor.name == "none" else layout.compressor.name
    if layout.fallback_metadata:
        name = "other codecs"
    return f"GPU ({name})" if device_codec else f"CPU ({name})"
