"""Plans the lower resolutions of an output image.

Each level is made from the one before, and halves the axes of space whose pixels are within sqrt(2) of the finest. Its
translation puts its corner where the full resolution's is: at scale 2 it is 0.5, and at scale 4 it is 1.5.
"""

import re
from dataclasses import dataclass

from tilewright.core.grid import Shape
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.regridding import regridded


@dataclass(frozen=True)
class PyramidLevel:
    """One lower resolution of an output image."""

    name: str  # The name of its array, which lies beside the full resolution.
    # By how much each axis is downsampled from the level before. Its shape may leave out a ragged edge. Empty if no
    # whole numbers lead to that shape, so that it has the nearest pixels instead.
    factors: Shape
    metadata: Metadata
    placement: Placement


def plan_levels(
    name: str, metadata: Metadata, placement: Placement, level_count: int | None, *, format_1: bool = False
) -> list[PyramidLevel]:
    """The lower resolutions of the array `name`, finest first.

    Without a `level_count` there is at least one, and enough that the last is no longer than a chunk.
    There are never any past a single voxel.
    """
    spatial_axes = [position for position, axis in enumerate(placement.axes) if axis["type"] == "space"]
    chunk_side = max(metadata.layout.chunks[axis] for axis in spatial_axes)
    levels: list[PyramidLevel] = []
    while len(levels) != level_count:
        layout = metadata.layout
        factors = placement.downsampling_factors(layout.shape, format_1=format_1)
        if max(factors) == 1:
            break
        if level_count is None and levels and max(layout.shape[axis] for axis in spatial_axes) <= chunk_side:
            break
        regrid = Regrid.shrinking(factors)
        shape = regrid.shape(layout.shape)
        metadata = regridded(metadata, regrid, shape, layout.dtype.itemsize, placement.names, placement.types)
        placement = placement.regridded(regrid)
        levels.append(PyramidLevel(level_name(name, len(levels) + 1), factors, metadata, placement))
    return levels


def level_name(full_resolution: str, number: int) -> str:
    """The name of a level's array. For the first level, "s0" gives "s1", and "image" gives "image_1"."""
    numbered = re.fullmatch(r"(.*?)(\d+)", full_resolution)
    return f"{numbered[1]}{int(numbered[2]) + number}" if numbered else f"{full_resolution}_{number}"
