"""Turns --region and --mask, which lie over the source, into a selection of the result."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.selection import MaskAxis, Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import can_represent
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import Location
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.input_grids import mask_axes
from tilewright.tasks.planning.sources import OpenedArray, open_array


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
    if lost := [axis for axis in cut_axes if places[axis] is None and source.shape[axis] != 1]:
        raise RefusedError(f"A step needs all of axis {lost[0]}, so --region and --mask cannot select along it.")
    box = region and regrid.box(region).overlap(Box.whole(result.shape))
    if mask is None:
        return Selection(box)
    scales = {axis.origin: axis.scale for axis in regrid.axes}
    axes = tuple(
        MaskAxis(places[axis], source.shape[axis], scales.get(axis, Fraction(1)), factors)
        for axis, factors in mask.axes.items()
    )
    return Selection(box, mask.array, axes, mask.unset)
