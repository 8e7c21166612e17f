"""Each object's size, box, centroid and mean intensity, from sums over blocks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import TABLES, Blocks, Merge, PerBlock, grouped, table_stage
from tilewright.tasks.analysis.label.components import foreground, runs
from tilewright.tasks.compute.arrays import Array, module_of, to_host
from tilewright.tasks.compute.computation import SOURCE, Read
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block

IMAGE = "image"
_SUMS = ("size", "moment", "intensity", "valid")


@dataclass(frozen=True)
class Measuring:
    labels: ArrayDescription
    image: ArrayDescription | None
    channel: int | None  # The image's axis that the labels lack.

    @property
    def channels(self) -> int:
        return 0 if self.image is None else 1 if self.channel is None else self.image.shape[self.channel]

    def stages(self, inputs: dict[str, Source], output: Store) -> list[Stage]:
        blocks = Blocks(self.labels.shape, choose_block(inputs[SOURCE].layout))
        sums = table_stage("measure", inputs, _Sums(blocks, self), blocks.grid)
        merge = Merge(blocks.grid, _folded)
        return [
            sums,
            table_stage("merge", {TABLES: sums.target.source(output)}, merge, (min(sums.target.layout.total, 1),)),
        ]

    def columns(self, table: Table) -> Table:
        """What users get, from the merged sums."""
        rank = len(self.labels.shape)
        table = table or _rows(
            np.zeros(0, self.labels.dtype), np.zeros((0, rank), int), np.zeros(0, int), self.channels
        )
        named = len(set(self.labels.axes) - {None}) == rank
        axes = self.labels.axes if named else range(rank)
        channels = [""] if self.channel is None else [f"_{number}" for number in range(self.channels)]
        with np.errstate(invalid="ignore"):
            centroids, means = table["moment"] / table["size"][:, None], table["intensity"] / table["valid"]
        columns = {"label": table["label"], "size": table["size"]}
        for name, values in (("start", table["start"]), ("stop", table["stop"]), ("centroid", centroids)):
            columns |= {f"{name}_{axis}": column for axis, column in zip(axes, values.T, strict=True)}
        return columns | {f"mean_intensity{each}": column for each, column in zip(channels, means.T, strict=False)}


def _folded(table: Table) -> Table:
    return grouped(table, "label", {"start": np.minimum, "stop": np.maximum, **dict.fromkeys(_SUMS, np.add)})


def _rows(labels: Any, start: Any, length: Any, channels: int) -> Table:
    """One for each run of a label along the last axis."""
    stop, moment = start + 1, start * length[:, None].astype(np.float64)
    stop[:, -1] += length - 1
    moment[:, -1] += length * (length - 1) / 2
    table = {"label": labels.astype(np.uint8) if labels.dtype == bool else labels, "start": start, "stop": stop}
    sums = {name: np.zeros((len(labels), channels)) for name in ("intensity", "valid")}
    return {**table, "size": length.astype(np.int64), "moment": moment, **sums}


def _run_numbers(lengths: Array) -> Array:
    """For each cell of runs laid end to end."""
    ends = lengths.cumsum()
    steps = module_of(lengths).zeros(int(ends[-1]), np.int64)
    steps[ends[:-1]] = 1
    return steps.cumsum()


@dataclass(frozen=True)
class _Sums(PerBlock):
    measuring: Measuring

    def followers(self, name: str) -> tuple[int | None, ...] | None:
        axes, channel = tuple(range(len(self.blocks.shape))), self.measuring.channel
        return None if name == SOURCE or channel is None else (*axes[:channel], None, *axes[channel:])

    def constant(self, value: Any) -> Any:
        return None if foreground(np.asarray(value), self.measuring.labels.nodata) else np.uint8(0)

    def table(self, index: Index, read: Read) -> Table:
        box, measuring = self.blocks.cells(index), self.measuring
        labels = read(SOURCE, box)
        xp, mask = module_of(labels), foreground(labels, measuring.labels.nodata)
        places, lengths = runs(labels, mask)
        if not len(places):
            return {}
        start = np.stack(np.unravel_index(to_host(places), box.shape), axis=1) + box.start
        table = _rows(to_host(labels.ravel()[places]), start, to_host(lengths), measuring.channels)
        run = _run_numbers(lengths) if measuring.channels else None
        for channel in range(measuring.channels):
            values, valid = self._intensities(read, box, channel, mask)
            table["intensity"][:, channel] = to_host(xp.bincount(run, weights=xp.where(valid, values, 0.0)))
            table["valid"][:, channel] = to_host(xp.bincount(run, weights=valid.astype(np.float64)))
        return _folded(table)

    def _intensities(self, read: Read, box: Box, channel: int, mask: Array) -> tuple[Array, Array]:
        image, axis = self.measuring.image, self.measuring.channel
        assert image
        if axis is not None:
            box = Box(*((*edge[:axis], at, *edge[axis:]) for edge, at in zip(box, (channel, channel + 1), strict=True)))
        values = read(IMAGE, box).reshape(mask.shape)[mask]
        valid = values == values
        if image.nodata is not None:
            valid &= values != image.dtype.type(image.nodata)
        return values.astype(np.float64), valid


def plan_measuring(labels: ArrayDescription, image: ArrayDescription | None) -> Measuring:
    """Checks that the labels and the image go together, and finds the image's channel axis."""
    if labels.dtype.kind == "f":
        raise RefusedError(f"Labels must be integers, but these are {labels.dtype}. Run `label` or `cast` first.")
    if image is None or image.shape == labels.shape:
        return Measuring(labels, image, None)
    for axis in (image.channel, 0, len(image.shape) - 1):
        if axis is not None and (*image.shape[:axis], *image.shape[axis + 1 :]) == labels.shape:
            return Measuring(labels, image, axis)
    raise RefusedError(
        f"The labels have shape {format_shape(labels.shape)}, and the image {format_shape(image.shape)}. It needs their shape, "
        "with at most one more axis, of channels."
    )
