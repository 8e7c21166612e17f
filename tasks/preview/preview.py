"""A preview: steps that are planned as for a run, of whose result one box is computed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_first_few
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.formats.in_memory import is_in_memory, memory_store
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import Location, location_of
from tilewright.storage.stores.memory import MemoryStore
from tilewright.tasks.compute.arrays import Array, DType
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage, inputs_read
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.compute.transposing import Transpose
from tilewright.tasks.planning.array_pairs import ArrayPair, array_pairs
from tilewright.tasks.planning.array_request import named_inputs
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.planning.output_plan import plan_image
from tilewright.tasks.planning.patterns import is_many
from tilewright.tasks.planning.planner import Planner
from tilewright.tasks.preview.evaluation import Evaluator
from tilewright.tasks.steps.step import JobChain, ResolvedStep, Step, StepType, as_step

log = logging.getLogger(__name__)

_OUTPUT = MemoryStore("(preview)")  # The output that is planned. It stays empty.


class Preview:
    """Steps that have been planned for one array. Any box of their result can then be computed."""

    def __init__(self, source: Any, steps: Sequence[Step | StepType], options: RunOptions) -> None:
        """`source` and the inputs among the `options` are locations, or arrays in memory."""
        if is_in_memory(source) and options["chunks"] is None:  # It has no chunks that a tile must align with.
            options = options | {"chunks": options["tile"]}
        inputs = {name: _location(each, f"input {name}") for name, each in named_inputs(options).items()}
        pair = _only_pair(_location(source, "source"), Reading(stored_values=options["stored_values"]))
        self._steps = list(map(as_step, steps))
        if name := next((step.type.name for step in self._steps if step.type.makes_table), None):
            raise RefusedError(f"{name} makes a table, and a preview is an array. Try it with `run` and --region.")
        self._plan, self._unordered_output, self._tile = Planner(steps, options).plan_result(pair, inputs)
        self._resolved = list(self._plan.steps.values())
        self._output = plan_image(pair, self._plan.main, self._unordered_output, None)
        self._has_cut_a_step = False  # Whether one that spans the whole array has been given just a part.
        self.source = self._plan.main

    @property
    def result(self) -> ArrayDescription:
        """The whole array that a run would write."""
        return self._output.array

    @property
    def layout(self) -> Layout:
        """How a run would store it."""
        return self._output.metadata.layout

    @property
    def joins_planes(self) -> bool:
        """Whether a step that is applied to the box alone may find objects or holes that span several planes."""
        return any(step.ends_chain and not _has_flat_tiles(step) for step in self._resolved)

    def compute(self, box: Box, device: Device) -> Array:
        """A box of the result, on the device."""
        if not box.size:
            return device.xp.empty(box.shape, self.result.dtype)
        self._has_cut_a_step = False
        values = self._values(len(self._steps), self._unordered(box), Evaluator(device))
        names = [step.type.name for step, found in zip(self._steps, self._resolved, strict=True) if found.ends_chain]
        for name in dict.fromkeys(names) if self._has_cut_a_step else ():
            log.warning(
                f"{name} spans the whole array, and this preview applied it to the box alone. "
                "A run may differ at what crosses the box's edge, and in how it numbers objects."
            )
        if order := self._output.reordering:
            values = device.xp.ascontiguousarray(Transpose.of(values.dtype, order).apply(values, None))
        return values

    def source_box(self, box: Box) -> Box:
        """The box of the source that lies under a box of the result."""
        regrid, shape = self.result.from_source, self.source.description.shape
        if any(axis.is_mixed for axis in regrid.axes):
            stage = self._stage(0, len(self._steps))
            return stage.needed_blocks(SOURCE, self._unordered(box), (1,) * len(shape)).clipped(shape)
        return regrid.input_box(box, shape)

    def _unordered(self, box: Box) -> Box:
        """A box of the result, on the axes that the steps give, before an image's are put in order."""
        order = self._output.reordering
        return order.input_box(box, self._unordered_output.array.shape) if order else box

    def _operations(self, count: int) -> tuple[Operation, ...]:
        """The operations of the first `count` steps."""
        return self._plan.chain.operations[: sum(len(step.operations) for step in self._resolved[:count])]

    def _description(self, count: int) -> ArrayDescription:
        """The result of the first `count` steps."""
        array = self._resolved[count - 1].result if count else self.source.description
        return replace(array, shape=self._plan.chain.descriptions[len(self._operations(count))].shape)

    def _stage(self, start: int, stop: int) -> Stage:
        """A stage that applies the operations of the steps from `start` to `stop`."""
        given, result = self._description(start), self._description(stop)
        operations = self._operations(stop)[len(self._operations(start)) :]
        source = self._plan.sources[SOURCE] if start == 0 else _stand_in(f"step {start}", given.shape, given.dtype)
        inputs = inputs_read(self._plan.sources, operations) | {SOURCE: source}
        target = Target(_whole_layout(result.shape, result.dtype))
        return Stage("preview", inputs, Chain(given, operations), target)

    def _values(self, count: int, box: Box, evaluator: Evaluator) -> Array:
        """A box of the result of the first `count` steps."""
        start = max((n + 1 for n in range(count) if self._resolved[n].ends_chain), default=0)
        if 0 < start == count:
            return self._on_box_alone(count - 1, box, evaluator)
        stage = self._stage(start, count)
        if start:  # The steps that follow one with stages of its own are given what that makes of their reach.
            shape = stage.inputs[SOURCE].layout.shape
            reach = stage.needed_blocks(SOURCE, box, (1,) * len(shape)).clipped(shape)
            within = self._values(start, reach, evaluator)

            def get(part: Box) -> Array:  # An edge that wraps reads beyond the reach.
                return (
                    within[part.slices(reach)] if part.overlap(reach) == part else self._values(start, part, evaluator)
                )

            evaluator.supply(stage.inputs[SOURCE].store, get)
        return evaluator.box(stage, box)

    def _on_box_alone(self, position: int, box: Box, evaluator: Evaluator) -> Array:
        """A box of the result of a step with stages of its own, which run as if their input were just that box."""
        step, resolved, given = self._steps[position], self._resolved[position], self._description(position)
        operations = self._operations(position + 1)[len(self._operations(position)) :]
        regrid = Chain(given, operations).regrid()
        part = regrid.input_box(box, given.shape)
        # Where the step rescales, the part must begin at a pixel of the result.
        periods = [axis.scale.denominator if (axis := regrid.axis_from(n)) else 1 for n in range(regrid.rank)]
        part = Box(tuple(start - start % period for start, period in zip(part.start, periods, strict=True)), part.stop)
        self._has_cut_a_step |= part.shape != given.shape

        array = replace(given, shape=part.shape, regrid=None)
        if step.type.reads_lengths:
            resolved = step.resolve(replace(self._plan.step_input, array=array))
            pairs = zip(resolved.operations, operations, strict=True)
            operations = tuple(replace(new, position=position, moved_inputs=old.moved_inputs) for new, old in pairs)
        chain = Chain(array, operations)

        held = {SOURCE: self._values(position, part, evaluator), **self._inputs_within(part, operations, evaluator)}
        sources = {name: _stand_in(f"box of {name}", values.shape, values.dtype) for name, values in held.items()}
        for name, source in sources.items():
            evaluator.hold(source.store, held[name])
        shape, dtype = chain.descriptions[-1].shape, resolved.result.dtype
        if position == len(self._steps) - 1:
            layout, tile = replace(self._unordered_output.metadata.layout, shape=shape, shards=None), self._tile
        else:
            layout, tile = _whole_layout(shape, dtype), None
        stages = resolved.stages(JobChain([step.type.name], sources, chain, _OUTPUT, Target(layout), None))
        return evaluator.whole(stages, _OUTPUT, tile)[box.slices(regrid.box(part))]

    def _inputs_within(self, part: Box, operations: Sequence[Operation], evaluator: Evaluator) -> Mapping[str, Array]:
        """The stored values of the further inputs of these operations, where they lie over a part of their tiles."""
        values = {}
        for operation in operations:
            for name in operation.inputs:
                axes = operation.input_axes(name, len(part.shape))
                spans = [(0, 1) if axis is None else (part.start[axis], part.stop[axis]) for axis in axes]
                values[name] = evaluator.read(self._plan.sources[name], Box(*zip(*spans, strict=True)))
        return values


