"""Labels a whole array in three stages: find each block's components, number them all, and write those numbers.

SciPy numbers components in the order of their first elements, and so does this.

A block is one chunk, or several with up to 2**24 pixels. Any steps before `label` store the foreground in the
checkpoint, since it is read twice. After an edit, only the chunks whose source or numbers changed are written again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.digest import Integers, Spans
from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.grid import Box, Index, Shape, ravel, replace_axis
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.arrays.target import Target
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import TABLES, BlockComputation, Blocks, GlobalComputation, table_stage
from tilewright.tasks.analysis.label.components import Components, Labeller, foreground
from tilewright.tasks.analysis.label.mask_labelling import Neighbourhood, Plane
from tilewright.tasks.compute.arrays import Array, DType, integer_range
from tilewright.tasks.compute.computation import SOURCE, Computation, Evaluate, Read
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block

_MAX_AXES = 8  # The most axes that are longer than one element. A structuring element has 3 to that power.
SOURCE_CHANGED = "The source changed between two passes over it."


@dataclass(frozen=True)
class LabelParameters:
    """The checked parameters of `label`."""

    neighbourhood: Neighbourhood
    min_size: int
    dtype: DType


def require_few_axes(shape: Shape, prefix: str = "") -> None:
    """Refuses an array with too many axes for its components to be found. The message begins with `prefix`."""
    long_axes = sum(length > 1 for length in shape)
    if long_axes > _MAX_AXES:
        raise RefusedError(
            f"{prefix}the array has {long_axes} axes longer than one pixel, and the limit is {_MAX_AXES}."
        )


def label_stages(
    parameters: LabelParameters,
    source: Source,
    nodata: float | None,
    output: Store,
    target: Target,
    selection: Selection | None,
) -> list[Stage]:
    """The three stages that label the elements of `source` that are neither zero nor `nodata`."""
    shape = target.layout.shape
    require_few_axes(shape, "label: ")
    blocks = Blocks(shape, choose_block(target.layout))
    labeller = Labeller(blocks, parameters.neighbourhood, parameters.min_size, nodata)
    find = table_stage("find components", {SOURCE: source}, _FindComponents(blocks, labeller), blocks.grid)
    numbering = _NumberComponents(blocks.grid, labeller, parameters.dtype)
    number = table_stage("number components", {TABLES: find.target.source(output)}, numbering, blocks.grid)
    inputs = {SOURCE: source, TABLES: number.target.source(output)}
    writing = _WriteLabels(labeller, parameters.dtype)
    write = Stage("label", inputs, writing, target, selection, tile_multiple=blocks.block)
    return [find, number, write]


@dataclass(frozen=True)
class _FindComponents(BlockComputation):
    """The first stage. It makes the table of each block's components."""

    labeller: Labeller

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        return self.labeller.extent_spans(axis, spans)

    def constant_result(self, value: Any) -> Any:
        return None if foreground(np.asarray(value), self.labeller.nodata) else np.uint8(0)

    def table(self, index: Index, read: Read) -> Table:
        components = self.labeller.find(read(SOURCE, self.labeller.extent(index)), index)
        return components.table if components else {}


class BorderObjects(NamedTuple):
    """The objects that the border components of all blocks make up. The components are listed block by block."""

    block_offsets: list[int]  # Where each block's components begin in that list, and lastly where it ends.
    component_objects: Integers  # The index of each component's object.
    first: Integers  # The flat index of each object's first element.
    size: Integers  # Each object's size.


class _NumberRuns(NamedTuple):
    """Runs of objects with consecutive numbers."""

    first: Integers  # The flat index of each run's first element.
    length: Integers  # The number of objects in each run.


@dataclass(frozen=True)
class _NumberComponents(GlobalComputation):
    """The second stage. It joins border components into objects, and gives every object its final number.

    Each block's table gets the number of each border component, in "border", and the first number of each run, in
    "runs". The stage holds all the border components, but the runs of only one slab of blocks at a time.
    """

    labeller: Labeller
    dtype: DType

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: self._tables(read)

    def _tables(self, read: Read) -> Iterator[Table]:
        blocks = self.labeller.blocks
        border = join_borders(blocks, read(TABLES, Box.whole(self.grid)))
        # The border objects that are large enough, in the order of their first elements. The others keep the number 0.
        kept = np.flatnonzero(border.size >= self.labeller.min_size)
        kept = kept[np.argsort(border.first[kept])]
        kept_first = border.first[kept]
        numbers = np.zeros(len(border.size), self.dtype)
        total = 0  # The objects that have been numbered.
        for slab in self._slabs():
            block_runs = [
                _NumberRuns(table["run first"], table["run length"]) if table else None for table in read(TABLES, slab)
            ]
            # Each border object that begins in this slab is numbered here, as a run of one.
            elements = slab.scaled(blocks.block).clipped(blocks.shape)
            slab_start = ravel(elements.start, blocks.shape)
            low, high = np.searchsorted(kept_first, (slab_start, slab_start + elements.size))
            border_runs = _NumberRuns(kept_first[low:high], np.ones(high - low, np.int64))
            groups = [border_runs, *(runs for runs in block_runs if runs is not None)]
            group_numbers = iter(_first_numbers(groups, total + 1))
            total += sum(int(runs.length.sum()) for runs in groups)
            if total > integer_range(self.dtype)[1]:
                raise FailedError(f"There are more objects than {self.dtype} can number. Give label a wider dtype.")
            numbers[kept[low:high]] = next(group_numbers)
            for block, runs in enumerate(block_runs, ravel(slab.start, self.grid)):
                if runs is None:
                    yield {}
                    continue
                components = slice(border.block_offsets[block], border.block_offsets[block + 1])
                border_numbers = numbers[border.component_objects[components]]
                yield {"border": border_numbers, "runs": next(group_numbers).astype(self.dtype)}

    def _slabs(self) -> Iterator[Box]:
        """Boxes of blocks whose elements follow each other in C order."""
        block = self.labeller.blocks.block
        # A slab is one block thick along every axis up to the first that a block extends along, and spans the rest.
        thin_axes = 1 + next((axis for axis, length in enumerate(block) if length > 1), len(block) - 1)
        return Box.whole(self.grid).tiles((1,) * thin_axes + self.grid[thin_axes:])


