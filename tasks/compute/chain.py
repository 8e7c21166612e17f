"""Evaluates a chain of operations on a box, as if each had been run over the whole array in turn.

It works backwards from the box, and pads at the array's edge before each step.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from tilewright.core.digest import Spans, stored_object_spans
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import Regrid, in_result_order
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import SOURCE, Computation, Evaluate, Read
from tilewright.tasks.compute.context import Context, TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.operation import Kernel, Operation, Remapping, input_box
from tilewright.tasks.compute.padding import Padding, box_product, merge_intervals
from tilewright.tasks.compute.reach import whole_axis, without_wrapping

MAX_STEPS = 1000  # In one job.


@runtime_checkable
class FusingDevice(Protocol):
    """A device that has kernels of its own for some operations."""

    def fuse(self, operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
        """Operations with the same result, in the form that is fastest on this device."""


@dataclass(frozen=True)
class Chain(Computation):
    """Operations that are applied to a source one after another.

    An operation's depth is its index in `operations`. What a box of the result needs is worked out backwards from the
    last operation, and the array's edge is padded anew before each one.
    """

    source_description: ArrayDescription
    operations: tuple[Operation, ...]

    @cached_property
    def descriptions(self) -> list[ArrayDescription]:
        """The axes and shape of each operation's input, followed by those of the result."""
        regrids = (operation.regrid for operation in self.operations)
        return list(itertools.accumulate(regrids, ArrayDescription.regridded, initial=self.source_description))

    @property
    def splittable(self) -> bool:
        return not any(operation.tile for operation in self.operations)

    @cached_property
    def expansion(self) -> float:
        sizes = [max(math.prod(array.shape), 1) for array in self.descriptions]
        most = size = 1.0  # For each element of the result.
        for depth, operation in reversed(list(enumerate(self.operations))):
            most = max(most, operation.expansion * size)
            size *= operation.density if isinstance(operation, Remapping) else sizes[depth] / sizes[depth + 1]
            most = max(most, size)
        return most

    @property
    def caches_predictions(self) -> bool:
        return any(operation.caches_predictions for operation in self.operations)

    @property
    def runs_ahead(self) -> bool:
        return any(operation.runs_ahead for operation in self.operations)

    @cached_property
    def total_halo(self) -> Shape:
        total: Shape = ()
        for operation in self.operations:
            if regrid := operation.regrid:  # On another grid the halos so far have other lengths.
                total = regrid.map_axes(total, lambda axis: 0) if total and regrid.only_permutes else ()
            elif operation.trims_halo:
                total = tuple(map(sum, zip(total or (0,) * len(operation.halo), operation.halo, strict=True)))
        return total

    def input_tile(self, depth: int, box: Box) -> Padding:
        """The tile that the operation at `depth` is given in order to compute `box`, and how it is padded."""
        operation, shape = self.operations[depth], self.descriptions[depth].shape
        return Padding(input_box(operation, box, shape), shape, operation.mode, operation.cval)

    def call_boxes(self, depth: int, box: Box) -> list[Box]:
        """The boxes that the operation at `depth` computes for `box`: itself, or whole tiles if the tiling matters."""
        tile = self.operations[depth].tile
        if tile is None:
            return [box]
        return list(box.covering(tile).scaled(tile).clipped(self.descriptions[depth + 1].shape).tiles(tile))

    def needed_boxes(self, count: int, box: Box) -> list[tuple[int, list[Box]]]:
        """What a box of the result of the first `count` operations needs: each one's depth, and boxes of its result.

        The list begins at the first operation whose tiling matters, if there is one, since that takes its input tile
        by tile. An operation's boxes are disjoint. There are several only where `wrap` has led around the array.
        """
        first = next((depth for depth in range(count) if self.operations[depth].tile), 0)
        boxes = [box]
        backwards = [(count - 1, boxes)]
        for depth in range(count - 1, first, -1):
            reads = [self.input_tile(depth, call).intervals for part in boxes for call in self.call_boxes(depth, part)]
            reads_by_axis = zip(*reads, strict=True)
            boxes = box_product([merge_intervals(list(itertools.chain(*axis))) for axis in reads_by_axis])
            backwards.append((depth - 1, boxes))
        return backwards[::-1]

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self._working_bytes(len(self.operations), box, itemsizes)

    def _working_bytes(self, count: int, box: Box, itemsizes: Mapping[str, int]) -> int:
        """The most memory that the first `count` operations take for a box of their result."""
        highest_peak = previous_result_bytes = 0
        for depth, boxes in self.needed_boxes(count, box):
            operation = self.operations[depth]
            calls = [call for part in boxes for call in self.call_boxes(depth, part)]
            largest_call = max(calls, key=lambda call: call.size)
            padding = self.input_tile(depth, largest_call)
            input_size = math.prod(padding.read_shape) if _left_unpadded(operation, padding) else padding.box.size
            output_size = largest_call.size if operation.trims_halo else _untrimmed_box(operation, padding.box).size
            input_bytes = input_size * (
                operation.input_dtype.itemsize + sum(itemsizes[name] for name in operation.inputs)
            )
            # Padding copies the tiles. That much is also allowed for a task's temporary arrays, which are unknown.
            temporary_bytes = max(input_bytes, operation.scratch_bytes(input_size, output_size))
            peak = input_bytes + temporary_bytes + output_size * operation.dtype.itemsize
            if depth and not previous_result_bytes:  # The operations before it run for each of its tiles.
                peak = max(peak, self._working_bytes(depth, padding.box.clipped(padding.shape), itemsizes))
            result_bytes = sum(part.size for part in boxes) * operation.dtype.itemsize
            if len(calls) > 1:  # Its whole input and its whole result are held throughout the calls.
                peak += previous_result_bytes + result_bytes
            highest_peak = max(highest_peak, peak)
            previous_result_bytes = result_bytes
        return highest_peak

    def _uses(self, name: str) -> list[int]:
        """The depths of the operations that decide what is read of the named input.

        The reach of the first that takes it holds those of the later ones, unless a `Remapping` lies between.
        """
        if name == SOURCE:
            return [0]
        depths = [depth for depth, operation in enumerate(self.operations) if name in operation.inputs]
        is_remapped = any(isinstance(each, Remapping) for each in self.operations[depths[0] : depths[-1]])
        return depths if is_remapped else depths[:1]

    def regrid(self, first: int = 0) -> Regrid:
        """How the result's axes relate to those of the array that the operation at depth `first` is given."""
        combined = Regrid.identity(len(self.descriptions[first].shape))
        for operation in self.operations[first:]:
            combined = combined.then(operation.regrid)
        return combined

    def result_axes(self, name: str) -> tuple[int | None, ...] | None:
        if not any(operation.regrid or operation.moved_inputs for operation in self.operations):
            return None
        first = self._uses(name)[0]
        places = self.regrid(first).result_axes
        if name == SOURCE:
            return places
        axes = self.operations[first].input_axes(name, len(places))
        return tuple(None if axis is None else places[axis] for axis in axes)

    def reach_boxes(self, name: str, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        uses, reaches = self._uses(name), []
        for depth in reversed(range(uses[0], len(self.operations))):
            boxes = self._input_boxes(depth, boxes)
            if depth in uses and name != SOURCE:
                axes = self.operations[depth].input_axes(name, len(boxes))
                reaches.append([whole_axis(1) if axis is None else boxes[axis] for axis in axes])
        if name == SOURCE:
            return list(boxes)
        return [
            functools.reduce(lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])), along_axis)
            for along_axis in zip(*reaches, strict=True)
        ]

    def _input_boxes(self, depth: int, boxes: Sequence[Spans]) -> list[Spans]:
        """For boxes of the result of the operation at `depth`, the boxes of its input that they depend on."""
        operation, shape = self.operations[depth], self.descriptions[depth].shape
        result_shape = self.descriptions[depth + 1].shape
        if isinstance(operation, Remapping):
            return operation.input_boxes(list(map(without_wrapping, boxes, result_shape)), shape)
        reach = list(map(whole_axis, shape))
        origins = [axis.origin for axis in operation.regrid.axes] if operation.regrid else range(len(shape))
        for axis, (origin, (start, stop), length) in enumerate(zip(origins, boxes, result_shape, strict=True)):
            if origin is None:
                continue
            if operation.tile:
                start, stop = _whole_tiles((start, stop), length, operation.tile[axis])
            # A span that wraps around the array is left sticking out of it. Any other is clipped.
            wraps = (start < 0) | (stop > length) | (operation.mode == "wrap")
            if operation.regrid:
                start, stop = _regridded_reach(operation, axis, (start, stop), length, shape[origin])
            else:
                start, stop = start - operation.halo[axis], stop + operation.halo[axis]
            clipped = np.maximum(start, 0), np.minimum(stop, shape[origin])  # `clip` is slow for small arrays.
            reach[origin] = np.where(wraps, start, clipped[0]), np.where(wraps, stop, clipped[1])
        return reach

    def has_irregular_reach(self, name: str) -> bool:
        uses = self._uses(name)
        regrids = (operation.regrid for operation in self.operations[uses[0] :] if operation.regrid)
        return len(uses) > 1 or any(axis.is_mixed for regrid in regrids for axis in regrid.axes)

    @property
    def skips_elements(self) -> bool:
        remappings = (operation for operation in self.operations if isinstance(operation, Remapping))
        return any(abs(axis.scale) < 1 for operation in remappings for axis in operation.regrid.axes)

    def constant_result(self, value: Any) -> Any:
        for operation in self.operations:
            if value is None or (operation.mode == "constant" and operation.cval != value):
                return None
            value = operation.constant_result(value)
        return value

    def start(self, device: Device) -> Evaluate:
        chain, kernels = self._kernels(device)
        return lambda box, read, run: _Evaluation(chain, kernels, read, run).result(len(kernels), box)

    def start_last_call(self, device: Device) -> Evaluate:
        """Like `start`, but gives what one call of the last operation returns for a box, which need be no array."""
        chain, kernels = self._kernels(device)
        return lambda box, read, run: _Evaluation(chain, kernels, read, run).last_call(box)

    def _kernels(self, device: Device) -> tuple["Chain", list[Kernel]]:
        """The chain as a device runs it, and the kernel of each of its operations."""
        chain = replace(self, operations=device.fuse(self.operations)) if isinstance(device, FusingDevice) else self
        return chain, [operation.start(device) for operation in chain.operations]


