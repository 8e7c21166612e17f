"""The physical position and size of an array's pixels, from whichever convention states them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.storage.conventions.grids.crs import crs_unit
from tilewright.storage.conventions.grids.stated_grid import Coordinate, StatedGrid
from tilewright.storage.conventions.units import parse_unit

_UNEVENNESS = 1e-3  # Of a step. A coordinate that strays further from a straight line has no one pixel size.


class PhysicalAxis(NamedTuple):
    """One physical coordinate, as a linear function of a pixel's indices."""

    steps: Mapping[int, float]  # By the array's axes. Only a rotated raster has more than one.
    first: float  # At the centre of the first pixel.
    unit: str  # It is empty if none is stated.


def stated_axis(grid: StatedGrid, axis: int) -> PhysicalAxis | None:
    """What an array states about one of its axes, if anything."""
    of_crs = crs_unit(grid.crs) if axis in grid.plane and grid.crs else ""
    if grid.is_rotated and grid.transform is not None and axis in grid.plane:
        per_column, per_row, first = grid.transform[1 if axis == grid.plane[0] else 0].tolist()
        return PhysicalAxis(dict(zip(grid.plane, (per_row, per_column), strict=True)), first, of_crs)
    coordinate = grid.coordinate(axis)
    if coordinate and coordinate.values.dtype.kind == "f" and len(coordinate.values) > 1:
        unit = coordinate.unit or of_crs or ("deg" if coordinate.is_longitude else "")
        return PhysicalAxis({axis: _even_step(coordinate, grid, axis)}, float(coordinate.values[0]), unit)
    spacing = grid.spacing(axis)
    if spacing is None or (spacing.step == 1 and not spacing.unit):  # OME-Zarr has 1 for a size that is not known.
        return None
    return PhysicalAxis({axis: spacing.step}, spacing.first or 0.0, spacing.unit)


def _even_step(coordinate: Coordinate, grid: StatedGrid, axis: int) -> float:
    values = coordinate.values
    line, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    if not np.abs(values - line).max() <= _UNEVENNESS * abs(step) + 2 * coordinate.rounding:
        raise RefusedError(
            f"The coordinate {grid.names[axis]} of {grid.store} is not evenly spaced, so its pixels have no one size. "
            "Measure in pixels, and look the positions up in that coordinate."
        )
    return float(step)


@dataclass(frozen=True)
class PhysicalFrame:
    """The physical coordinates of an array's axes of space."""

    axes: Mapping[int, PhysicalAxis]

    @classmethod
    def of(cls, stated: Mapping[int, PhysicalAxis]) -> "PhysicalFrame":
        """The frame of these axes, with all lengths in the unit of the last."""
        units = {axis: parse_unit(each.unit) for axis, each in stated.items()}
        last = next((unit for unit in reversed(units.values()) if unit.quantity == "length"), None)
        axes = {}
        for axis, (steps, first, text) in stated.items():
            unit = last if last and units[axis].quantity == "length" else units[axis]
            factor = units[axis].size / unit.size
            axes[axis] = PhysicalAxis(
                {n: step * factor for n, step in steps.items()}, first * factor, unit.symbol or text
            )
        return cls(axes)

    @property
    def common_unit(self) -> str | None:
        """The unit of all its axes. None if they have several, or if it is an angle, which gives no area."""
        unit, *others = {axis.unit for axis in self.axes.values()}
        return None if others or parse_unit(unit).quantity == "angle" else unit

    @property
    def pixel_volume(self) -> float:
        """The length, area or volume of one pixel."""
        matrix = np.array([[each.steps.get(axis, 0.0) for axis in self.axes] for each in self.axes.values()])
        is_rotated = any(len(each.steps) > 1 for each in self.axes.values())
        return abs(float(np.linalg.det(matrix) if is_rotated else matrix.diagonal().prod()))

    def positions(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """The physical form of positions, which have a column for each axis. The other axes keep theirs."""
        positions = pixels.copy()
        for axis, (steps, first, _) in self.axes.items():
            positions[:, axis] = first + sum(step * pixels[:, along] for along, step in steps.items())
        return positions
