"""A job and its stages, each of which fills one array or one grid of tables.

A stage's computation says what it reads for a box of its result, and that one function yields both the chunks to load
and the digests that the audit expects. Reach is a box for each tile, so a rotation is tracked as a halo is. A later
stage may read an earlier one's result, and a merge depends on every table of a grid. That is all that labels,
measurements, statistics and pyramids need of the engine.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Hashes, Integers, Spans, stored_object_spans
from tilewright.core.grid import Box, Mask, Shape, count_chunks, mask_to_boxes, replace_axis
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import TableSource
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.checkpoint.consent import DetectedChange
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.compute.computation import SOURCE, Computation
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.compute.reach import only_box, parts_of, sums_in_boxes

MASK = "--mask"  # The name of a job's mask among its sources.
_SLICES_PER_BATCH = 1 << 20  # The most slices of a result whose reaches are worked out at once.


@dataclass(frozen=True)
class NeededChunks:
    """A box of an array's chunks, which may wrap around its edges, less those in gaps that nothing depends on."""

    box: Box
    grid: Shape  # The array's chunks along each axis.
    used: Sequence[Mask] | None = None  # For each axis, the chunks along it that are in no gap. None if all are so.

    @cached_property
    def _kept(self) -> list[Mask]:
        """For each axis, which positions of the box are in no gap."""
        assert self.used
        return [used[indices % len(used)] for used, indices in zip(self.used, _ranges(self.box), strict=True)]

    @cached_property
    def numbers(self) -> Integers:
        """The chunks' numbers, in the box's C order."""
        ranges = _ranges(self.box)
        if self.used:
            ranges = [indices[kept] for indices, kept in zip(ranges, self._kept, strict=True)]
        return np.ravel_multi_index(np.ix_(*ranges), self.grid, mode="wrap").ravel()

    def places(self, part: Box) -> Integers:
        """Where the chunks of a box within the array come among the `numbers`. It is -1 for one in a gap."""
        axes = zip(_ranges(part), self.box.start, self.grid, strict=True)
        within = np.ix_(*[(indices - start) % length for indices, start, length in axes])
        if not self.used:
            return np.ravel_multi_index(within, self.box.shape).ravel()
        places, is_kept = np.array(0), np.array(True)
        for kept, indices in zip(self._kept, within, strict=True):
            places = places * kept.sum() + (kept.cumsum() - 1)[indices]
            is_kept = is_kept & kept[indices]
        return np.where(is_kept, places, -1).ravel()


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
        from_inputs = {axis for name in self.inputs for axis in self.result_axes(name) if axis is not None}
        return tuple(sorted(from_inputs or range(len(self.target.layout.shape))))

    @property
    def preserves_fill(self) -> bool:
        """Whether absent source chunks are sure to give chunks of fill, which need not be computed."""
        fills = [source.layout.fill_value for source in self.input_arrays.values()]
        result = self.computation.constant_result(fills[0]) if len(fills) == 1 else None
        return result is not None and bool(result.tobytes() == self.target.layout.fill)

    def working_bytes(self, box: Box) -> int:
        """An estimate of the most memory that evaluating a box takes."""
        itemsizes = {name: source.layout.dtype.itemsize for name, source in self.input_arrays.items()}
        return self.computation.working_bytes(box, itemsizes)

    def result_axes(self, name: str) -> tuple[int | None, ...]:
        """For each axis of an input, the axis of the result that runs along it, or None if none does."""
        return self.computation.result_axes(name) or tuple(range(len(self.target.layout.shape)))

    def spans(self, name: str, box: Box, step: Shape, source_step: Shape) -> list[Spans]:
        """What each part of a box of the result needs of an input, along each axis of that input.

        The box is cut into parts of the shape `step`. The spans count blocks of the shape `source_step`, such as the
        input's chunks. They are in arrays that broadcast to the grid of the parts.
        """
        input_shape = self.inputs[name].layout.shape
        elements = self.computation.reach_boxes(name, parts_of(box, step, self.target.layout.shape), input_shape)
        return list(map(stored_object_spans, elements, input_shape, source_step))

    def digest_step(self, name: str) -> Shape:
        """The shape of the parts of the result whose reaches into an input make up a stored object's digest.

        A shard is computed tile by tile. If its reach holds what no tile reads, those of its chunks count instead.
        """
        layout = self.target.layout
        return layout.chunks if self.computation.has_irregular_reach(name) else layout.stored_object_shape

    def object_spans(self, name: str, box: Box) -> list[Spans]:
        """The stored objects of an input that the result's in `box` depend on, as `digest_terms` takes them."""
        return self.spans(name, box, self.digest_step(name), self.inputs[name].layout.stored_object_shape)

    def needed_blocks(self, name: str, box: Box, source_step: Shape) -> Box:
        """The blocks of an input, of the shape `source_step`, that `box` needs. Indices outside their grid wrap."""
        return only_box(self.spans(name, box, box.shape, source_step))

    def needed_chunks(self, name: str, box: Box) -> NeededChunks:
        """The chunks of an input that `box` needs."""
        layout = self.inputs[name].layout
        return NeededChunks(self.needed_blocks(name, box, layout.chunks), layout.chunk_grid, self.used_chunks.get(name))

    @cached_property
    def used_chunks(self) -> dict[str, list[Mask]]:
        """For each input whose reach has gaps, the chunks along each of its axes that the result depends on."""
        if not self.computation.skips_elements or not self.target.layout.total:
            return {}
        names = (name for name in self.input_arrays if not self.computation.has_irregular_reach(name))
        return {name: [self._used_along(name, axis) for axis in range(len(self.result_axes(name)))] for name in names}

    def _used_along(self, name: str, axis: int) -> Mask:
        """The chunks along one axis of an input that some element of the result depends on."""
        layout, shape, follower = self.inputs[name].layout, self.target.layout.shape, self.result_axes(name)[axis]
        count = layout.chunk_grid[axis]
        if follower is None:
            return np.ones(count, bool)
        changes = np.zeros(2 * count + 1, np.int64)  # Two laps, for spans that wrap around.
        for batch in Box.whole(shape).tiles(replace_axis(shape, follower, _SLICES_PER_BATCH)):
            spans = self.spans(name, batch, replace_axis(shape, follower, 1), layout.chunks)[axis]
            start, stop = (edges.ravel() for edges in np.broadcast_arrays(*spans))
            np.add.at(changes, start % count, 1)
            np.add.at(changes, start % count + stop - start, -1)
        return np.asarray((changes.cumsum()[:-1] > 0).reshape(2, count).any(axis=0))

    def clear_unused(self, name: str, values: NDArray[Any]) -> None:
        """Of a value for each stored object of an input, in its grid, sets to 0 those in the gaps of the reach."""
        for axis, used in enumerate(self.used_chunks.get(name, ())):
            starts = np.arange(0, len(used), self.inputs[name].layout.chunks_per_object[axis])
            np.moveaxis(values, axis, 0)[~np.logical_or.reduceat(used, starts)] = 0

    def objects_read(self, name: str, wanted: Mask) -> Mask:
        """The stored objects of an input that these of the result depend on. Both masks are by number."""
        layout, source = self.target.layout, self.inputs[name].layout
        is_read = np.zeros(source.grid, bool)
        for objects in mask_to_boxes(wanted.reshape(layout.grid), Box.whole(layout.grid)):
            box = objects.scaled(layout.stored_object_shape).clipped(layout.shape)
            ranges = _ranges(self.needed_blocks(name, box, source.stored_object_shape))
            is_read[np.ix_(*(indices % count for indices, count in zip(ranges, source.grid, strict=True)))] = True
        self.clear_unused(name, is_read)
        return is_read.ravel()

    def digest_terms(self, name: str, hashes: Hashes, spans: list[Spans], box_shape: Shape) -> Hashes:
        """An input's term in the digest of each stored object in a box of the result: its `hashes` summed over `spans`.

        `box_shape` counts stored objects. Any axes that `hashes` has beyond the input's own are kept.
        """
        sums = sums_in_boxes(hashes, spans, len(box_shape))
        for axis, parts in enumerate(count_chunks(self.target.layout.stored_object_shape, self.digest_step(name))):
            if parts > 1:
                sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], parts), axis)
        return np.broadcast_to(sums, (*box_shape, *hashes.shape[len(spans) :]))