@dataclass(frozen=True)
class ChainTables(Computation):
    """The base of a computation that makes a table from each tile of a chain's result.

    Its grid of tiles has the result's axes.
    """

    chain: Chain
    grows: ClassVar[bool] = False  # No table depends on the array's shape beyond its reach, so growth spares most.
    is_slow: ClassVar[bool] = False  # A tile takes so long that each is a unit, and is recorded by itself.

    @property
    def tile(self) -> Shape:
        """The part of the chain's result that one table is made from, without its halo."""
        raise NotImplementedError

    @property
    def operations(self) -> tuple[Operation, ...]:
        """The chain's operations."""
        return self.chain.operations

    @property
    def splittable(self) -> bool:
        return False

    @property
    def caches_predictions(self) -> bool:
        return self.chain.caches_predictions

    @property
    def skips_elements(self) -> bool:
        return self.chain.skips_elements

    def result_axes(self, name: str) -> tuple[int | None, ...] | None:
        return self.chain.result_axes(name)

    def has_irregular_reach(self, name: str) -> bool:
        return self.chain.has_irregular_reach(name)


def chain_of(computation: Computation) -> Chain | None:
    """The chain that a computation is, or makes tables from. None for any other."""
    if isinstance(computation, ChainTables):
        return computation.chain
    return computation if isinstance(computation, Chain) else None


