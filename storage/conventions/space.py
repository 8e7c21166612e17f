"""Recognises the axes of space and time, by OME-Zarr's types, the CF attributes of coordinates, and names."""

import re
from typing import NamedTuple

from tilewright.storage.arrays.documents import Document, is_inner_path
from tilewright.storage.arrays.metadata import AxisNames
from tilewright.storage.conventions.axes import OTHER, axis_type, image_axes
from tilewright.storage.conventions.axis_spellings import (
    Direction,
    direction_of,
    is_latitude,
    is_longitude,
    with_ambiguous_names,
)
from tilewright.storage.conventions.datasets.dataset import find_variable
from tilewright.storage.conventions.raw_array import RawArray
from tilewright.storage.conventions.units import parse_unit
from tilewright.storage.stores.store import Store

_HORIZONTAL_STANDARD_NAME = re.compile(r"(?:grid_)?(?:latitude|longitude)|projection_[yx]_(?:angular_)?coordinate")
_VERTICAL_STANDARD_NAME = re.compile(r"depth|height|altitude|.*pressure|model_level_number|(?:atmosphere|ocean)_.*")
_LEVEL_NAME = re.compile(r".*(?:lev|depth|height|alt|pres|layer|sigma).*", re.IGNORECASE)


class AxisTypes(NamedTuple):
    """What an array's axes are."""

    types: tuple[str, ...]  # For each axis: time, channel, space or other.
    knows_space: bool  # Two or more axes were recognised as space. Otherwise none has the type other.


class Coordinates:
    """The arrays beside a variable of a dataset. An array that is no variable has none."""

    def __init__(self, store: Store) -> None:
        self._variable = find_variable(store)
        own = RawArray.read(store) if self._variable else None
        self._listed = str(own.attributes.get("coordinates", "")).split() if own else []
        self._arrays: dict[str, RawArray | None] = {}

    def named(self, name: str | None) -> RawArray | None:
        """The dataset's array of this name."""
        if not (self._variable and name and is_inner_path(name)) or "/" in name or name == self._variable.name:
            return None
        if name not in self._arrays:
            self._arrays[name] = RawArray.read(self._variable.store.child(name))
        return self._arrays[name]

    def along(self, axis: str | None) -> RawArray | None:
        """The coordinate of an axis: the array with its name, or else one that the variable lists for its place."""
        array = self.named(axis)
        if array and array.dimensions == [axis]:
            return array
        for array in self.listed():
            if array.dimensions == [axis] and str(array.attributes.get("axis")).upper() in ("T", "Z", "Y", "X"):
                return array
        return None

    def listed(self) -> list[RawArray]:
        """The arrays that the variable's attribute `coordinates` names."""
        return [array for name in self._listed if (array := self.named(name))]

    def curvilinear(self) -> dict[Direction, RawArray]:
        """The latitude and the longitude of each pixel, if the variable has those in place of one for each axis."""
        found = {}
        for name in self._listed:
            array = self.named(name)
            if array and len(array.dimensions) > 1 and _is_geographic(name, array.attributes):
                found[_horizontal_direction(array.attributes) or direction_of(name) or "y"] = array
        return found


def find_axis_types(store: Store, names: AxisNames, *, format_1: bool = False) -> AxisTypes:
    """The types of an array's axes. What OME-Zarr states outranks a coordinate's attributes, and those a name.

    If fewer than two axes are recognised as space, all but time and channels are space. So it always was in format 1.
    """
    stated = [axis.get("type") for axis in image_axes(store, len(names))]
    types = [str(kind or axis_type(name)) for kind, name in zip(stated, names, strict=True)]
    is_space = [False] * len(names)
    if not format_1 and any(names):
        coordinates = Coordinates(store)
        for axis, direction in enumerate(find_directions(names, coordinates)):
            if not stated[axis] and _is_time(coordinates.along(names[axis])):
                types[axis] = "time"
            is_space[axis] = types[axis] == "space" and bool(stated[axis] or direction)
    knows_space = sum(is_space) >= 2
    for axis, kind in enumerate(types):
        if kind not in ("time", "channel"):
            types[axis] = OTHER if knows_space and not is_space[axis] else "space"
    return AxisTypes(tuple(types), knows_space)


