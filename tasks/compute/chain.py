"""Evaluates a chain of operations on a box, as if each had been run over the whole array in turn."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tilewright.core.digest import Spans, object_spans
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import SOURCE, Computation, Evaluate, Read
from tilewright.tasks.compute.context import Context, TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.operation import Kernel, Operation, extent
from tilewright.tasks.compute.padding import Padding, boxes, merged

MOST_STEPS = 1000


@runtime_checkable
class FusingDevice(Protocol):
    """A device that has kernels of its own for some operations."""

    def fuse(self, operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
        """Operations with the same result, in the form that is fastest on this device."""


@dataclass(frozen=True)
class Chain(Computation):
    info: ArrayDescription
    operations: tuple[Operation, ...]

    @cached_property
    def infos(self) -> list[ArrayDescription]:
        """The axes and shape that each operation is given, and last the result's."""
        regrids = (operation.regrid for operation in self.operations)
        return list(itertools.accumulate(regrids, ArrayDescription.regridded, initial=self.info))

    @property
    def splittable(self) -> bool:
        return not any(operation.tile for operation in self.operations)

    @cached_property
    def expansion(self) -> float:
        cells = [max(math.prod(info.shape), 1) for info in self.infos]
        inner = (operation.inner * result for operation, result in zip(self.operations, cells[1:], strict=True))
        return max([*cells, *inner]) / cells[-1]

    @property
    def caches_predictions(self) -> bool:
        return any(operation.caches_predictions for operation in self.operations)

    @property
    def runs_ahead(self) -> bool:
        return any(operation.runs_ahead for operation in self.operations)

    @cached_property
    def margin(self) -> Shape:
        on_result_grid = itertools.takewhile(lambda operation: not operation.regrid, reversed(self.operations))
        return tuple(map(sum, zip(*(operation.halo for operation in on_result_grid if operation.trims), strict=True)))

    def padding(self, depth: int, box: Box) -> Padding:
        """The tile that the operation at `depth` is given in order to compute `box`."""
        operation, shape = self.operations[depth], self.infos[depth].shape
        return Padding(extent(operation, box, shape), shape, operation.mode, operation.cval)

    def calls(self, depth: int, box: Box) -> list[Box]:
        """The boxes that the operation at `depth` computes for `box`: itself, or whole tiles if the tiling matters."""
        if (tile := self.operations[depth].tile) is None:
            return [box]
        return list(box.covering(tile).scaled(tile).clipped(self.infos[depth + 1].shape).tiles(tile))

    def wanted(self, count: int, box: Box) -> Iterator[tuple[int, list[Box]]]:
        """For a box of the result of the first `count` operations: each one's depth and what is wanted of it.

        It goes backwards, and stops at the first operation whose tiling matters, which takes its input tile by tile.
        The boxes are disjoint. There are several only where `wrap` has led around the array.
        """
        first = next((depth for depth in range(count) if self.operations[depth].tile), 0)
        wanted = [box]
        for depth in range(count - 1, first, -1):
            yield depth, wanted
            needs = [self.padding(depth, call).intervals for each in wanted for call in self.calls(depth, each)]
            wanted = boxes([merged(list(itertools.chain(*axis))) for axis in zip(*needs, strict=True)])
        yield first, wanted

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self._working_bytes(len(self.operations), box, itemsizes)

    def _working_bytes(self, count: int, box: Box, itemsizes: Mapping[str, int]) -> int:
        most = before = 0
        for depth, wanted in reversed(list(self.wanted(count, box))):
            operation = self.operations[depth]
            calls = [call for each in wanted for call in self.calls(depth, each)]
            call = max(calls, key=lambda call: call.size)
            padding = self.padding(depth, call)
            given = math.prod(padding.read_shape) if _left_unpadded(operation, padding) else padding.box.size
            made = call.size if operation.trims else _result_box(operation, padding.box).size
            tiles = given * (operation.takes.itemsize + sum(itemsizes[name] for name in operation.inputs))
            # Padding copies the tiles. That much is also allowed for a task's temporary arrays, which are unknown.
            peak = tiles + max(tiles, operation.scratch_bytes(given, made)) + made * operation.dtype.itemsize
            if depth and not before:  # The operations before it run for each of its tiles.
                peak = max(peak, self._working_bytes(depth, padding.box.clipped(padding.shape), itemsizes))
            result = sum(each.size for each in wanted) * operation.dtype.itemsize
            most, before = max(most, peak + (before + result if len(calls) > 1 else 0)), result
        return most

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
        chain = replace(self, operations=device.fuse(self.operations)) if isinstance(device, FusingDevice) else self
        kernels = [operation.start(device) for operation in chain.operations]
        return lambda box, read, run: _Evaluation(chain, kernels, read, run).result(len(kernels), box)