@dataclass(frozen=True)
class _Evaluation:
    """Runs a chain's kernels for one tile. Throughout, `get` gives a box of the input of the operation at hand."""

    chain: Chain
    kernels: Sequence[Kernel]  # One for each operation.
    read: Read
    run: TileRun

    def result(self, count: int, box: Box) -> Array:
        """The result of the first `count` operations on a box within it. Each is applied once to each part."""
        if count == 0:
            return self.read(SOURCE, box)
        needed = self.chain.needed_boxes(count, box)
        first_depth = needed[0][0]
        get: Callable[[Box], Array] = functools.partial(self.result, first_depth)
        for depth, boxes in needed:
            # A task may change its tile, and reuse the array that it returns. So what is shared or kept is copied.
            if len(boxes) == 1 and self.chain.call_boxes(depth, boxes[0]) == boxes:
                get = _Parts({boxes[0]: self._apply(depth, boxes[0], get, sole_call=True)})
            else:
                get = _Parts({part: self._assembled(depth, part, get) for part in boxes})
        return get(box)

    def last_call(self, box: Box) -> Any:
        """What the last operation returns when it is called once, for this box."""
        depth = len(self.kernels) - 1
        return self._apply(depth, box, functools.partial(self.result, depth), sole_call=True)

    def _assembled(self, depth: int, box: Box, get: Callable[[Box], Array]) -> Array:
        """A box of one operation's result, copied together from as many calls as it takes."""
        values = self.run.device.xp.empty(box.shape, self.chain.operations[depth].dtype)
        for call in self.chain.call_boxes(depth, box):
            part = call.overlap(box)
            values[part.slices(box)] = self._apply(depth, call, get, sole_call=False)[part.slices(call)]
        return values

    def _input(self, operation: Operation, name: str, padding: Padding) -> Array:
        """The tile of a further input. It has a length of 1 along the axes that the input does not run along."""
        axes = operation.moved_inputs.get(name)
        if not axes:
            return padding.padded(lambda box: operation.decode_input(name, self.read(name, box)))

        def get(box: Box) -> Array:
            spans = [(0, 1) if axis is None else (box.start[axis], box.stop[axis]) for axis in axes]
            stored = in_result_order(self.read(name, Box(*zip(*spans, strict=True))), axes)
            return operation.decode_input(name, self.run.device.xp.ascontiguousarray(stored).reshape(box.shape))

        def along_own_axes(values: Shape, otherwise: int) -> Shape:
            return tuple(value if axis in axes else otherwise for axis, value in enumerate(values))

        box = Box(along_own_axes(padding.box.start, 0), along_own_axes(padding.box.stop, 1))
        return replace(padding, box=box, shape=along_own_axes(padding.shape, 1)).padded(get)

    def _apply(self, depth: int, box: Box, get: Callable[[Box], Array], *, sole_call: bool) -> Array:
        """Calls one operation. `sole_call` says that no other call needs the values that `get` gives."""
        operation = self.chain.operations[depth]
        padding = self.chain.input_tile(depth, box)
        if _left_unpadded(operation, padding):
            tile, pad_indices = padding.unpadded(get)
        else:
            tile, pad_indices = padding.padded(get), None
        if isinstance(get, _Parts):
            if sole_call:
                get.values.clear()  # Lets go of the last operation's result before this one runs.
            else:
                tile = tile.copy()
        inputs = {name: self._input(operation, name, padding) for name in operation.inputs}
        array = self.chain.descriptions[depth]
        context = Context(
            origin=padding.box.start,
            shape=array.shape,
            axes=array.axes,
            nodata=operation.nodata,
            _run=self.run,
            # This names saved iterations, so it must not depend on how a device fused the chain.
            _state_key=f"{operation.position} {padding.box}",
            _result_box=box,
            _pad_indices=pad_indices,
        )
        self.run.check_cancelled()
        values = self.kernels[depth](tile, inputs, context)
        self.run.raise_if_cut_short()
        return values if operation.trims_halo else values[box.slices(_untrimmed_box(operation, padding.box))]


