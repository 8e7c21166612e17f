"""The lower resolutions of an output image."""

import re
from dataclasses import dataclass

from tilewright.core.grid import Shape
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid, regridded
from tilewright.storage.conventions.placement import Placement


@dataclass(frozen=True)
class Level:
    name: str  # Of its array, beside the full resolution.
    factors: Shape  # From the level before.
    metadata: Metadata
    placement: Placement


def plan_levels(name: str, metadata: Metadata, placement: Placement, wanted: int | None) -> list[Level]:
    """By default at least one, and enough that the last is no longer than a chunk. Never any past a single cell."""
    spatial = [axis for axis, described in enumerate(placement.axes) if described["type"] == "space"]
    side = max(metadata.layout.chunks[axis] for axis in spatial)
    levels: list[Level] = []
    while len(levels) != wanted and max(factors := placement.halving(metadata.layout.shape)) > 1:
        layout, regrid = metadata.layout, Regrid.shrinking(factors)
        if wanted is None and levels and max(layout.shape[axis] for axis in spatial) <= side:
            break
        metadata = regridded(metadata, regrid, regrid.shape(layout.shape), layout.dtype.itemsize)
        placement = placement.regridded(regrid)
        levels.append(Level(_sibling(name, len(levels) + 1), factors, metadata, placement))
    return levels


def _sibling(name: str, step: int) -> str:
    numbered = re.fullmatch(r"(.*?)(\d+)", name)
    return f"{numbered[1]}{int(numbered[2]) + step}" if numbered else f"{name}_{step}"
