"""`--pixel-size`, which describes a source as if it had stated those sizes itself.

It takes `0.5um` for all of space, `2,0.5,0.5um` in the source's order, or names, as in `z:2um,t:30s` or a dict.
"""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.core.logs import job_logger
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import is_number
from tilewright.storage.conventions.axes import axis_type, find_image_level
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import with_nodata
from tilewright.storage.conventions.placement import Placement, Transform
from tilewright.storage.conventions.units import PhysicalUnit, ome_unit
from tilewright.tasks.planning.inputs.sources import OpenedArray

log = job_logger(__name__)

_SIZE = re.compile(r"\s*(\+?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*")
_FORMS = "Write 0.5um, or 2,0.5,0.5um for the spatial axes, or z:2um,y:0.5um,x:0.5um,t:30s."


class Size(NamedTuple):
    """The step along one axis."""

    value: float
    unit: PhysicalUnit | None

    def __str__(self) -> str:
        return f"{self.value:g} {self.unit.symbol}" if self.unit else f"{self.value:g}"


@dataclass(frozen=True)
class PixelSizes:
    """What --pixel-size says: sizes in the order of the spatial axes, or else by the names of axes."""

    in_order: tuple[Size, ...]
    by_name: Mapping[str, Size]

    @classmethod
    def parse(cls, value: Any) -> "PixelSizes | None":
        """Checks the option, which is typed words, a number, a sequence or a dict. Returns None if it is not given."""
        if value is None:
            return None
        items: list[tuple[str, Any]]
        if isinstance(value, Mapping):
            items = [(str(name), size) for name, size in value.items()]
        else:
            words = value if isinstance(value, tuple | list) else str(value).split(",")
            parts = (str(word).replace("=", ":").rpartition(":") for word in words)
            items = [(name.strip(), size) for name, _, size in parts]
        names = [name for name, _ in items]
        sizes = [_parse_size(size) for _, size in items]
        if not items or (any(names) and (not all(names) or len(set(names)) < len(names))):
            raise RefusedError(f"--pixel-size must name each of its axes once, or none, unlike {value!r}. {_FORMS}")
        return cls((), dict(zip(names, sizes, strict=True))) if any(names) else cls(tuple(sizes), {})

    def applied(self, array: OpenedArray, placement: Placement | None) -> OpenedArray:
        """The array with these sizes in place of its own. `placement` is that of its image, if it is given as one.

        Axes with no name get those that OME-Zarr would give them, since sizes are kept by name.
        """
        description, metadata = array.description, array.metadata
        if placement is None and (level := find_image_level(array.source.store, len(description.shape))):
            placement = Placement.of_level(level)
        names, types = _names_and_types(description)
        stated = _stated_sizes(metadata, names, placement)
        sizes = _with_units(self._by_axis(names, types, stated), names, types, stated)
        for axis, size in sizes.items():
            if axis in stated and str(stated[axis]) != str(size):
                log.info(f"--pixel-size makes {names[axis]} {size}, where {array.source.store} states {stated[axis]}.")

        if not all(description.axes):
            description = replace(description, axes=tuple(names), types=tuple(types))
            metadata = replace(metadata, names=tuple(names))
            if metadata.layout.zarr_format == 2:  # With named axes, its fill value would come to mean missing.
                stated_nodata = () if description.nodata is None else (description.nodata, *description.more_nodata)
                metadata = with_nodata(metadata, stated_nodata)
        # An image states its other sizes in its group, so that is where a result would lose them.
        metadata = _with_size_attributes(metadata, names, stated | sizes if placement else sizes)
        resized = placement and _resized(placement, sizes)
        return array._replace(metadata=metadata, description=description, placement=resized)

    def by_axis(self, array: OpenedArray) -> dict[int, Size]:
        """The sizes that it gives an array, by the numbers of their axes."""
        names, types = _names_and_types(array.description)
        level = find_image_level(array.source.store, len(names))
        stated = _stated_sizes(array.metadata, names, Placement.of_level(level) if level else None)
        return _with_units(self._by_axis(names, types, stated), names, types, stated)

    def _by_axis(self, names: Sequence[str], types: Sequence[str], stated: Mapping[int, Size]) -> dict[int, Size]:
        """The sizes by the numbers of their axes."""
        for name in self.by_name:
            if name not in names:
                raise RefusedError(f"--pixel-size names the axis {name}, but the source has {', '.join(names)}.")
        if self.by_name:
            return {names.index(name): size for name, size in self.by_name.items()}
        space = [axis for axis, kind in enumerate(types) if kind == "space"]
        if len(self.in_order) == 1 and space:  # It is that of a pixel, so a known distance between slices stays.
            return {axis: self.in_order[0] for axis in space if names[axis] != "z" or axis not in stated}
        if len(self.in_order) != len(space):
            listed = ", ".join(names[axis] for axis in space) or "none"
            raise RefusedError(
                f"--pixel-size has {len(self.in_order)} sizes, but the source's spatial axes are {listed}. {_FORMS}"
            )
        return dict(zip(space, self.in_order, strict=True))