def join_borders(blocks: Blocks, tables: Iterable[Table]) -> BorderObjects:
    """Joins the border components of all blocks wherever two share an anchor in the plane between their blocks."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    empty = np.zeros(0, np.int64)
    offsets = [0]
    firsts, sizes = [empty], [empty]
    links = [np.zeros((2, 0), np.int64)]  # Pairs of components that are one object.
    upper_faces: dict[tuple[Index, int], Integers] = {}  # By the later block that shares each, and its axis.
    for index, table in zip(Box.whole(blocks.grid).indices(), tables, strict=True):
        offset = offsets[-1]
        for axis in range(len(index)):
            lower_face = table.get(Plane(axis, upper=False).name, empty)
            neighbour_face = upper_faces.pop((index, axis), empty)
            if len(lower_face) != len(neighbour_face):
                raise FailedError(SOURCE_CHANGED)
            if len(lower_face):
                links.append(np.stack([neighbour_face, lower_face.astype(np.int64) + offset]))
            upper_face = table.get(Plane(axis, upper=True).name, empty)
            if len(upper_face):
                next_block = replace_axis(index, axis, index[axis] + 1)
                upper_faces[next_block, axis] = upper_face.astype(np.int64) + offset
        if table:
            firsts.append(table["first"])
            sizes.append(table["size"])
        offsets.append(offset + len(table.get("first", ())))

    component_count = offsets[-1]
    pairs = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(pairs.shape[1], bool), pairs), shape=(max(component_count, 1),) * 2)
    component_objects = connected_components(graph, directed=False)[1][:component_count]
    object_count = int(component_objects.max(initial=-1)) + 1
    first = np.full(object_count, math.prod(blocks.shape))
    np.minimum.at(first, component_objects, np.concatenate(firsts))
    size = np.zeros(object_count, np.int64)
    np.add.at(size, component_objects, np.concatenate(sizes))
    return BorderObjects(offsets, component_objects, first, size)


def _first_numbers(groups: list[_NumberRuns], start: int) -> list[Integers]:
    """The first number of each run of each group, when all are numbered from `start` by their first elements."""
    firsts = np.concatenate([runs.first for runs in groups])
    lengths = np.concatenate([runs.length for runs in groups])
    order = np.argsort(firsts)
    numbers = np.zeros(len(firsts), np.int64)
    numbers[order] = start + np.cumsum(lengths[order]) - lengths[order]
    group_ends = np.cumsum([len(runs.first) for runs in groups])
    return np.split(numbers, group_ends[:-1])


@dataclass(frozen=True)
class PaintComponents(Computation):
    """The base of a last stage, which finds each block's components again and paints them as its table says.

    That costs less than storing them would.
    """

    labeller: Labeller

    @property
    def splittable(self) -> bool:
        return False

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        blocks = self.labeller.blocks.covering(axis, spans)
        return blocks if name == TABLES else self.labeller.extent_spans(axis, blocks)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self.labeller.blocks.working_bytes(itemsizes.values())


@dataclass(frozen=True)
class _WriteLabels(PaintComponents):
    """The third stage. It writes each component's final number."""

    dtype: DType

    def constant_result(self, value: Any) -> Any:
        return None if foreground(np.asarray(value), self.labeller.nodata) else self.dtype.type(0)

    def start(self, device: Device) -> Evaluate:
        return self._labels

    def _labels(self, box: Box, read: Read, run: TileRun) -> Array:
        blocks = self.labeller.blocks
        covering = box.covering(blocks.block)
        labels = run.device.xp.zeros(box.shape, self.dtype)
        for index, table in zip(covering.indices(), read(TABLES, covering), strict=True):
            components = self.labeller.find(read(SOURCE, self.labeller.extent(index)), index)
            # The table must have a number for each border component and each run that is there now.
            counts = [len(components.border), len(components.table["run length"])] if components else []
            if counts != [len(column) for column in table.values()]:
                raise FailedError(SOURCE_CHANGED)
            if components:
                core = blocks.box(index)
                part = core.overlap(box)
                labels[part.slices(box)] = components.paint(self._final_numbers(components, table), part.slices(core))
        return labels

    def _final_numbers(self, components: Components, table: Table) -> Integers:
        """The final number for each of a block's labels, from the second stage's table. A dropped component gets 0."""
        numbers = np.zeros(components.count + 1, self.dtype)
        numbers[components.border] = table["border"]
        # Throughout a run, a component's number differs by the same amount from its place among the inner ones.
        lengths = components.table["run length"]
        shifts = table["runs"].astype(np.int64) - (np.cumsum(lengths) - lengths)
        numbers[components.inner] = np.repeat(shifts, lengths) + np.arange(len(components.inner))
        return numbers
