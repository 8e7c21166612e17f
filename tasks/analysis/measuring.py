"""The `measure` job: each labelled object's size, bounding box, centroid and mean intensity, from sums over blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.arrays.regrid import in_result_order
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import BlockComputation, Blocks, group_by, merge_stage, table_stage
from tilewright.tasks.analysis.label.components import foreground, run_lengths
from tilewright.tasks.compute.arrays import Array, array_module, to_host
from tilewright.tasks.compute.computation import SOURCE, Read
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.steps.decoding import View, as_counts, as_physical

IMAGE = "image"  # The name of the input that holds the intensities.
# The columns that add up over an object's parts: its elements, their coordinates, and for each channel their
# intensities and how many of those are valid.
_SUM_COLUMNS = ("size", "moment", "intensity", "valid")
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
        return [sums, merge_stage("merge", sums, blocks.grid, _reduce_by_label, output)]

    def _with_slabs_joined(self, table: Table) -> Table:
        """The merged sums with one row for each label, in place of one for each slab and label."""
        count = len(table["label"]) // len(self.slabs)
        joined = {name: column[:count] for name, column in table.items()}
        for name in ("intensity", "valid"):
            joined[name] = np.empty((count, len(self.channels)))
            for numbers, rows in zip(self.slabs, np.split(table[name], len(self.slabs)), strict=True):
                joined[name][:, numbers] = rows[:, : len(numbers)]
        return joined

    def columns(self, table: Table) -> Table:
        """The table that users get, from the merged sums."""
        rank = len(self.labels.array.shape)
        if not table:  # There are no objects, but the columns are still wanted.
            no_labels = np.zeros(0, self.labels.array.dtype)
            table = _run_table(no_labels, np.zeros((0, rank), int), np.zeros(0, int), len(self.channels))
        elif self.slab:
            table = self._with_slabs_joined(table)
        has_distinct_names = len(set(self.labels.array.axes) - {None}) == rank
        axes = self.labels.array.axes if has_distinct_names else range(rank)
        with np.errstate(invalid="ignore"):
            centroids = table["moment"] / table["size"][:, None]
            means = table["intensity"] / table["valid"]
        columns = {"label": table["label"], "size": table["size"]}
        for name, values in (("start", table["start"]), ("stop", table["stop"]), ("centroid", centroids)):
            columns |= {f"{name}_{axis}": column for axis, column in zip(axes, values.T, strict=True)}
        for channel, column in zip(self.channels, means.T, strict=True):
            columns["_".join(["mean_intensity", *map(str, channel.values())])] = column
        return columns


def _reduce_by_label(table: Table) -> Table:
    """A row for each label, or if there are slabs, for each slab and each label within it."""
    reducers = {"start": np.minimum, "stop": np.maximum, **dict.fromkeys(_SUM_COLUMNS, np.add)}
    if "slab" not in table:
        return group_by(table, "label", reducers)
    labels, ranks = np.unique(table["label"], return_inverse=True)
    merged = group_by(table | {"key": table["slab"] * len(labels) + ranks}, "key", reducers)
    slabs, ranks = np.divmod(merged.pop("key"), len(labels))
    return merged | {"slab": slabs, "label": labels[ranks]}


def _run_table(labels: Any, start: Any, length: Any, channel_count: int) -> Table:
    """A table with a row for each run of one label along the last axis. Its intensities are left at zero."""
    stop = start + 1
    stop[:, -1] += length - 1
    moment = start * length[:, None].astype(np.float64)
    moment[:, -1] += length * (length - 1) / 2
    return {
        "label": labels.astype(np.uint8) if labels.dtype == bool else labels,
        "start": start,
        "stop": stop,
        "size": length.astype(np.int64),
        "moment": moment,
        "intensity": np.zeros((len(labels), channel_count)),
        "valid": np.zeros((len(labels), channel_count)),
    }


def _run_numbers(lengths: Array) -> Array:
    """For runs of these lengths, laid end to end, the number of the run that each element is in."""
    ends = lengths.cumsum()
    steps = array_module(lengths).zeros(int(ends[-1]), np.int64)
    steps[ends[:-1]] = 1
    return steps.cumsum()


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
        labels = self.plan.labels
        return None if foreground(labels.apply(np.full(1, value)), labels.array.nodata)[0] else np.uint8(0)

    def table(self, index: Index, read: Read) -> Table:
        box, slab = self.blocks.box(index), 0
        if self.plan.slab:
            box, slab = Box(box.start[1:], box.stop[1:]), index[0]
        labels = self.plan.labels.apply(read(SOURCE, box))
        xp = array_module(labels)
        mask = foreground(labels, self.plan.labels.array.nodata)
        flat_starts, lengths = run_lengths(labels, mask)
        if not len(flat_starts):
            return {}
        start = np.stack(np.unravel_index(to_host(flat_starts), box.shape), axis=1) + box.start
        channel_count = len(self.plan.slabs[0])  # The last slab may leave some columns at zero.
        table = _run_table(to_host(labels.ravel()[flat_starts]), start, to_host(lengths), channel_count)
        run_numbers = _run_numbers(lengths) if channel_count else None
        for channel, number in enumerate(self.plan.slabs[slab]):
            values, valid = self._intensities(read, box, self.plan.channels[number], mask)
            table["intensity"][:, channel] = to_host(xp.bincount(run_numbers, weights=xp.where(valid, values, 0.0)))
            table["valid"][:, channel] = to_host(xp.bincount(run_numbers, weights=valid.astype(np.float64)))
        return _reduce_by_label(table | {"slab": np.full(len(start), slab)} if self.plan.slab else table)

    def _intensities(self, read: Read, box: Box, position: dict[int, int], mask: Array) -> tuple[Array, Array]:
        """One channel's values under a block's `mask`, as float64, and which of them are not missing."""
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
        return values.astype(np.float64), valid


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
