"""An array's metadata on another grid. Attributes whose meaning is certain follow the grid, and the others go.

- `pixel_size`, `element_size_um`, and funlib's `voxel_size`, `offset`, `axis_names` and `units` follow.
- `resolution` and `pixelResolution`, as N5 and neuroglancer write them, follow if it makes no difference whether x is
  listed first or last.
- Beside `downsamplingFactors`, all those lists of sizes and the offset go.
- `ome`, `multiscales`, `coordinateTransformations`, `coordinateSystems`, `spacing`, and any other list named `offset`,
  `origin` or `scale` go.
- A raster's transform, control points and RPCs follow if the result still has the axes `y` and `x`.

The same holds for a pyramid's levels, and when axes are reordered.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.metadata import AxisNames, Metadata
from tilewright.storage.arrays.regrid import (
    RASTER_ATTRIBUTES,
    TRANSFORM,
    Axis,
    Regrid,
    is_number,
    regridded_layout,
    without_grid,
)
from tilewright.storage.conventions.attributes import is_statistic
from tilewright.storage.conventions.raster_attributes import moved, with_bands

CHANNEL_NAMES = "channel_names"  # The attribute that has a name for each position along the channel axis.
_AXIS_LISTS = ("axis_names", "axes", "units", "types")  # As lists they describe each axis, whatever its scale.


def regridded(
    source: Metadata, regrid: Regrid, shape: Shape, itemsize: int, names: AxisNames, types: Sequence[str]
) -> Metadata:
    """The metadata that the source would have with the result's axes and shape.

    `names` and `types` are those of the source's axes, which an image may state in its stead.
    """
    if not regrid.changes and shape == source.layout.shape:
        return source
    attributes = dict(source.attributes)
    if regrid.changes:
        attributes = _regridded_attributes(attributes, regrid, names, types)
    own_names = regrid.map_axes(source.names or (None,) * regrid.rank, lambda axis: axis.name)
    layout = regridded_layout(source.layout, regrid, shape, itemsize)
    return Metadata(layout, own_names if any(own_names) else None, attributes)


def kept_channel_names(attributes: Document, regrid: Regrid, types: Sequence[str]) -> list[str] | None:
    """The source's names of its channels, unless the result's channels are others. `types` are the source's."""
    names = attributes.get(CHANNEL_NAMES)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return None
    channels = [axis for axis, kind in enumerate(types) if kind == "channel"]
    after = [axis for axis in regrid.axes if axis.origin is None or types[axis.origin] == "channel"]
    if len(names) == 1 and not after:
        return names
    after += [axis for axis in regrid.fixed if axis.origin in channels]
    if after == list(map(Axis, channels)):
        return names
    return after[0].taken(names) if len(after) == len(channels) == 1 else None


def _regridded_attributes(source: Document, regrid: Regrid, names: AxisNames, types: Sequence[str]) -> Document:
    """The attributes that hold on the result's grid."""
    kept = without_grid(source) | _raster_attributes(source, regrid, names, types)
    if regrid.may_crop:
        kept = {key: value for key, value in kept.items() if key.startswith("flag_") or not is_statistic(key)}
    if "band" in names:
        kept = with_bands(kept, regrid.axis_from(names.index("band")))
    kept |= _pixel_sizes(source, {names[axis.origin]: axis for axis in regrid.axes if axis.origin is not None})
    kept.pop(CHANNEL_NAMES, None)
    if channel_names := kept_channel_names(source, regrid, types):
        kept[CHANNEL_NAMES] = channel_names
    for key, value in _per_axis_attributes(source, regrid, types).items():
        if value is None:
            kept.pop(key, None)
        else:
            kept[key] = value
    return kept


def _pixel_sizes(source: Document, axes: Mapping[str | None, Axis]) -> Document:
    """The attributes `pixel_size` and `pixel_size_units` for a result with these of the source's axes, by name."""
    found: Document = {}
    if isinstance(sizes := source.get("pixel_size"), dict):
        found["pixel_size"] = {
            key: float(n) / abs(axes[key].scale) for key, n in sizes.items() if key in axes and is_number(n)
        }
    if isinstance(units := source.get("pixel_size_units"), dict):
        found["pixel_size_units"] = {key: unit for key, unit in units.items() if key in axes}
    for name, axis in axes.items():
        if name and axis.size:
            found.setdefault("pixel_size", {})[name] = axis.size
            found.setdefault("pixel_size_units", {})[name] = "µm"
    return found