def _parse_size(value: Any) -> Size:
    match = _SIZE.fullmatch(str(value))
    if not match or not 0 < float(match[1]) < math.inf:
        raise RefusedError(f"--pixel-size takes sizes above 0, not {value!r}. {_FORMS}")
    unit = ome_unit(match[2])
    if match[2] and not unit:
        raise RefusedError(f"--pixel-size does not know the unit {match[2]}. Use one such as nm, um, mm, m, ms or s.")
    return Size(float(match[1]), unit)


def _names_and_types(array: ArrayDescription) -> tuple[list[str], list[str]]:
    """The name and the type of each axis. Those with no name are x, y, z, c and t, from the last."""
    unused = [name for name in "tczyx" if name not in array.axes]
    names, types = [name or "" for name in array.axes], list(array.types)
    for axis in reversed(range(len(names))):
        if not names[axis]:
            names[axis] = unused.pop() if unused else f"dim_{axis}"
            types[axis] = axis_type(names[axis]) if len(names[axis]) == 1 else "other"
    return names, types


def _stated_sizes(metadata: Metadata, names: Sequence[str], placement: Placement | None) -> dict[int, Size]:
    """The sizes that the source states, by axis. An image must have a scale, and has 1 where it knows none."""
    stated = {}
    for axis, name in enumerate(names):
        size, unit = None, None
        if placement:
            size, unit = _whole_transform(placement, axis)[0], placement.axes[axis].get("unit")
        else:
            with contextlib.suppress(LookupError, TypeError):
                size = metadata.attributes["pixel_size"][name]
                unit = metadata.attributes["pixel_size_units"][name]
        if size is not None and is_number(size) and (unit or size != 1):
            stated[axis] = Size(size, ome_unit(unit))
    return stated


def _with_units(
    sizes: Mapping[int, Size], names: Sequence[str], types: Sequence[str], stated: Mapping[int, Size]
) -> dict[int, Size]:
    """The sizes, where a bare number has the last unit given for its kind of axis, or else the source's."""
    units: dict[str, PhysicalUnit] = {}
    for axis, (_, unit) in sizes.items():
        if types[axis] == "channel" or (unit and (types[axis] == "time") != (unit.quantity == "duration")):
            raise RefusedError(
                f"--pixel-size cannot give {sizes[axis]} to {names[axis]}, an axis of the type {types[axis]}. {_FORMS}"
            )
    for axis, (_, unit) in [*stated.items(), *sizes.items()]:
        if unit:
            units[types[axis]] = unit
    return {axis: Size(value, unit or units.get(types[axis])) for axis, (value, unit) in sizes.items()}


def _with_size_attributes(metadata: Metadata, names: Sequence[str], sizes: Mapping[int, Size]) -> Metadata:
    own_sizes, own_units = (metadata.attributes.get(key) for key in ("pixel_size", "pixel_size_units"))
    values = dict(own_sizes) if isinstance(own_sizes, dict) else {}
    units = dict(own_units) if isinstance(own_units, dict) else {}
    for axis, size in sizes.items():
        values[names[axis]] = size.value
        units.pop(names[axis], None)
        if size.unit:
            units[names[axis]] = size.unit.symbol
    return replace(metadata, attributes=metadata.attributes | {"pixel_size": values, "pixel_size_units": units})


def _whole_transform(placement: Placement, axis: int) -> tuple[float, float]:
    """The scale and the translation along an axis, with those that all the image's levels share."""
    scale, translation = placement.level_transform.scale[axis], placement.level_transform.translation[axis]
    if shared := placement.image_transform:
        return scale * shared.scale[axis], translation * shared.scale[axis] + shared.translation[axis]
    return scale, translation


def _resized(placement: Placement, sizes: Mapping[int, Size]) -> Placement:
    """A placement with these sizes. Its origin stays if the unit does, and otherwise stays as many pixels away."""
    axes = list(placement.axes)
    scale, translation = map(list, zip(*(_whole_transform(placement, axis) for axis in range(len(axes))), strict=True))
    for axis, size in sizes.items():
        unit = size.unit.ome_name if size.unit else None
        value = size.value * size.unit.ome_multiple if size.unit else size.value
        if scale[axis] and (unit is None or unit != axes[axis].get("unit")):
            translation[axis] *= value / scale[axis]
        scale[axis] = value
        axes[axis] = {key: value for key, value in axes[axis].items() if key != "unit"}
        if unit:
            axes[axis]["unit"] = unit
    shared = placement.image_transform and Transform.from_ome(None, len(axes))  # The identity takes its place.
    return Placement(tuple(axes), Transform(tuple(scale), tuple(translation)), shared)
