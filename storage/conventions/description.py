"""The description of an array, which each step takes and returns."""

from dataclasses import dataclass, replace

from tilewright.core.grid import Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.axes import axis_type, spatial_axes
from tilewright.tasks.compute.arrays import DType


@dataclass(frozen=True)
class ArrayInfo:
    """The array that a step is applied to."""

    shape: Shape
    dtype: DType
    axes: tuple[str | None, ...]
    types: tuple[str, ...]  # Time, channel or space.
    nodata: float | None = None
    categorical: bool = False  # Its values are labels.

    @property
    def spatial(self) -> tuple[bool, ...]:
        return spatial_axes(self.types)

    @property
    def channel(self) -> int | None:
        return self.types.index("channel") if "channel" in self.types and not all(self.spatial) else None

    def regridded(self, regrid: Regrid | None) -> "ArrayInfo":
        if regrid is None:
            return self
        axes = regrid.carry(self.axes, lambda axis: axis.name)
        types = regrid.carry(self.types, lambda axis: axis_type(axis.name))
        return replace(self, shape=regrid.shape(self.shape), axes=axes, types=types)
