"""The description of an array, which each step takes and returns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.grid import Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.axes import axis_type, spatial_axes


@dataclass(frozen=True)
class ArrayDescription:
    """What an array is: its grid, its axes, and what its values mean.

    A job's source has one, and each step derives that of its result from that of its input.
    The output's metadata is written from the last.
    """

    shape: Shape
    dtype: np.dtype[Any]
    axes: tuple[str | None, ...]  # Their names.
    types: tuple[str, ...]  # Of the axes: time, channel or space.
    nodata: float | None = None  # The value that marks missing data.
    categorical: bool = False  # The values are labels, which must not be averaged.
    binary: bool = False  # The values are those of a mask: 0 and 1.

    # How the array relates to the job's source.
    source_units: bool = True  # The source's units, scale and offset still hold.
    source_values: bool = True  # The values are the source's own, so its statistics hold too.
    from_mask: bool = False  # It is a mask, or was made from one, so 0 is its background.
    regrid: Regrid | None = None  # From the source's axes to these. None if no step has declared any.

    @property
    def spatial(self) -> tuple[bool, ...]:
        """For each axis, whether filters work along it by default."""
        return spatial_axes(self.types)

    @property
    def channel(self) -> int | None:
        """The number of the channel axis, if there is one."""
        return self.types.index("channel") if "channel" in self.types and not all(self.spatial) else None

    @property
    def from_source(self) -> Regrid:
        """How these axes derive from the source's."""
        return self.regrid or Regrid.none(len(self.shape))

    def regridded(self, regrid: Regrid | None) -> "ArrayDescription":
        """The same values on the grid that `regrid` leads to."""
        if regrid is None:
            return self
        axes = regrid.carry(self.axes, lambda axis: axis.name)
        types = regrid.carry(self.types, lambda axis: axis_type(axis.name))
        return replace(
            self, shape=regrid.shape(self.shape), axes=axes, types=types, regrid=self.from_source.then(regrid)
        )

    def derived(
        self,
        dtype: np.dtype[Any],
        *,
        regrid: Regrid | None = None,
        nodata: float | None = None,
        categorical: bool = False,
        binary: bool = False,
        keeps_units: bool = False,
        keeps_values: bool = False,
    ) -> "ArrayDescription":
        """The description of a step's result. By default nothing that is known of the input's values still holds."""
        return replace(
            self.regridded(regrid),
            dtype=dtype,
            nodata=nodata,
            categorical=categorical,
            binary=binary,
            source_units=self.source_units and keeps_units,
            source_values=self.source_values and keeps_units and keeps_values,
            from_mask=self.from_mask or binary,
        )
