"""The description of an array, which each step takes and returns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.grid import Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.axes import axis_type, spatial_axes
from tilewright.storage.conventions.packing import Packing


@dataclass(frozen=True)
class ArrayDescription:
    """What an array is: its grid, its axes, and what its values mean.

    A job's source has one, and each step derives that of its result from that of its input.
    The output's metadata is written from the last.
    """

    shape: Shape
    dtype: np.dtype[Any]
    axes: tuple[str | None, ...]  # The name of each axis, if it has one.
    types: tuple[str, ...]  # The type of each axis: time, channel, space or other.
    nodata: float | None = None  # The value that marks missing data.
    categorical: bool = False  # The values are labels, which must not be averaged.
    binary: bool = False  # The values are those of a mask: 0 and 1.
    knows_space: bool = False  # Its axes of space were recognised as such, so a new axis is not taken for one.
    flags: bool = False  # The values are those that the source's CF flags explain, so they must not be averaged either.
    is_variable: bool = False  # xarray or GDAL reads it, and takes whatever is not a no-data value for valid.
    # These two are looked up only for a step that asks for them. See `details.py`.
    channel_names: tuple[str, ...] = ()
    pixel_sizes: tuple[float | None, ...] = ()  # In micrometres, for each axis that states a length.
    # A step never meets these two, since it is given decoded values.
    packing: Packing | None = None  # How the stored numbers become physical values.
    more_nodata: tuple[float, ...] = ()  # Further stored values that mark missing data.

    # How the array relates to the job's source.
    source_units: bool = True  # The source's units, scale and offset still hold.
    source_values: bool = True  # The values are the source's own, so its statistics hold too.
    source_packing: bool = True  # The source's packing has not been undone.
    source_nodata: bool = True  # The source's attributes still say rightly what is missing.
    from_mask: bool = False  # It is a mask, or was made from one, so 0 is its background.
    cell_methods: tuple[str, ...] = ()  # The reductions so far, in CF's words, such as "time: mean".
    regrid: Regrid | None = None  # How these axes derive from the source's. None if no step has declared that.

    @property
    def spatial(self) -> tuple[bool, ...]:
        """For each axis, whether filters work along it by default."""
        return spatial_axes(self.types)

    @property
    def channel(self) -> int | None:
        """The number of the channel axis, if there is one."""
        if "channel" not in self.types or all(self.spatial):  # With no axis of space, all count as spatial.
            return None
        return self.types.index("channel")

    @property
    def is_encoded(self) -> bool:
        """Whether its stored numbers must be decoded before a step can use them."""
        return bool(self.packing or self.more_nodata)

    @property
    def from_source(self) -> Regrid:
        """How these axes derive from the source's."""
        return self.regrid or Regrid.identity(len(self.shape))

    def regridded(self, regrid: Regrid | None) -> "ArrayDescription":
        """The description of the same values on the grid that `regrid` leads to."""
        if regrid is None:
            return self
        return replace(
            self,
            shape=regrid.shape(self.shape),
            axes=regrid.map_axes(self.axes, lambda axis: axis.name),
            types=regrid.map_axes(self.types, lambda axis: axis_type(axis.name, knows_space=self.knows_space)),
            regrid=self.from_source.then(regrid),
            channel_names=self._channel_names_after(regrid),
            pixel_sizes=self._pixel_sizes_after(regrid),
        )

    def _channel_names_after(self, regrid: Regrid) -> tuple[str, ...]:
        axis = regrid.axis_from(self.types.index("channel")) if self.channel_names else None
        return tuple(axis.taken(list(self.channel_names)) or ()) if axis and axis in regrid.axes else ()

    def _pixel_sizes_after(self, regrid: Regrid) -> tuple[float | None, ...]:
        if not self.pixel_sizes:
            return ()
        sizes = zip(regrid.axes, regrid.map_axes(self.pixel_sizes, lambda axis: None), strict=True)
        return tuple(axis.size or (size and size / abs(float(axis.scale))) for axis, size in sizes)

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
        picks_values: bool = False,
    ) -> "ArrayDescription":
        """The description of a step's result. By default nothing that is known of the input's values still holds."""
        return replace(
            self.regridded(regrid),
            dtype=dtype,
            nodata=nodata,
            categorical=categorical,
            flags=self.flags and keeps_units and picks_values,
            binary=binary,
            source_units=self.source_units and keeps_units,
            source_values=self.source_values and keeps_units and keeps_values,
            from_mask=self.from_mask or binary,
        )
