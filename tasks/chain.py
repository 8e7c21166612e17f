"""Evaluates a chain of operations on a box, as if each had been run over the whole array in turn."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.storage.digest import Integers, Spans, object_spans
from tilewright.storage.grid import Box, Shape, replaced
from tilewright.storage.regrid import Regrid
from tilewright.tasks.arrays import Array, beside, module_of
from tilewright.tasks.computation import SOURCE, Computation, Evaluate, Read
from tilewright.tasks.context import ArrayInfo, Context, TileRun
from tilewright.tasks.device import Device
from tilewright.tasks.operations import Kernel, Operation, extent


@dataclass(frozen=True)
class Chain(Computation):
    info: ArrayInfo
    operations: tuple[Operation, ...]

    @cached_property
    def infos(self) -> list[ArrayInfo]:
        """The axes and shape that each operation is given, and last the result's."""
        regrids = (operation.regrid for operation in self.operations)
        return list(itertools.accumulate(regrids, ArrayInfo.regridded, initial=self.info))

    @property
    def splittable(self) -> bool:
        return not any(operation.tile for operation in self.operations)

    @cached_property
    def expansion(self) -> float:
        cells = [max(math.prod(info.shape), 1) for info in self.infos]
        inner = (operation.inner * result for operation, result in zip(self.operations, cells[1:], strict=True))
        return max([*cells, *inner]) / cells[-1]

    @property
    def remembers(self) -> bool:
        return any(operation.remembers for operation in self.operations)

    @property
    def runs_ahead(self) -> bool:
        return any(operation.runs_ahead for operation in self.operations)

    def first_use(self, name: str) -> int:
        """Each span holds the one before, so the earliest use of an input decides what is read of it."""
        return 0 if name == SOURCE else next(i for i, op in enumerate(self.operations) if name in op.inputs)

    def regrid(self, first: int = 0) -> Regrid:
        """From what that operation is given to the result."""
        whole = Regrid.none(len(self.infos[first].shape))
        for operation in self.operations[first:]:
            whole = whole.then(operation.regrid)
        return whole

    def followers(self, name: str) -> tuple[int | None, ...] | None:
        changed = any(operation.regrid for operation in self.operations)
        return self.regrid(self.first_use(name)).followers if changed else None

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        start, stop = spans
        for depth in reversed(range(self.first_use(name), len(self.operations))):
            operation, length = self.operations[depth], self.infos[depth + 1].shape[axis]
            if operation.tile:
                start, stop = _whole_tiles((start, stop), length, operation.tile[axis])
            wraps = (start < 0) | (stop > length) | (operation.mode == "wrap")
            if operation.regrid:
                origin = operation.regrid.axes[axis].origin
                assert origin is not None
                before = self.infos[depth].shape[origin]
                start, stop = _regridded_reach(operation, axis, (start, stop), length, before)
                axis, length = origin, before
            else:
                start, stop = start - operation.halo[axis], stop + operation.halo[axis]
            start, stop = np.where(wraps, start, start.clip(0)), np.where(wraps, stop, stop.clip(max=length))
        return start, stop

    def constant(self, value: Any) -> Any:
        for operation in self.operations:
            if value is None or (operation.mode == "constant" and operation.cval != value):
                return None
            value = operation.constant(value)
        return value

    def start(self, device: Device) -> Evaluate:
        chain = replace(self, operations=device.fuse(self.operations))
        kernels = [operation.start(device) for operation in chain.operations]
        return lambda box, read, run: _Evaluation(chain, kernels, read, run).result(len(kernels), box)


@dataclass(frozen=True)
class _Evaluation:
    chain: Chain
    kernels: Sequence[Kernel]
    read: Read
    run: TileRun

    def result(self, depth: int, box: Box) -> Array:
        """The result of the first `depth` operations on a box within it."""
        if depth == 0:
            return self.read(SOURCE, box)
        operation = self.chain.operations[depth - 1]
        if operation.tile is None:
            return self._apply(depth, box)
        whole = box.covering(operation.tile).scaled(operation.tile).clipped(self.chain.infos[depth].shape)
        values = self.run.device.xp.empty(whole.shape, operation.dtype)
        for tile in whole.tiles(operation.tile):
            values[tile.slices(whole)] = self._apply(depth, tile)
        return values[box.slices(whole)]

    def _apply(self, depth: int, box: Box) -> Array:
        info, operation = self.chain.infos[depth - 1], self.chain.operations[depth - 1]
        given = extent(operation, box, info.shape)

        def padded(get: Callable[[Box], Array]) -> Array:
            return _padded(get, given, info.shape, operation.mode, operation.cval)

        tile = padded(lambda part: self.result(depth - 1, part))
        inputs = {name: padded(lambda part: self.read(name, part)) for name in operation.inputs}  # noqa: B023
        # The place names saved iterations, so it must not depend on how a device fused the chain.
        place = f"{operation.position} {given}"
        context = Context(given.start, info.shape, info.axes, operation.nodata, self.run, place, box)
        self.run.proceed()
        values = self.kernels[depth - 1](tile, inputs, context)
        self.run.check()
        if operation.trims:
            return values
        return values[box.slices(operation.regrid.box(given) if operation.regrid else given)]


def _regridded_reach(operation: Operation, axis: int, spans: Spans, length: int, before: int) -> Spans:
    """Spans that wrap around the result, of `length`, wrap around its input as often."""
    assert operation.regrid
    (first_lap, start), (last_lap, last) = divmod(spans[0], length), divmod(spans[1] - 1, length)
    start, stop = operation.reads(axis, (start, last + 1), before)
    if operation.mode in ("reflect", "mirror"):  # Padding a ragged last cell reaches further back than the halo.
        start = start - (operation.regrid.axes[axis].scale.denominator - 1)
    return first_lap * before + start, last_lap * before + stop


def _padded(get: Callable[[Box], Array], box: Box, shape: Shape, mode: str | None, cval: Any) -> Array:
    """The values in a box that may stick out of the array."""
    inside = box.clipped(shape)
    if inside == box:
        return get(box)
    if mode == "constant":
        values = get(inside)
        padded = module_of(values).full(box.shape, cval, values.dtype)
        padded[inside.slices(box)] = values
        return padded
    axis = next(a for a, n in enumerate(inside.shape) if n != box.shape[a])
    start, stop, length = box.start[axis], box.stop[axis], shape[axis]

    def part(start: int, stop: int) -> Array:
        narrower = Box(replaced(box.start, axis, start), replaced(box.stop, axis, stop))
        return _padded(get, narrower, shape, mode, cval)

    if mode == "wrap" and stop - start < length:
        pieces = part(start % length, length).copy(), part(0, stop % length)  # A task may reuse its buffer.
        return module_of(pieces[0]).concatenate(pieces, axis)
    cells = _folded(np.arange(start, stop), length, mode)
    values = part(int(cells.min()), int(cells.max()) + 1)
    return values.take(beside(values, cells - cells.min()), axis)


def _folded(cells: Integers, length: int, mode: str | None) -> Integers:
    """The cell of the array that stands at each position of its padded axis."""
    if mode == "wrap":
        return cells % length
    if mode == "nearest" or length == 1:
        return cells.clip(0, length - 1)
    period = 2 * length if mode == "reflect" else 2 * length - 2
    cells = cells % period
    return np.where(cells < length, cells, period - cells - (mode == "reflect"))


def _whole_tiles(spans: Spans, length: int, tile: int) -> Spans:
    count = -(-length // tile)
    start, stop = (edge // count * length + edge % count * tile for edge in object_spans(spans, length, tile))
    return start, stop
