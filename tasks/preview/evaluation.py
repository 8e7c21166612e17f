"""Runs stages in this process. What one stage makes for the next stays in memory."""

import functools
from collections.abc import Callable, Iterator, Sequence

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_bytes, format_shape
from tilewright.core.grid import Box, Index, Mask, Shape
from tilewright.core.memory import available_memory
from tilewright.storage.arrays.box_reader import read_box
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table, TableSource, decode_table, encode_table
from tilewright.storage.formats.in_memory import held_array
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.arrays import Array, to_host
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import StopSignal, TileRun
from tilewright.tasks.compute.device import USABLE_SHARE, Device, default_memory
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import plan_tiling

_PIECE_BYTES = 512 << 20  # A box whose steps take more memory than this is computed in pieces.
_WORTH_HALVING = 0.8  # The most that a half may take of the whole's memory.
_WHOLE_STAGE_COPIES = 4  # What a step with stages of its own is taken to hold, in arrays of its result's size.


class Evaluator:
    """Evaluates stages on a device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._run = TileRun(device, StopSignal(device))
        # What stands in for a store, by its root: a function that gives boxes, or tables as they would be stored.
        self._arrays: dict[str, Callable[[Box], Array]] = {}
        self._tables: dict[str, dict[Index, bytes]] = {}

    def supply(self, store: Store, get: Callable[[Box], Array]) -> None:
        """Has a function give each box that is read of the array at a store."""
        self._arrays[store.root] = get

    def hold(self, store: Store, values: Array) -> None:
        """Has these values read in place of the array at a store."""
        self.supply(store, lambda box: values[box.slices()])

    def box(self, stage: Stage, box: Box) -> Array:
        """A box of the array that a stage makes."""
        dtype = stage.target.layout.dtype
        self._require_room(box, box.size * dtype.itemsize)
        if isinstance(stage.computation, Chain) and not stage.computation.operations:
            return self.read(stage.inputs[SOURCE], box)
        values = self._device.xp.empty(box.shape, dtype)
        evaluate, read = stage.computation.start(self._device), functools.partial(self._read, stage)
        for piece in self._pieces(stage, box) if box.size else ():
            values[piece.slices(box)] = evaluate(piece, read, self._run)
        return values

    def whole(self, stages: Sequence[Stage], output: Store, tile: Shape | None) -> Array:
        """All that the last of a job's stages makes. Each is cut into tiles as a run would."""
        last, gpu = stages[-1].target, self._device.gpu
        result = Box.whole(last.layout.shape)
        self._require_room(result, _WHOLE_STAGE_COPIES * result.size * last.layout.dtype.itemsize)
        for stage in stages:
            layout, store = stage.target.layout, stage.target.source(output).store
            evaluate, read = stage.computation.start(self._device), functools.partial(self._read, stage)
            boxes = Box.whole(layout.shape).tiles(plan_tiling(stage, tile, default_memory(gpu=gpu), gpu=gpu).tile)
            if stage.makes_tables:
                self._tables[store.root] = {
                    index: encode_table(table)
                    for box in boxes
                    for index, table in zip(box.indices(), evaluate(box, read, self._run), strict=True)
                    if table
                }
                continue
            values = self._device.xp.empty(layout.shape, layout.dtype)
            for box in boxes:
                values[box.slices()] = evaluate(box, read, self._run)
            self.hold(store, values)
        return self._arrays[last.source(output).store.root](result)

    def read(self, source: Source, box: Box, used: Sequence[Mask] | None = None) -> Array:
        """A fresh copy of a box of an array, on the device. `used` is as for `read_box`."""
        if source.store.root in self._arrays:
            return self._arrays[source.store.root](box).copy()
        held = held_array(source.store)
        values = held.read(box) if held else read_box(source, box, self._run.check_cancelled, used)
        return self._device.xp.asarray(values) if self._device.gpu else to_host(values)

    def _read(self, stage: Stage, name: str, box: Box) -> Array | Iterator[Table]:
        source = stage.inputs[name]
        if isinstance(source, TableSource):
            return map(decode_table, map(self._tables[source.store.root].get, box.indices()))
        return self.read(source, box, stage.used_chunks.get(name))

    def _pieces(self, stage: Stage, box: Box) -> Iterator[Box]:
        """A box, halved until the steps have memory for each part."""
        need = stage.working_bytes(box)
        if need > _PIECE_BYTES and max(box.shape[axis] for axis in stage.divisible_axes) > 1:
            halves = box.halves(stage.divisible_axes)
            # Where the halo or a whole block takes the memory, halves would only repeat the work.
            helps = stage.working_bytes(halves[0]) < _WORTH_HALVING * need
            if helps or need > self._room():
                for half in halves:
                    yield from self._pieces(stage, half)
                return
        if need > self._room():
            raise RefusedError(
                f"Even one pixel of this result takes about {format_bytes(need)} at once, which is more than this "
                "process has. Put a `select` of a part before the steps, or run the job."
            )
        yield box

    def _room(self) -> float:
        return USABLE_SHARE * min(self._device.free_memory(), available_memory())

    def _require_room(self, box: Box, need: int) -> None:
        if need > self._room():
            raise RefusedError(
                f"A preview of {format_shape(box.shape)} takes about {format_bytes(need)}, which is more than this "
                "process has. Give a smaller region, or run the job."
            )
