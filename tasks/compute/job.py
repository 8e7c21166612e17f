"""A job and its stages, each of which fills one array or one grid of tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from tilewright.core.digest import Hashes, Integers, Spans, box_sums, stored_object_spans
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import Regrid, in_result_order
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import TableSource
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.checkpoint.consent import DetectedChange
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.compute.computation import Computation

MASK = "--mask"  # The name of a job's mask among its sources.


@dataclass(frozen=True)
class NeededChunks:
    """A box of an array's chunks, which may wrap around its edges."""

    box: Box
    grid: Shape  # The array's chunks along each axis.

    @cached_property
    def numbers(self) -> Integers:
        """The chunks' numbers, in the box's C order."""
        return np.ravel_multi_index(np.ix_(*_ranges(self.box)), self.grid, mode="wrap").ravel()

    def places(self, part: Box) -> Integers:
        """Where the chunks of a box within the array come among the `numbers`."""
        axes = zip(_ranges(part), self.box.start, self.grid, strict=True)
        within = [(indices - start) % length for indices, start, length in axes]
        return np.ravel_multi_index(np.ix_(*within), self.box.shape).ravel()


def _ranges(box: Box) -> list[Integers]:
    return [np.arange(start, stop) for start, stop in zip(box.start, box.stop, strict=True)]


@dataclass(frozen=True)
class Stage:
    """One pass of a job: a computation that reads named inputs, and fills one array or one grid of tables."""

    name: str
    inputs: Mapping[str, Source]  # By name, in the order that numbers them in a digest.
    computation: Computation
    target: Target
    selection: Selection | None = None  # The part of the target that --region and --mask select.
    tile_multiple: Shape | None = None  # If set, tiles are multiples of this shape, whatever the user asked for.
    reordering: Regrid | None = None  # From the axes that --tile lists to the target's, if those are in another order.

    def own_tile(self, tile: Shape | None) -> Shape | None:
        """The shape that --tile has on the target's axes."""
        return self.reordering.map_axes(tile, lambda axis: 1) if tile and self.reordering else tile

    @cached_property
    def input_arrays(self) -> dict[str, Source]:
        """The inputs that are arrays, whose chunks a worker caches. Tables are read as they are needed."""
        return {name: source for name, source in self.inputs.items() if not isinstance(source, TableSource)}

    @property
    def makes_tables(self) -> bool:
        """Whether its target is a grid of tables, and not an array."""
        return isinstance(self.target, TableTarget)

    @property
    def input_bytes(self) -> int:
        """The decoded size of its first input array, or 0 if it reads only tables."""
        first = next((source.layout for source in self.input_arrays.values()), None)
        return math.prod(first.shape) * first.dtype.itemsize if first else 0

    @cached_property
    def divisible_axes(self) -> tuple[int, ...]:
        """The axes along which a smaller box is less work. A new axis is computed whole."""
        from_inputs = {axis for name in self.inputs for axis in self._result_axes(name) if axis is not None}
        return tuple(sorted(from_inputs or range(len(self.target.layout.shape))))

    @property
    def preserves_fill(self) -> bool:
        """Whether absent source chunks are sure to give chunks of fill, which need not be computed."""
        fills = [source.layout.fill_value for source in self.input_arrays.values()]
        result = self.computation.constant_result(fills[0]) if len(fills) == 1 else None
        return result is not None and bool(result.tobytes() == self.target.layout.fill)

    def _result_axes(self, name: str) -> tuple[int | None, ...]:
        """For each axis of an input, the axis of the result that runs along it, or None if all of it is needed."""
        return self.computation.result_axes(name) or tuple(range(len(self.target.layout.shape)))

    def spans(self, name: str, box: Box, step: Shape, source_step: Shape) -> list[Spans]:
        """What each part of a box of the result needs of an input, along each axis of that input.

        The box is cut into parts of the shape `step`. The spans count blocks of the shape `source_step`, such as the
        input's chunks.
        """
        result_shape, input_shape = self.target.layout.shape, self.inputs[name].layout.shape
        spans = []
        for axis, length, block_length in zip(self._result_axes(name), input_shape, source_step, strict=True):
            if axis is None:
                elements = np.array([0]), np.array([length])
            else:
                starts = np.arange(box.start[axis], box.stop[axis], step[axis])
                stops = np.minimum(starts + step[axis], result_shape[axis])
                elements = self.computation.reach(name, axis, (starts, stops))
            spans.append(stored_object_spans(elements, length, block_length))
        return spans

    def object_spans(self, name: str, box: Box) -> list[Spans]:
        """For each stored object of the result in `box`, the stored objects of an input that it depends on."""
        return self.spans(
            name, box, self.target.layout.stored_object_shape, self.inputs[name].layout.stored_object_shape
        )

    def needed_blocks(self, name: str, box: Box, source_step: Shape) -> Box:
        """The blocks of an input, of the shape `source_step`, that `box` needs. Indices outside their grid wrap."""
        spans = self.spans(name, box, box.shape, source_step)
        return Box(tuple(int(start[0]) for start, _ in spans), tuple(int(stop[0]) for _, stop in spans))

    def needed_chunks(self, name: str, box: Box) -> NeededChunks:
        """The chunks of an input that `box` needs."""
        layout = self.inputs[name].layout
        return NeededChunks(self.needed_blocks(name, box, layout.chunks), layout.chunk_grid)

    def digest_terms(self, name: str, hashes: Hashes, spans: list[Spans], box_shape: Shape) -> Hashes:
        """An input's term in the digest of each stored object in a box of the result: its `hashes` summed over `spans`.

        `box_shape` counts stored objects. Any axes that `hashes` has beyond the input's own are kept.
        """
        result_axes = self._result_axes(name)
        sums = in_result_order(box_sums(hashes, spans), result_axes)
        extra_axes = hashes.shape[len(spans) :]
        shape = [length if axis in result_axes else 1 for axis, length in enumerate(box_shape)]
        return np.broadcast_to(sums.reshape(*shape, *extra_axes), (*box_shape, *extra_axes))


def sources_of(stages: Sequence[Stage]) -> dict[str, Source]:
    """The arrays that these stages read and do not make, by name. A mask is among them."""
    sources = {name: source for stage in stages for name, source in stage.inputs.items() if not source.is_intermediate}
    selection = stages[0].selection
    if selection and selection.mask:
        sources[MASK] = selection.mask
    return sources


class JobFile(Protocol):
    """A file that a job writes when it is complete."""

    def edit(self) -> DetectedChange | None:
        """How another program has changed the file since the job wrote it, if one has."""

    def give_up_edit(self, staging: Staging) -> None:
        """Lets the job replace what the file holds now."""


@dataclass(frozen=True)
class Job:
    """An output, and the stages that make it. They run in order."""

    output: Output
    stages: tuple[Stage, ...]
    finish: Callable[[Staging], None] | None = None  # Called once all stages are done, before "complete".
    file: JobFile | None = None  # The file that `finish` writes.
    # The stages of its steps, before any change to the order of the output's axes. Options follow their order.
    unordered_stages: tuple[Stage, ...] = ()
    replaces: "Job | None" = None  # The same job as it began in format 1, if --overwrite replaces that for new code.