def inputs_read(inputs: Mapping[str, Source], operations: Sequence[Operation]) -> dict[str, Source]:
    """Of a chain's inputs, the main one and those that these of its operations take, in the same order."""
    names = {SOURCE}.union(*(operation.inputs for operation in operations))
    return {name: source for name, source in inputs.items() if name in names}


def selection_of(stages: Sequence[Stage]) -> Selection | None:
    """What --region and --mask select of the first of these stages that they apply to."""
    return next((stage.selection for stage in stages if stage.selection), None)


def sources_of(stages: Sequence[Stage]) -> dict[str, Source]:
    """The arrays that these stages read and do not make, by name. A mask is among them."""
    sources = {name: source for stage in stages for name, source in stage.inputs.items() if not source.is_intermediate}
    selection = selection_of(stages)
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
    finish: Callable[[Staging, InterruptCheck], None] | None = None  # Called after the stages, before "complete".
    file: JobFile | None = None  # The file that `finish` writes.
    # The stages before they are split into passes or their axes reordered. Remedies name options in their order.
    step_stages: tuple[Stage, ...] = ()
    halo_check_stage: Stage | None = None  # One stage with all its tasks, to check their halos on. None is the first.
    # The same job as it began, in format 1 or as a trial, if --overwrite replaces that for new code.
    replaces: "Job | None" = None
