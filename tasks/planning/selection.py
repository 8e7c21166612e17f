"""Turns --region and --mask, which lie over the source, into a selection of the result."""

from fractions import Fraction

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.selection import MaskAxis, Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.description import ArrayDescription


def plan_selection(
    source: ArrayDescription, result: ArrayDescription, region: Box | None, mask: Source | None
) -> Selection | None:
    """The part of the result to compute, or None for all of it."""
    if not (region or mask):
        return None
    regrid, mask_axes = result.from_source, _mask_axes(mask.layout.shape, source) if mask else ()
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


def _mask_axes(shape: Shape, source: ArrayDescription) -> tuple[int, ...]:
    """The axes of the source that a mask of this shape spans."""
    rank, spatial = len(shape), [axis for axis, kind in enumerate(source.spatial) if kind]
    axes = tuple(spatial if len(spatial) == rank else range(len(source.shape))[-rank:])
    if len(axes) != rank or not all(0 < n <= source.shape[axis] for axis, n in zip(axes, shape, strict=True)):
        raise RefusedError(
            f"The mask has shape {format_shape(shape)}, and the source {format_shape(source.shape)}. A mask spans the "
            "source's axes, or its spatial or last ones, with as many cells or fewer."
        )
    return axes
