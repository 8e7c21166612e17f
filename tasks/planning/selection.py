"""Turns --region and --mask, which lie over the source, into a selection of the result."""

from fractions import Fraction

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.selection import MaskAxis, Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.description import ArrayDescription


def plan_selection(
    source: ArrayDescription,
    result: ArrayDescription,
    region: Box | None,
    mask: Source | None,
    mask_axes: tuple[int, ...],
) -> Selection | None:
    """The part of the result to compute, or None for all of it."""
    if not (region or mask):
        return None
    regrid = result.from_source
    cut_axes = [axis for axis, length in enumerate(region.shape) if length < source.shape[axis]] if region else []
    places = regrid.result_axes
    if lost := [axis for axis in (*cut_axes, *mask_axes) if places[axis] is None and source.shape[axis] != 1]:
        raise RefusedError(f"A step needs all of axis {lost[0]}, so --region and --mask cannot select along it.")
    scales = {axis.origin: axis.scale for axis in regrid.axes}
    return Selection(
        region and regrid.box(region).overlap(Box.whole(result.shape)),
        mask,
        tuple(MaskAxis(places[axis], source.shape[axis], scales.get(axis, Fraction(1))) for axis in mask_axes),
    )
