"""Makes the arrays of an output dataset that no job computes: copied as they are, or moved to a new grid."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document, dump_json
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import XARRAY_NAMES, Metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.arrays.regrid import Axis, Regrid, without_grid
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, is_statistic, json_safe
from tilewright.storage.conventions.axis_spellings import direction_of, with_ambiguous_names
from tilewright.storage.conventions.datasets.conversion import convert_format
from tilewright.storage.conventions.datasets.slicing import SlicedArray, slice_array
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.raster_attributes import moved_grid_mapping
from tilewright.storage.conventions.raw_array import RawArray, refusing_damage

# The attributes of a coordinate that do not carry over to new values.
_STALE_AFTER_RESAMPLING = ("bounds", "climatology", "_FillValue", "missing_value", "resolution", XARRAY_NAMES)


class Resampling(NamedTuple):
    """How a job rescales, cuts or rotates one dimension."""

    axis: Axis  # With the dimension's length in the result, and 0 for an origin.
    is_dropped: bool = False  # The result has one element of it, and not the dimension itself.

    @classmethod
    def of(cls, axis: Axis, length: int) -> "Resampling | None":
        """What a result's axis of this length does to its dimension. None for a new one."""
        return None if axis.origin is None else cls(axis._replace(origin=0, length=length))


# For each dimension that a job changes, by name: how it is rescaled or cut, or None if it is gone or new.
DimensionChanges = dict[str | None, Resampling | None]


def dimension_changes(before: Sequence[str | None], result: Metadata, regrid: Regrid) -> DimensionChanges:
    """The dimensions that a job rescales, cuts, drops or adds. `before` names those of its source."""
    if not regrid.changes:
        return {}
    changes: DimensionChanges = dict.fromkeys(before)  # Each is gone, unless the result has it.
    for name, axis, length in zip(result.names or (), regrid.axes, result.layout.shape, strict=True):
        changes[name] = Resampling.of(axis, length)
        if axis.is_unchanged:
            del changes[name]
    return changes | fixed_dimensions(before, regrid)


def fixed_dimensions(before: Sequence[str | None], regrid: Regrid) -> DimensionChanges:
    """The dimensions of which a job takes one element. Their coordinates become single values, as in xarray."""
    return {
        before[axis.origin]: Resampling(axis._replace(origin=0), is_dropped=True)
        for axis in regrid.fixed
        if axis.origin is not None and not axis.is_mixed
    }


class ArrayFiles(NamedTuple):
    """A small Zarr array in memory. Both parts are keyed by paths within the array."""

    documents: dict[str, bytes]  # Its metadata files.
    chunks: dict[str, bytes]


def build_coordinate(name: str, values: NDArray[np.float64], attributes: Document, zarr_format: int) -> ArrayFiles:
    """A coordinate along the dimension `name`, as one uncompressed chunk."""
    layout = Layout.plain(values.shape, values.dtype, values.shape, np.float64(np.nan).tobytes(), zarr_format)
    return ArrayFiles(encode_metadata(Metadata(layout, (name,), attributes)), {layout.key((0,)): values.tobytes()})


def regrid_coordinate(array: RawArray, changes: DimensionChanges, dimensions: Sequence[str | None]) -> RawArray | None:
    """A coordinate on the result's grid, or None if it cannot be moved there.

    Any can be cut. Only one that has one axis, and strictly rises or falls, can be rescaled. `dimensions` are those
    of the source variable that it goes with, for a grid mapping, which has none of its own.
    """
    own_changes = [changes[name] for name in array.dimensions if name in changes]
    if not own_changes:
        return _on_moved_grid(array, changes, dimensions)
    resampling = own_changes[0]
    if all(change and change.axis.picks for change in own_changes):
        picked = {name: change for name, change in changes.items() if change}
        with refusing_damage(array):
            dropped = [name for name, change in picked.items() if change.is_dropped]
            return slice_array(array, {name: change.axis.indices for name, change in picked.items()}, dropped)
    if len(array.dimensions) > 1 or resampling is None or resampling.is_dropped or resampling.axis.is_mixed:
        return None
    with refusing_damage(array):
        values = array.load()[...]
    resampled = _resample(values, resampling)
    if resampled is None and _is_longitude(array):
        resampled = _resample_across_seam(values, resampling)
    if resampled is None:
        return None
    if (size := resampling.axis.size) and not np.allclose(np.abs(np.diff(resampled)), size, rtol=1e-3):
        return None  # The pixels have another size now, as the planes of a deskewed scan do.
    attributes = {
        key: value
        for key, value in array.attributes.items()
        if key not in _STALE_AFTER_RESAMPLING and not is_statistic(key)
    }
    files = build_coordinate(array.dimensions[0], resampled, attributes, array.document["zarr_format"])
    return RawArray.from_files(array.store, files.documents, files.chunks.get)