@dataclass(frozen=True)
class _Evaluation:
    chain: Chain
    kernels: Sequence[Kernel]
    read: Read
    run: TileRun

    def result(self, count: int, box: Box) -> Array:
        """The result of the first `count` operations on a box within it. Each is applied once to each part."""
        if count == 0:
            return self.read(SOURCE, box)
        levels = list(self.chain.wanted(count, box))[::-1]
        get: Callable[[Box], Array] = functools.partial(self.result, levels[0][0])
        for depth, wanted in levels:
            # A task may change its tile, and reuse the array that it returns. So what is shared or kept is copied.
            if len(wanted) == 1 and self.chain.calls(depth, wanted[0]) == wanted:
                get = _Parts({wanted[0]: self._apply(depth, wanted[0], get, only=True)})
            else:
                get = _Parts({each: self._assembled(depth, each, get) for each in wanted})
        return get(box)

    def _assembled(self, depth: int, box: Box, get: Callable[[Box], Array]) -> Array:
        values = self.run.device.xp.empty(box.shape, self.chain.operations[depth].dtype)
        for call in self.chain.calls(depth, box):
            part = call.overlap(box)
            values[part.slices(box)] = self._apply(depth, call, get, only=False)[part.slices(call)]
        return values

    def _apply(self, depth: int, box: Box, get: Callable[[Box], Array], *, only: bool) -> Array:
        """Calls one operation. `only` says that no other call needs the values that `get` gives."""
        info, operation, padding = self.chain.infos[depth], self.chain.operations[depth], self.chain.padding(depth, box)
        tile, indices = padding.unpadded(get) if _left_unpadded(operation, padding) else (padding.padded(get), None)
        if isinstance(get, _Parts):
            if only:
                get.values.clear()
            else:
                tile = tile.copy()
        inputs = {name: padding.padded(functools.partial(self.read, name)) for name in operation.inputs}
        # The place names saved iterations, so it must not depend on how a device fused the chain.
        place = f"{operation.position} {padding.box}"
        context = Context(padding.box.start, info.shape, info.axes, operation.nodata, self.run, place, box, indices)
        self.run.proceed()
        values = self.kernels[depth](tile, inputs, context)
        self.run.check()
        return values if operation.trims else values[box.slices(_result_box(operation, padding.box))]


@dataclass(frozen=True)
class _Parts:
    """The computed parts of an operation's result. Calling it gives a view of a box within one of them."""

    values: dict[Box, Array]

    def __call__(self, box: Box) -> Array:
        part = next(part for part in self.values if part.overlap(box) == box)
        return self.values[part][box.slices(part)]


def _left_unpadded(operation: Operation, padding: Padding) -> bool:
    return operation.pads_itself and padding.dominates


def _result_box(operation: Operation, given: Box) -> Box:
    """What an operation that does not trim its halo returns."""
    return operation.regrid.box(given) if operation.regrid else given


def _regridded_reach(operation: Operation, axis: int, spans: Spans, length: int, before: int) -> Spans:
    """Spans that wrap around the result, of `length`, wrap around its input as often."""
    assert operation.regrid
    (first_lap, start), (last_lap, last) = divmod(spans[0], length), divmod(spans[1] - 1, length)
    start, stop = operation.reads(axis, (start, last + 1), before)
    if operation.mode in ("reflect", "mirror"):  # Padding a ragged last cell reaches further back than the halo.
        start = start - (operation.regrid.axes[axis].scale.denominator - 1)
    return first_lap * before + start, last_lap * before + stop


def _whole_tiles(spans: Spans, length: int, tile: int) -> Spans:
    count = -(-length // tile)
    start, stop = (edge // count * length + edge % count * tile for edge in object_spans(spans, length, tile))
    return start, stop
