"""Reads NetCDF-4: its structure through h5netcdf, and its values through h5py.

NetCDF's own library is not safe among threads. h5netcdf would load a whole variable to pad a part of it.
"""

import functools
import itertools
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Shape
from tilewright.storage.formats.array_file import import_optional
from tilewright.storage.formats.cf_attributes import decode_text
from tilewright.storage.formats.hdf5_access import find_node, open_hdf5, read_unit, require_readable
from tilewright.storage.formats.netcdf.header import NetcdfGroup, NetcdfVariable

_EXTRA = "netcdf"
# The attributes that NetCDF's libraries put on the root group, or in older files only on variables.
_MARKS = ("_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates")
_BARE_DIMENSION = b"This is a netCDF dimension"  # Begins the NAME of a dimension that has no coordinate.
_MAX_INSPECTED = 256  # The most groups and datasets that are searched for those.
_NON_COORDINATE_PREFIX = "_nc4_non_coord_"  # Begins the stored name of a variable that is named like a dimension.


def is_marked(path: str) -> bool:
    """Whether an HDF5 file shows that a NetCDF library wrote it."""
    inspected = itertools.count(1)

    def inspect(_: str, node: Any) -> bool | None:
        """The answer, or None to go on."""
        name = node.attrs.get("NAME") if "CLASS" in node.attrs else None
        if any(mark in node.attrs for mark in _MARKS) or (isinstance(name, bytes) and name.startswith(_BARE_DIMENSION)):
            return True
        return False if next(inspected) >= _MAX_INSPECTED else None

    with open_hdf5(path) as file:
        return bool(inspect("", file) or file.visititems(inspect))


def read_group(path: str, group_path: str) -> NetcdfGroup:
    """The group at a path within the file. The root's is empty."""
    h5netcdf, h5py = import_optional("h5netcdf", _EXTRA, path), import_optional("h5py", _EXTRA, path)
    # "sort" names the axes of a plain HDF5 dataset as NetCDF's own library does.
    with open_hdf5(path, _EXTRA) as file, h5netcdf.File(file, "r", backend="h5py", phony_dims="sort") as root:
        find_node(file, path, group_path)  # It refuses a link to another file.
        group = root[group_path] if group_path else root
        lengths: dict[str, int] = {}  # Kept, since that of an unlimited dimension takes a look at each variable.
        variables = {}
        for name, variable in group.variables.items():
            dimensions = tuple(variable.dimensions)
            if not lengths.keys() >= set(dimensions):
                lengths.update(zip(dimensions, variable.shape, strict=True))
            shape = tuple(int(lengths[dimension]) for dimension in dimensions)
            location = posixpath.join("/", group_path, _NON_COORDINATE_PREFIX + name)
            if location not in file:
                location = posixpath.join("/", group_path, name)
            attributes = _attributes(variable.attrs)
            try:
                dataset = _open_checked(file, path, location, shape)
            except RefusedError as error:
                unit, padding, refusal = shape, None, str(error)
            else:
                unit, padding, refusal = read_unit(dataset), _padding(dataset, attributes, path), ""
            dtype = np.dtype(file[location].dtype.str)  # Without h5py's notes, such as an enumeration's names.
            read = functools.partial(_read, path, location, padding)
            is_user_defined = dtype.kind in "VO" and not h5py.check_string_dtype(file[location].dtype)
            has_records = bool(shape) and file[location].maxshape[0] is None
            variables[name] = NetcdfVariable(
                dimensions, shape, dtype, attributes, unit, read, refusal, is_user_defined, has_records
            )
        return NetcdfGroup(_attributes(group.attrs), frozenset(group.dimensions), variables, tuple(group.groups))


def _open_checked(file: Any, path: str, location: str, shape: Shape) -> Any:
    """A variable's dataset. Refuses one that cannot be read, or that does not fit the lengths of its dimensions."""
    dataset = find_node(file, path, location.lstrip("/"))
    require_readable(dataset, path, allow_text=True)
    fits = len(shape) == dataset.ndim and all(
        stored == length or (stored < length and limit is None)
        for stored, length, limit in zip(dataset.shape, shape, dataset.maxshape, strict=True)
    )
    if not fits:
        raise RefusedError(
            f"{path}{location} has the shape {dataset.shape}, but dimensions of those names have {shape} in its group. "
            "Give each dimension a name of its own."
        )
    return dataset


def _padding(dataset: Any, attributes: dict[str, Any], path: str) -> Any:
    """What NetCDF's own library reads where a variable is shorter than an unlimited dimension."""
    if dataset.dtype.kind in "OS":
        return b""
    h5py = import_optional("h5py", _EXTRA, path)
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    defaults = import_optional("h5netcdf.legacyapi", _EXTRA, path).default_fillvals
    return attributes.get("_FillValue", defaults.get(dataset.dtype.str[1:], 0))


def _read(path: str, location: str, padding: Any, box: Box) -> NDArray[Any]:
    with open_hdf5(path, _EXTRA) as file:
        dataset = file[location]
        values = np.asarray(dataset[box.slices()], dataset.dtype.str)
    if values.shape != box.shape:
        stored, values = values, np.full(box.shape, padding, values.dtype)
        values[Box.whole(stored.shape).slices()] = stored
    if values.dtype.kind == "O":
        return np.array([text.decode() for text in values.flat], object).reshape(box.shape)
    return values


def _attributes(stated: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decode_text(item) if isinstance(item, str | bytes) else item for name, item in stated.items()}