@dataclass(frozen=True)
class _Parts:
    """The computed parts of an operation's result. Calling it gives a view of a box within one of them."""

    values: dict[Box, Array]

    def __call__(self, box: Box) -> Array:
        part = next(part for part in self.values if part.overlap(box) == box)
        return self.values[part][box.slices(part)]


def _left_unpadded(operation: Operation, padding: Padding) -> bool:
    """Whether the operation is given its tile unpadded, which spares memory where most of it would be padding."""
    return operation.pads_itself and padding.is_mostly_padding


def _untrimmed_box(operation: Operation, tile: Box) -> Box:
    """The box that an operation which does not trim its halo returns for this tile."""
    return operation.regrid.box(tile) if operation.regrid else tile


def _regridded_reach(operation: Operation, axis: int, spans: Spans, result_length: int, input_length: int) -> Spans:
    """The spans of its input that an operation with a regrid needs for these spans of its result.

    Spans that wrap around the result wrap around the input as often.
    """
    assert operation.regrid
    first_lap, start = divmod(spans[0], result_length)
    last_lap, last = divmod(spans[1] - 1, result_length)
    start, stop = operation.input_spans(axis, (start, last + 1), input_length)
    if operation.mode in ("reflect", "mirror"):  # Padding a ragged last element reaches further back than the halo.
        start = start - (operation.regrid.axes[axis].scale.denominator - 1)
    return first_lap * input_length + start, last_lap * input_length + stop


def _whole_tiles(spans: Spans, length: int, tile: int) -> Spans:
    """Widens spans to the edges of the tiles that they touch, on an axis that they may wrap around."""
    tiles = -(-length // tile)
    start, stop = (edge // tiles * length + edge % tiles * tile for edge in stored_object_spans(spans, length, tile))
    return start, stop