def _raster_attributes(source: Document, regrid: Regrid, names: AxisNames, types: Sequence[str]) -> Document:
    """A raster's attributes: all if its rows and columns are as they were, and else those that can be moved."""
    old_axes = {axis.origin: axis for axis in regrid.axes if axis.origin is not None}
    space = [axis for axis in old_axes if types[axis] == "space"]
    if len(old_axes) == regrid.rank and all(axis.is_unchanged for axis in old_axes.values()) and space == sorted(space):
        return {key: source[key] for key in RASTER_ATTRIBUTES if key in source}
    by_name = {names[origin]: axis for origin, axis in old_axes.items() if not axis.is_mixed}
    if not {"y", "x"} <= set(by_name):
        return {}
    rows, columns = by_name["y"], by_name["x"]
    kept = moved(source, (float(rows.scale), float(columns.scale)), (float(rows.shift), float(columns.shift)))
    if _is_numbers(source.get(TRANSFORM)) and len(source[TRANSFORM]) == 6:
        kept[TRANSFORM] = []
        for by_column, by_row, corner in (map(float, source[TRANSFORM][part : part + 3]) for part in (0, 3)):
            corner += by_column * columns.shift + by_row * rows.shift
            kept[TRANSFORM] += [by_column / columns.scale, by_row / rows.scale, corner]
        if source.get("transform") == source[TRANSFORM]:
            kept["transform"] = kept[TRANSFORM]
    return kept


def _per_axis_attributes(source: Document, regrid: Regrid, types: Sequence[str]) -> Document:
    """The lists with an entry for each axis that funlib, N5 and neuroglancer write. None stands for an unknown one.

    funlib's follow the array's order. Other writers list x first or last, so their lists are known only if both
    readings agree.
    """
    is_funlib = "voxel_size" in source and bool({"axis_names", "offset"} & set(source))
    has_offset = is_funlib and isinstance(source.get("offset"), list)

    def follow(
        values: Any, *, sizes: bool = False, signed: bool = False, in_order: bool = is_funlib
    ) -> list[Any] | None:
        if not isinstance(values, list) or (sizes and not _is_numbers(values)):
            return None
        listed = _listed_axes(len(values), types, source.get("axis_names") if is_funlib else None)
        if listed is None or any(axis.origin is None or (sizes and axis.size) for axis in regrid.axes):
            return None
        forward, backward = (
            _followed(each, listed, regrid, sizes=sizes, signed=signed) for each in (values, values[::-1])
        )
        return forward if in_order or forward == backward[::-1] else None

    found: Document = {}
    if [axis.origin for axis in regrid.axes] != list(range(regrid.rank)):
        found |= {key: follow(source[key]) for key in _AXIS_LISTS if isinstance(source.get(key), list)}
    if "downsamplingFactors" in source:  # Writers differ on whether the sizes include them.
        return found
    found["voxel_size"] = follow(source.get("voxel_size"), sizes=True, signed=has_offset)
    if has_offset:
        found["offset"] = follow(_shifted_offset(source, regrid, types))
    found["element_size_um"] = follow(source.get("element_size_um"), sizes=True, in_order=True)
    found["resolution"] = follow(source.get("resolution"), sizes=True, in_order=False)
    stated = source.get("pixelResolution")
    lengths = follow(stated.get("dimensions") if isinstance(stated, dict) else stated, sizes=True, in_order=False)
    found["pixelResolution"] = stated | {"dimensions": lengths} if lengths and isinstance(stated, dict) else lengths
    return found


def _shifted_offset(source: Document, regrid: Regrid, types: Sequence[str]) -> Any:
    """funlib's offset, which is the first voxel's corner, where the result begins. None if that is not known."""
    offset, sizes = source["offset"], source["voxel_size"]
    shifts = {axis.origin: axis.shift for axis in regrid.axes if axis.shift}
    if not shifts:
        return offset
    listed = _listed_axes(len(offset), types, source.get("axis_names"))
    if listed is None or not _is_numbers(offset) or not _is_numbers(sizes) or len(sizes) != len(offset):
        return None
    corners = (corner + size * shifts.get(axis, 0) for axis, corner, size in zip(listed, offset, sizes, strict=True))
    return [int(corner) if corner % 1 == 0 else float(corner) for corner in corners]


def _listed_axes(count: int, types: Sequence[str], funlib_names: Any) -> list[int] | None:
    """The axes that a list of `count` entries is about: all, or those of space. None if it fits neither."""
    axes = list(range(len(types)))
    if count == len(axes):
        return axes
    if isinstance(funlib_names, list) and len(funlib_names) == len(axes):  # A channel's name ends in "^".
        axes = [axis for axis in axes if not str(funlib_names[axis]).endswith("^")]
    else:
        axes = [axis for axis in axes if types[axis] == "space"]
    return axes if count == len(axes) else None


def _followed(values: list[Any], listed: list[int], regrid: Regrid, *, sizes: bool, signed: bool) -> list[Any]:
    """The values of the `listed` axes in the result's order. Those that are `sizes` of a voxel are rescaled.

    Only a `signed` size, which leads on from an offset, changes its sign along a reversed axis.
    """
    by_axis: dict[int | None, Any] = dict(zip(listed, values, strict=True))
    result = []
    for axis in regrid.axes:
        if axis.origin in by_axis:
            value = by_axis[axis.origin]
            if sizes:
                # An int gives a fraction. funlib needs whole numbers to stay so.
                scaled = value / (axis.scale if signed else abs(axis.scale))
                value = int(scaled) if isinstance(value, int) and scaled % 1 == 0 else float(scaled)
            result.append(value)
    return result


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_number, value))