def _on_moved_grid(array: RawArray, changes: DimensionChanges, dimensions: Sequence[str | None]) -> RawArray:
    """An array along no changed dimension. It may be a grid mapping, whose transform is the old grid's."""
    rows, columns = (changes.get(name, Resampling(Axis(0))) for name in _plane(dimensions))
    if not any(changes.values()) and rows and columns:
        return array
    moved = {}
    if rows and columns and not any(change and change.axis.is_mixed for change in changes.values()):
        axes = rows.axis, columns.axis
        scale, start = (float(axes[0].scale), float(axes[1].scale)), (float(axes[0].shift), float(axes[1].shift))
        moved = moved_grid_mapping(array.attributes, scale, start)
    return replace(array, attributes=without_grid(array.attributes) | moved)


def _plane(dimensions: Sequence[str | None]) -> Sequence[str | None]:
    """The dimensions that are a raster's rows and columns: by their names, or else the last two."""
    directions = with_ambiguous_names(dimensions, list(map(direction_of, dimensions)))
    named = dict(zip(directions, dimensions, strict=True))
    if "y" in named and "x" in named:
        return named["y"], named["x"]
    return dimensions[-2:] if len(dimensions) > 1 else ("y", "x")


def _resample(values: NDArray[Any], resampling: Resampling) -> NDArray[np.float64] | None:
    """Interpolates a coordinate linearly at the new pixels' centres. None unless it is numeric and monotonic."""
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return None
    values = values.astype(np.float64)
    steps = np.diff(values)
    if not ((steps > 0).all() or (steps < 0).all()):
        return None
    axis = resampling.axis
    centres = (np.arange(axis.length) + 0.5) / float(axis.scale) - 0.5 + float(axis.shift)  # As indices of the source.
    below = centres.astype(int).clip(0, len(steps) - 1)  # Beyond either end, the nearest step carries on.
    resampled: NDArray[np.float64] = values[below] + steps[below] * (centres - below)
    return resampled


def _is_longitude(array: RawArray) -> bool:
    units = str(array.attributes.get("units", "")).lower()
    return units.startswith(("degrees_e", "degree_e")) or (not units and array.dimensions[0] in ("lon", "longitude"))


def _resample_across_seam(longitudes: NDArray[Any], resampling: Resampling) -> NDArray[np.float64] | None:
    """Resamples longitudes that jump from 360 to 0, or from 180 to -180, and keeps them in the same range."""
    if longitudes.dtype.kind not in "iuf":
        return None
    resampled = _resample(np.unwrap(longitudes.astype(np.float64), period=360), resampling)
    if resampled is None:
        return None
    west = -180 if longitudes.min() < 0 else 0
    return (resampled - west) % 360 + west


def add_copies(contents: GroupContents, arrays: Mapping[str, RawArray], zarr_format: int) -> None:
    """Adds copies of these arrays to an output group. Chunks are read one at a time, and only when needed."""
    for name, array in arrays.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                _add_copy(contents, name, array, zarr_format)
        except (OSError, RefusedError):
            raise
        except Exception as error:  # zarr-python raises many kinds.
            raise RefusedError(f"Cannot read {array.store}, which must go with the result: {error}") from None


def _add_copy(contents: GroupContents, name: str, array: RawArray, zarr_format: int) -> None:
    attributes = json_safe({key: value for key, value in array.attributes.items() if key != TILEWRIGHT_ATTRIBUTE})
    array = replace(array, attributes=attributes)
    if array.document["zarr_format"] != zarr_format:
        if array.chunk_reader and not isinstance(array, SlicedArray):  # It was interpolated.
            attributes = {key: value for key, value in attributes.items() if key != XARRAY_NAMES}
            contents.add_array(name, *build_coordinate(array.dimensions[0], array.load()[...], attributes, zarr_format))
            return
        array = convert_format(array, zarr_format)
    if zarr_format == 3:
        document = array.document | {"attributes": array.attributes}
        if XARRAY_NAMES in array.attributes:  # Some writers keep to Zarr 2's way, which xarray does not read here.
            document["dimension_names"] = array.dimensions
            document["attributes"] = {key: value for key, value in array.attributes.items() if key != XARRAY_NAMES}
        contents.documents[f"{name}/zarr.json"] = dump_json(document)
    else:
        contents.documents[f"{name}/.zattrs"] = dump_json(array.attributes)
        contents.documents[f"{name}/.zarray"] = dump_json(array.document)
    for key in array.chunk_keys():
        contents.chunks[f"{name}/{key}"] = functools.partial(array.read_chunk, key)
