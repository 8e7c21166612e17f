"""What an array's metadata and coordinates say of where its pixels lie."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError, none_if_invalid
from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.metadata import AxisNames, open_in_memory
from tilewright.storage.arrays.regrid import TRANSFORM, is_number
from tilewright.storage.conventions.axes import find_image_level
from tilewright.storage.conventions.axis_spellings import Direction, is_longitude
from tilewright.storage.conventions.datasets.dataset import require_finished
from tilewright.storage.conventions.grids.crs import StatedCrs, find_crs
from tilewright.storage.conventions.packing import packing_of
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.raster_attributes import CONTROL_POINTS, NO_TRANSFORM, points_of_grid_mapping
from tilewright.storage.conventions.raw_array import RawArray, refusing_damage
from tilewright.storage.conventions.space import Coordinates, find_directions
from tilewright.storage.stores.store import Store

# x = a * column + b * row + c, and y = d * column + e * row + f, for the corners of pixels.
Transform = tuple[float, ...]

_NEGLIGIBLE_SHEAR = 0.01  # In pixels, across the whole array.


@dataclass(frozen=True)
class Coordinate:
    """The position or the label of each pixel along an axis."""

    values: NDArray[Any]  # Of float64, or of text.
    unit: str = ""
    calendar: str | None = None
    rounding: float = 0.0  # The most that the stored type may have changed a value.
    is_longitude: bool = False


@dataclass(frozen=True)
class Spacing:
    """Evenly spaced pixels along an axis."""

    step: float
    first: float | None  # The centre of the first pixel, if it is stated.
    unit: str = ""


@dataclass(frozen=True)
class StatedGrid:
    """An array's grid. Each part is None if the array does not state it, and is read only when it is asked for."""

    store: Store
    shape: Shape
    names: AxisNames
    attributes: Document

    @cached_property
    def _coordinates(self) -> Coordinates:
        return Coordinates(self.store)

    @cached_property
    def _grid_mapping(self) -> Document:
        """The attributes of its CF grid mapping."""
        named = str(self.attributes.get("grid_mapping") or "").split()
        mapping = self._coordinates.named(named[0].rstrip(":") if named else "spatial_ref")  # rioxarray's default.
        return mapping.attributes if mapping else {}

    @cached_property
    def directions(self) -> list[Direction | None]:
        """The direction of each axis that is recognised as one of space."""
        return find_directions(self.names, self._coordinates)

    @property
    def crs(self) -> StatedCrs | None:
        """Its coordinate reference system."""
        stated = find_crs(self.store, self.attributes, self._grid_mapping)
        of_points = self.gcps and self.gcps.get("crs")
        return stated or (StatedCrs(self.store, str(of_points)) if of_points else None)

    @property
    def plane(self) -> tuple[int, int]:
        """The axes that a transform takes for rows and for columns."""
        if "y" in self.directions and "x" in self.directions:
            return self.directions.index("y"), self.directions.index("x")
        return len(self.shape) - 2, len(self.shape) - 1

    @cached_property
    def corner_transform(self) -> Transform | None:
        """Its transform. rioxarray updates that of the grid mapping, and leaves any other as it was."""
        if len(self.shape) < 2:
            return None
        return _stated_transform(self._grid_mapping) or _stated_transform(self.attributes)

    @cached_property
    def transform(self) -> NDArray[np.float64] | None:
        """The matrix that takes a pixel's column, its row and 1 to the x and y of its centre."""
        if self.corner_transform is None:
            return None
        matrix = np.array(self.corner_transform).reshape(2, 3)
        matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2
        return matrix

    @property
    def is_rotated(self) -> bool:
        """Whether it has a transform whose rows and columns do not run along x and y."""
        if self.transform is None:
            return False
        (a, b, _), (d, e, _) = np.abs(self.transform)
        rows, columns = (self.shape[axis] for axis in self.plane)
        return bool(b * rows > _NEGLIGIBLE_SHEAR * a or d * columns > _NEGLIGIBLE_SHEAR * e)

    def stored_coordinate(self, axis: int) -> tuple[RawArray, NDArray[Any]] | None:
        """The coordinate array along an axis, and its stored values."""
        array = self._coordinates.along(self.names[axis])
        if array is None:
            return None
        require_finished(array)
        if array.document["shape"] != [self.shape[axis]]:
            raise RefusedError(f"The coordinate {array.store} does not have the length of {self.store}. Mend it.")
        with refusing_damage(array):
            return array, np.asarray(array.load()[...])

    def coordinate(self, axis: int) -> Coordinate | None:
        """The coordinate along an axis. An array outranks a transform, which xarray leaves as it was when it cuts."""
        if stored := self.stored_coordinate(axis):
            return _decoded(*stored, self.names[axis])
        if self.transform is None or self.is_rotated or axis not in self.plane:
            return None
        row = 1 if axis == self.plane[0] else 0
        return Coordinate(self.transform[row, 2] + self.transform[row, row] * np.arange(self.shape[axis]))

    def spacing(self, axis: int) -> Spacing | None:
        """The spacing along an axis, from an OME-Zarr scale and translation, or from the attribute `pixel_size`."""
        if placement := self._placement:
            step, first = placement.level_transform.scale[axis], placement.level_transform.translation[axis]
            if shared := placement.image_transform:
                step, first = step * shared.scale[axis], first * shared.scale[axis] + shared.translation[axis]
            return Spacing(step, first, str(placement.axes[axis].get("unit") or "")) if step else None
        sizes, units = (self.attributes.get(name) for name in ("pixel_size", "pixel_size_units"))
        name = self.names[axis]
        if isinstance(sizes, dict) and is_number(sizes.get(name)) and sizes[name]:
            return Spacing(sizes[name], None, str(units.get(name) or "") if isinstance(units, dict) else "")
        return None

    @cached_property
    def _placement(self) -> Placement | None:
        level = find_image_level(self.store, len(self.shape))
        return none_if_invalid(lambda: Placement.of_level(level)) if level else None

    @cached_property
    def gcps(self) -> Document | None:
        """Its ground control points, in the form of Tilewright's attribute. rioxarray has them in the grid mapping."""
        stated = points_of_grid_mapping(self._grid_mapping) or self.attributes.get(CONTROL_POINTS)
        return stated if isinstance(stated, dict) else None

    def control_points(self) -> dict[tuple[float, float], tuple[float, float]]:
        """The x and y of each of a raster's ground control points, by its row and column."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            points = (self.gcps or {})["points"]
            return {(float(p["row"]), float(p["col"])): (float(p["x"]), float(p["y"])) for p in points}
        return {}

    def corners(self) -> NDArray[np.float64] | None:
        """On a curvilinear grid, the latitude and longitude of the first pixel and of the last."""
        arrays = self._coordinates.curvilinear()
        if not {"y", "x"} <= set(arrays):
            return None
        return np.stack([_first_and_last(arrays["y"]), _first_and_last(arrays["x"])], axis=1)


def _stated_transform(attributes: Document) -> Transform | None:
    """The transform that an array's attributes or a grid mapping's state, if any does."""
    for name in (TRANSFORM, "proj:transform", "GeoTransform", "transform"):
        value = attributes.get(name)
        if name == "transform" and "crs" not in attributes:  # The word has other uses.
            continue
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = [float(word) for word in value.replace(",", " ").split()]
        if isinstance(value, list) and len(value) in (6, 9) and all(map(is_number, value)):
            order = (1, 2, 0, 4, 5, 3) if name == "GeoTransform" else range(6)  # GDAL puts each offset first.
            a, b, c, d, e, f = (float(value[place]) for place in order)
            if (a, b, c, d, e, f) == NO_TRANSFORM or a * e == b * d:
                continue
            if name == TRANSFORM and attributes.get("spatial:registration") == "node":  # It locates centres.
                c, f = c - (a + b) / 2, f - (d + e) / 2
            return a, b, c, d, e, f
    return None


def unpacked(array: RawArray, stored: NDArray[Any]) -> NDArray[Any]:
    """The physical values of a coordinate."""
    packing = packing_of(array.attributes, stored.dtype, array.store)
    if packing is None:
        return stored
    return stored.astype(packing.count_dtype).astype(np.float64) * packing.scale + packing.offset


def _first_and_last(array: RawArray) -> NDArray[Any]:
    """The first and the last value of a coordinate. One for each pixel may be large, so only their chunks are read."""
    with refusing_damage(array):
        keys = array.chunk_keys()
        chunks = {key: data for key in {keys[0], keys[-1]} if (data := array.read_chunk(key)) is not None}
        opened = open_in_memory(array.document, chunks)
        return _decoded(array, np.array([opened[(end,) * opened.ndim] for end in (0, -1)]), None).values


def _decoded(array: RawArray, stored: NDArray[Any], name: str | None) -> Coordinate:
    """A coordinate from its stored values."""
    attributes = array.attributes
    if stored.dtype.kind in "Mm":
        is_date = stored.dtype.kind == "M"
        seconds = (stored - np.datetime64("1970-01-01") if is_date else stored) / np.timedelta64(1, "s")
        return Coordinate(seconds, "seconds since 1970-01-01" if is_date else "seconds")
    if stored.dtype.kind not in "iuf":
        labels = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in stored.tolist()]
        return Coordinate(np.array(labels))
    packing = packing_of(attributes, stored.dtype, array.store)
    scale = packing.scale if packing else 1.0
    values = unpacked(array, stored).astype(np.float64)
    if stored.dtype.kind == "f":
        rounding = float(np.spacing(np.abs(stored[np.isfinite(stored)]).max(initial=0)))
    else:
        rounding = 0.0 if scale == 1 else 0.5
    unit = str(attributes.get("units") or "")
    longitude = is_longitude(name) or is_longitude(attributes.get("standard_name")) or unit.lower().endswith("east")
    return Coordinate(values, unit, attributes.get("calendar"), rounding * abs(scale), longitude)