def find_directions(names: AxisNames, coordinates: Coordinates) -> list[Direction | None]:
    """For each axis that its coordinate or its name shows to be one of space, its direction."""
    attributes = [array.attributes if (array := coordinates.along(name)) else {} for name in names]
    known = [_horizontal_direction(each) or direction_of(name) for name, each in zip(names, attributes, strict=True)]
    directions = with_ambiguous_names(names, known)
    curvilinear = list(coordinates.curvilinear().values())
    if curvilinear and not {"y", "x"} <= set(directions):
        rows, columns = curvilinear[0].dimensions[-2:]
        directions = [
            "y" if name == rows else "x" if name == columns else direction
            for name, direction in zip(names, directions, strict=True)
        ]
    in_degrees = bool(curvilinear) or any(map(_is_geographic, names, attributes))
    for axis, (name, each) in enumerate(zip(names, attributes, strict=True)):
        if not _horizontal_direction(each) and _is_vertical(each):
            directions[axis] = None if in_degrees or _is_level(name, each) else "z"
        elif in_degrees and directions[axis] == "z" and str(name).lower() != "z":  # Such as an ocean model's z_t.
            directions[axis] = None
    return directions


def _horizontal_direction(attributes: Document) -> Direction | None:
    """The direction that a coordinate's attributes state, if that is y or x."""
    axis, standard_name = str(attributes.get("axis")).lower(), str(attributes.get("standard_name"))
    units = str(attributes.get("units")).lower()
    if axis in ("y", "x"):
        return direction_of(axis)
    if _HORIZONTAL_STANDARD_NAME.fullmatch(standard_name):
        return "y" if "latitude" in standard_name or "_y_" in standard_name else "x"
    if re.fullmatch(r"degrees?[_ ]?(?:north|n)", units):
        return "y"
    return "x" if re.fullmatch(r"degrees?[_ ]?(?:east|e)", units) else None


def _is_geographic(name: str | None, attributes: Document) -> bool:
    """Whether a coordinate is a latitude or a longitude."""
    if any(is_latitude(word) or is_longitude(word) for word in (name, attributes.get("standard_name"))):
        return True
    return bool(_horizontal_direction(attributes)) and parse_unit(attributes.get("units")).quantity == "angle"


def _is_vertical(attributes: Document) -> bool:
    """Whether a coordinate is vertical, in any of the ways in which the CF conventions say so."""
    return (
        str(attributes.get("axis")).upper() == "Z"
        or "positive" in attributes
        or parse_unit(attributes.get("units")).quantity == "pressure"
        or bool(_VERTICAL_STANDARD_NAME.fullmatch(str(attributes.get("standard_name"))))
    )


def _is_level(name: str | None, attributes: Document) -> bool:
    """Whether a vertical coordinate counts levels of an atmosphere or an ocean, rather than the slices of a volume."""
    positive, standard_name = str(attributes.get("positive")).lower(), str(attributes.get("standard_name"))
    if parse_unit(attributes.get("units")).quantity == "pressure" or positive == "down":
        return True
    has_level_standard_name = bool(_VERTICAL_STANDARD_NAME.fullmatch(standard_name))
    if direction_of(name) == "z":
        return has_level_standard_name and standard_name not in ("height", "altitude")
    return has_level_standard_name or positive == "up" or bool(_LEVEL_NAME.fullmatch(str(name)))


def _is_time(coordinate: RawArray | None) -> bool:
    """Whether a coordinate is one of time, by its attributes or its type."""
    if coordinate is None:
        return False
    attributes, dtype = coordinate.attributes, coordinate.document.get("data_type") or coordinate.document.get("dtype")
    return (
        str(attributes.get("axis")).upper() == "T"
        or attributes.get("standard_name") in ("time", "forecast_reference_time")
        or " since " in str(attributes.get("units"))
        or bool(re.search(r"datetime64|M8", str(dtype)))
    )
