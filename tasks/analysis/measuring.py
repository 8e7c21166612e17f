"""The `measure` job: each labelled object's size, bounding box, centroid and intensities, from sums over blocks."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.arrays.regrid import in_result_order
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.grids.physical_frame import PhysicalFrame
from tilewright.storage.outputs.files.table_files import FileTable
from tilewright.storage.outputs.files.table_sorting import TableSorter
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import (
    UNMERGED_ROWS,
    BlockComputation,
    Blocks,
    Merge,
    block_tables,
    merged_tables,
    summary_stage,
    table_stage,
)
from tilewright.tasks.analysis.label.components import run_lengths
from tilewright.tasks.analysis.object_sums import CHANNEL_COLUMNS, Intensities, reduce_by_label, run_table
from tilewright.tasks.compute.arrays import Array, array_module, integer_range, to_host
from tilewright.tasks.compute.computation import SOURCE, Read
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.steps.decoding import View, as_counts, as_physical

IMAGE = "image"  # The name of the input that holds the intensities.
_SLAB_BYTES = 256 << 20  # The most that a block reads of the image, unless one layer of its chunks is more.
_SLAB_LENGTH = 256  # A block's table has columns for each position, in a row for each run of a label.


@dataclass(frozen=True)
class MeasurePlan:
    """What `measure` does for one array of labels, and its image if it has one."""

    labels: View
    image: View | None
    channel: int | None  # The image's channel axis, which the labels lack. Of several such, the longest.
    named_axes: tuple[int | None, ...] | None = None  # `image_axes`, if they do not follow from that.
    slab: int | None = None  # How much of the channel axis a block takes, if not all.
    statistics: tuple[str, ...] = ("mean",)  # Of the image.
    background: int | None = 0  # The label that is no object.
    frame: PhysicalFrame | None = None  # Set if centroids and sizes are to be physical.

    @property
    def image_axes(self) -> tuple[int | None, ...]:
        """For each axis of the image, the labels' axis that it runs along. None for one that runs along none."""
        axes = tuple(range(len(self.labels.array.shape)))
        return self.named_axes or (
            axes if self.channel is None else (*axes[: self.channel], None, *axes[self.channel :])
        )

    @cached_property
    def channels(self) -> list[dict[int, int]]:
        """For each mean intensity of an object, its position along each axis that the labels are broadcast along."""
        if self.image is None:
            return []
        shape = self.image.array.shape
        further = [
            own for own, axis in enumerate(self.image_axes) if axis is None and (shape[own] > 1 or own == self.channel)
        ]
        return [dict(zip(further, index, strict=True)) for index in np.ndindex(*(shape[own] for own in further))]

    def in_slabs(self, inputs: Mapping[str, Source]) -> "MeasurePlan":
        """The plan that takes the image's channel axis in slabs, if a block would otherwise read too much of it."""
        if self.channel is None or not self.channels:
            return self
        image, block = inputs[IMAGE].layout, choose_block(inputs[SOURCE].layout)
        axes = zip(self.image_axes, image.shape, image.chunks, strict=True)
        read = math.prod(n if axis is None else min(max(block[axis], chunk), n) for axis, n, chunk in axes)
        length, chunk = image.shape[self.channel], image.chunks[self.channel]
        slab = max(min(_SLAB_BYTES * length // max(read * image.dtype.itemsize, 1), _SLAB_LENGTH) // chunk, 1) * chunk
        return replace(self, slab=slab) if slab < length else self

    @cached_property
    def slabs(self) -> list[list[int]]:
        """For each slab, the numbers of its `channels`."""
        slabs: dict[int, list[int]] = {}
        for number, position in enumerate(self.channels):
            slab = position[self.channel] // self.slab if self.slab and self.channel is not None else 0
            slabs.setdefault(slab, []).append(number)
        return list(slabs.values()) or [[]]

    def stages(self, inputs: dict[str, Source], output: Store) -> list[Stage]:
        """The stage that takes each block's sums, and the one that merges those."""
        blocks = Blocks(self.labels.array.shape, choose_block(inputs[SOURCE].layout))
        if self.slab and self.channel is not None:  # The slabs are the first axis of the blocks' grid.
            blocks = Blocks((inputs[IMAGE].layout.shape[self.channel], *blocks.shape), (self.slab, *blocks.block))
        sums = table_stage("measure", inputs, _BlockSums(blocks, self), blocks.grid)
        return [sums, summary_stage("merge", sums, Merge(blocks.grid, reduce_by_label, is_bounded=True), output)]

    def is_object(self, labels: Array) -> Array:
        """A mask of the pixels that are neither background nor missing."""
        mask = array_module(labels).ones(labels.shape, bool)
        for value in (self.background, self.labels.array.nodata):
            if value is not None:
                mask &= labels != labels.dtype.type(value)
        return mask

    @property
    def intensities(self) -> Intensities:
        """What is wanted of the image."""
        return Intensities(self.statistics, (self.image or self.labels).array.dtype)

    def whole_table(self, stages: Sequence[Stage], staging: Staging, interrupt: InterruptCheck) -> FileTable:
        """The table that users get, once the stages are done. Sums too many to merge at once are sorted by label."""
        (merged,) = merged_tables(stages, staging.store)
        parts: Iterable[Table] = [merged] if merged else []
        if UNMERGED_ROWS in merged:
            sorter = TableSorter("label", reduce_by_label, staging, interrupt)
            parts = sorter.parts(block_tables(stages[0], staging.store, merged))
        array = self.labels.array
        no_runs = run_table(np.zeros(0, array.dtype), np.zeros((0, len(array.shape)), int), np.zeros(0, int))
        empty = self._columns(no_runs | self.intensities.blank(0, len(self.channels)))
        return FileTable(empty, (self._columns(self._with_slabs_joined(part) if self.slab else part) for part in parts))

    def _with_slabs_joined(self, table: Table) -> Table:
        """The merged sums with one row for each label, in place of one for each slab and label."""
        count = len(table["label"]) // len(self.slabs)
        joined = {name: column[:count] for name, column in table.items()}
        for name in (name for name in CHANNEL_COLUMNS if name in table):
            joined[name] = np.empty((count, len(self.channels)), table[name].dtype)
            for numbers, rows in zip(self.slabs, np.split(table[name], len(self.slabs)), strict=True):
                joined[name][:, numbers] = rows[:, : len(numbers)]
        return joined

    @property
    def _axis_names(self) -> Sequence[str | int | None]:
        """How the axes are called in the names of columns."""
        axes = self.labels.array.axes
        return axes if len(set(axes) - {None}) == len(axes) else range(len(axes))

    @property
    def _extent_name(self) -> str | None:
        """The column of each object's physical size, if the frame gives one."""
        if self.frame is None or self.frame.common_unit is None:
            return None
        return {1: "length", 2: "area"}.get(len(self.frame.axes), "volume")

    @property
    def units(self) -> dict[str, str]:
        """The unit of each physical column, or an empty text where the arrays state none."""
        if self.frame is None:
            return {}
        units = {f"centroid_{self._axis_names[axis]}": each.unit for axis, each in self.frame.axes.items()}
        if name := self._extent_name:
            unit, power = self.frame.common_unit or "", len(self.frame.axes)
            units[name] = f"{unit}^{power}" if unit and power > 1 else unit
        return units

    def _columns(self, table: Table) -> Table:
        """The columns of the file, from the sums of whole objects."""
        centroids = table["moment"] / table["size"][:, None]
        columns = {"label": table["label"], "size": table["size"]}
        if self.frame:
            centroids = self.frame.positions(centroids)
            if name := self._extent_name:
                columns[name] = table["size"] * self.frame.pixel_volume
        for name, values in (("start", table["start"]), ("stop", table["stop"]), ("centroid", centroids)):
            columns |= {f"{name}_{axis}": column for axis, column in zip(self._axis_names, values.T, strict=True)}
        for name, values in self.intensities.columns(table).items():
            for channel, column in zip(self.channels, values.T, strict=True):
                columns["_".join([name, *map(str, channel.values())])] = column
        return columns


def _positions(flat_indices: Array, box: Box) -> Array:
    """A row of coordinates in the array for each flat index into a box."""
    strides = (math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape)))
    axes = zip(strides, box.shape, box.start, strict=True)
    return array_module(flat_indices).stack([flat_indices // stride % length + at for stride, length, at in axes], 1)


@dataclass(frozen=True)
class _BlockSums(BlockComputation):
    """Makes each block's table, with a row for each label in it."""

    plan: MeasurePlan

    def result_axes(self, name: str) -> tuple[int | None, ...] | None:
        if not self.plan.slab:
            return None if name == SOURCE else self.plan.image_axes
        if name == SOURCE:
            return tuple(range(1, len(self.blocks.shape)))
        axes = enumerate(self.plan.image_axes)
        return tuple(0 if own == self.plan.channel else None if axis is None else axis + 1 for own, axis in axes)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        """A slab's channels are worked on one at a time."""
        return super().working_bytes(box, itemsizes) // (self.plan.slab or 1)

    def constant_result(self, value: Any) -> Any:
        return None if self.plan.is_object(self.plan.labels.apply(np.full(1, value)))[0] else np.uint8(0)

    def table(self, index: Index, read: Read) -> Table:
        box, slab = self.blocks.box(index), 0
        if self.plan.slab:
            box, slab = Box(box.start[1:], box.stop[1:]), index[0]
        labels = self.plan.labels.apply(read(SOURCE, box))
        mask = self.plan.is_object(labels)
        flat_starts, lengths = run_lengths(labels, mask)
        if not len(flat_starts):
            return {}
        channel_count = len(self.plan.slabs[0])  # The last slab may leave some columns blank.
        runs = run_table(labels.ravel()[flat_starts], _positions(flat_starts, box), lengths)
        runs |= self.plan.intensities.blank(len(lengths), channel_count, array_module(labels))
        for channel, number in enumerate(self.plan.slabs[slab]):
            self.plan.intensities.fill(runs, channel, *self._intensities(read, box, self.plan.channels[number], mask))
        table = {name: to_host(column) for name, column in reduce_by_label(runs).items()}
        return table | {"slab": np.full(len(table["label"]), slab)} if self.plan.slab else table

    def _intensities(self, read: Read, box: Box, position: dict[int, int], mask: Array) -> tuple[Array, Array]:
        """One channel's values under a block's `mask`, and which of them are not missing."""
        image, axes = self.plan.image, self.plan.image_axes
        assert image
        starts = [position.get(own, 0) for own in range(len(axes))]
        spans = [
            (n, n + 1) if axis is None else (box.start[axis], box.stop[axis])
            for n, axis in zip(starts, axes, strict=True)
        ]
        stored = read(IMAGE, Box(*zip(*spans, strict=True)))
        shape = [length if axis in axes else 1 for axis, length in enumerate(mask.shape)]
        aligned = in_result_order(stored, axes).reshape(shape)
        values = image.apply(array_module(mask).broadcast_to(aligned, mask.shape)[mask])
        valid = values == values  # False for NaN.
        if image.array.nodata is not None:
            valid &= values != image.array.dtype.type(image.array.nodata)
        return values, valid


def parse_background(value: int | str | None, labels: ArrayDescription) -> int | None:
    """The label that --background says is no object, or None if every label is one."""
    if value is None or str(value).lower() == "none":
        return None
    dtype = as_counts(labels).array.dtype
    if not re.fullmatch(r"[-+]?\d{1,20}", str(value)):
        raise RefusedError(f"--background takes a whole number, or none, not {value!r}.")
    low, high = integer_range(dtype) if dtype.kind in "biu" else (-math.inf, math.inf)
    if not low <= int(value) <= high:
        raise RefusedError(f"--background is {value}, which labels of {dtype} cannot be. If all are objects, say none.")
    return int(value)


def with_zero_as_label(labels: ArrayDescription) -> ArrayDescription:
    """Labels in which 0 is not missing. Zarr 2 and rasterising tools often state it as such by default."""
    values = [value for value in (labels.nodata, *labels.more_nodata) if value]
    return replace(labels, nodata=next(iter(values), None), more_nodata=tuple(values[1:]))


def plan_measure(
    labels: ArrayDescription, image: ArrayDescription | None, named_axes: tuple[int | None, ...] | None = None
) -> MeasurePlan:
    """Checks that the labels and the image go together, and finds the image's channel axis.

    `named_axes` has the labels' axis for each of the image's, if their names say that.
    """
    if labels.dtype.kind == "f":
        raise RefusedError(f"Labels must be integers, but these are {labels.dtype}. Run `label` or `cast` first.")
    if labels.packing and labels.packing.is_scaled:
        raise RefusedError(
            "Labels must be integers, but these have a scale or an offset. Run `cast` first, or add --stored-values."
        )
    if image and named_axes:
        further = [axis for axis, paired in enumerate(named_axes) if paired is None]
        channel = max(further, key=lambda axis: (image.shape[axis], axis == image.channel), default=None)
        plan = MeasurePlan(as_counts(labels), as_physical(image), channel)
        return plan if plan.image_axes == named_axes else replace(plan, named_axes=named_axes)
    if image is None or image.shape == labels.shape:
        return MeasurePlan(as_counts(labels), as_physical(image) if image else None, None)
    for axis in (image.channel, 0, len(image.shape) - 1):
        if axis is not None and (*image.shape[:axis], *image.shape[axis + 1 :]) == labels.shape:
            return MeasurePlan(as_counts(labels), as_physical(image), axis)
    if axes := _broadcast_axes(labels.shape, image.shape):
        return plan_measure(labels, image, axes)
    raise RefusedError(
        f"The labels have shape {format_shape(labels.shape)}, and the image {format_shape(image.shape)}. "
        "It needs their shape along each axis, unless one of the two has a length of 1 there or lacks it. "
        "Axes are paired by name, or else from the last."
    )


def _broadcast_axes(labels: Shape, image: Shape) -> tuple[int | None, ...] | None:
    """For each axis of an image, the labels' axis that it runs along by NumPy's rule. None if they do not broadcast."""
    axes = []
    for axis, length in enumerate(image, len(labels) - len(image)):
        if axis >= 0 and 1 != labels[axis] != length != 1:
            return None
        axes.append(axis if axis >= 0 and labels[axis] == length else None)
    return tuple(axes)