def _has_flat_tiles(step: ResolvedStep) -> bool:
    """Whether a step is given one plane at a time, as a 2-D model is."""
    return any(operation.tile and sum(length > 1 for length in operation.tile) <= 2 for operation in step.operations)


def _stand_in(name: str, shape: Shape, dtype: DType) -> Source:
    """A source whose values the evaluator is given."""
    return Source(MemoryStore(f"({name})"), _whole_layout(shape, dtype))


def _whole_layout(shape: Shape, dtype: DType) -> Layout:
    """The layout of an array that is one chunk."""
    return Layout.plain(shape, dtype, tuple(max(length, 1) for length in shape), bytes(dtype.itemsize))


def _location(array: Any, name: str) -> Location:
    return memory_store(array, name) if is_in_memory(array) else location_of(array)


def _only_pair(source: Location, reading: Reading) -> ArrayPair:
    """The one array that a source stands for."""
    if isinstance(source, list | tuple) or (isinstance(source, str) and is_many([source])):
        raise RefusedError("A preview shows one array, and takes no list or glob. Give one of the sources.")
    first, *others = pairs = array_pairs(source, _OUTPUT, reading=reading)
    if others:
        paths = format_first_few([pair.path for pair in pairs], len(pairs))
        raise RefusedError(f"The source has {len(pairs):,} arrays, and a preview shows one. Add to its path: {paths}.")
    return first
