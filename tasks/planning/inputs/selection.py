"""Turns --region and --mask, which lie over the source, into a selection of the result.

A mask spans the source's axes that it names, or else all, the spatial or the last ones. A coarse one selects what it
would cover either stretched to fit, or binned by the whole factor that its coordinates or pixel size show. If it states
neither and its length does not divide the source's, each factor that gives its length counts. Its path is part of the
job, and its content is a source like any other.
"""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.regrid import Axis
from tilewright.storage.arrays.selection import MaskAxis, Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import can_represent
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import Location
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.inputs.input_grids import mask_axes
from tilewright.tasks.planning.inputs.sources import OpenedArray, open_array


@dataclass(frozen=True)
class OpenedMask:
    """The array of --mask, and how it lies over the source."""

    array: Source
    axes: dict[int, tuple[int, ...]]  # The source's axes that it spans, each with the factors it may be binned by.
    unset: tuple[float, ...]  # Its stored values that do not select.


def open_mask(location: Location, output: Store, source: OpenedArray, reading: Reading) -> OpenedMask:
    """Opens a mask. Refuses one that does not cover the source's extent."""
    mask = open_array(location, output, reading=reading)
    axes = mask_axes(source, mask, format_1=reading.format_1)
    return OpenedMask(mask.source, axes, (0,) if reading.format_1 else _zero_and_missing(mask.description))


def _zero_and_missing(mask: ArrayDescription) -> tuple[float, ...]:
    """The stored values that stand for zero or for a missing pixel."""
    missing = () if mask.nodata is None else (mask.nodata, *mask.more_nodata)
    if mask.packing is None:
        return 0, *missing
    counts, zero = mask.packing.count_dtype, -mask.packing.offset / mask.packing.scale
    if counts.kind != "f" and math.isclose(zero, round(zero), rel_tol=1e-6):
        zero = round(zero)
    return (np.array(zero, counts).astype(mask.dtype).item(), *missing) if can_represent(counts, zero) else missing


def plan_selection(
    source: ArrayDescription, result: ArrayDescription, region: Box | None, mask: OpenedMask | None
) -> Selection | None:
    """The part of the result to compute, or None for all of it."""
    if not (region or mask):
        return None
    regrid = result.from_source
    cut_axes = [axis for axis, length in enumerate(region.shape) if length < source.shape[axis]] if region else []
    if mask:
        cut_axes += [axis for axis, length in zip(mask.axes, mask.array.layout.shape, strict=True) if length > 1]
    places = regrid.result_axes
    for axis in (axis for axis in cut_axes if source.shape[axis] != 1):
        own = regrid.axis_from(axis)
        if own is None or own.is_mixed:
            raise RefusedError(f"A step needs all of axis {axis}, so --region and --mask cannot select along it.")
        if places[axis] is None:
            raise RefusedError(f"A step takes one position of axis {axis}, so --region and --mask cannot cut it too.")
    box = region and regrid.box(region).overlap(Box.whole(result.shape))
    if box and min(box.shape) <= 0 < min(result.shape):
        raise RefusedError(f"--region is {region} of the source, and the steps keep nothing of that.")
    if mask is None:
        return Selection(box)
    axes = []
    for axis, factors in mask.axes.items():
        own = regrid.axis_from(axis) or Axis(axis)
        axes.append(MaskAxis(places[axis], source.shape[axis], own.scale, factors, own.shift))
    return Selection(box, mask.array, tuple(axes), mask.unset)
