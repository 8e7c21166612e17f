"""A group of a NetCDF file as the dataset that xarray makes of it, with the coordinates that it inherits."""

import functools
import os
import posixpath
from dataclasses import replace
from typing import Any

from tilewright.storage.conventions.raw_array import REFERENCE_ATTRIBUTES, referenced_arrays
from tilewright.storage.formats.array_file import refusing_corrupt_file
from tilewright.storage.formats.netcdf import netcdf3, netcdf4
from tilewright.storage.formats.netcdf.decoding import joined_characters, unpacked_coordinate
from tilewright.storage.formats.netcdf.header import NetcdfGroup, NetcdfVariable
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.store import Version

_MAX_CACHED_GROUPS = 64


def find_member(path: str, inner_path: str) -> NetcdfGroup | NetcdfVariable | None:
    """The dataset or the variable at a path within a file as it is now. A damaged file is refused."""
    version = version_of(os.stat(path))
    with refusing_corrupt_file(path):
        if _stored_group(path, version, inner_path):
            return _dataset(path, version, inner_path)
        group_path, name = posixpath.split(inner_path)
        if _stored_group(path, version, group_path):
            return _dataset(path, version, group_path).variables.get(name)
    return None


@functools.lru_cache(_MAX_CACHED_GROUPS)
def _stored_group(path: str, version: Version, group_path: str) -> NetcdfGroup | None:
    """The group at a path within a file, or None. It is read once for each version of the file."""
    if not group_path:
        is_classic = netcdf3.read_signature(path) in netcdf3.SIGNATURES
        return netcdf3.read_root(path) if is_classic else netcdf4.read_group(path, "")
    parent_path, name = posixpath.split(group_path)
    parent = _stored_group(path, version, parent_path)
    return netcdf4.read_group(path, group_path) if parent and name in parent.subgroups else None


@functools.lru_cache(_MAX_CACHED_GROUPS)
def _dataset(path: str, version: Version, group_path: str) -> NetcdfGroup:
    """A group with all that its variables refer to, and with their values as a Zarr store would hold them."""
    group = _stored_group(path, version, group_path)
    assert group
    variables = _with_references(path, version, group_path, group)
    # To xarray, what one variable lists as a coordinate is one of every variable that has its dimensions.
    stated = [group.attributes, *(variable.attributes for variable in variables.values())]
    listed = (name for each in stated for name in str(each.get("coordinates", "")).split())
    auxiliary = [name for name in dict.fromkeys(listed) if name in variables]
    attributes = group.attributes | ({"coordinates": " ".join(auxiliary)} if auxiliary else {})

    # Characters are joined along a dimension only if nothing else uses it.
    other_dimensions = set(variables)
    for variable in variables.values():
        other_dimensions.update(variable.dimensions[:-1] if variable.dtype.kind == "S" else variable.dimensions)
    coordinates = {*auxiliary, *(name for name, variable in variables.items() if name in variable.dimensions)}
    coordinates.update(str(variable.attributes.get("bounds")) for variable in variables.values())
    for name, variable in variables.items():
        if variable.dtype == "S1" and variable.dimensions and variable.dimensions[-1] not in other_dimensions:
            variables[name] = joined_characters(variable)
        elif name in coordinates:
            variables[name] = unpacked_coordinate(variable)
    return replace(group, attributes=attributes, variables=variables)


def _with_references(path: str, version: Version, group_path: str, group: NetcdfGroup) -> dict[str, NetcdfVariable]:
    """A group's variables, and those of other groups that they refer to. Each is referred to by its bare name.

    One from another group is left out if its name is taken, or if a dimension of the same name has another length.
    """
    variables = dict(group.variables)
    homes = dict.fromkeys(variables, group_path)  # The group that holds each.
    lengths = {name: n for each in variables.values() for name, n in zip(each.dimensions, each.shape, strict=True)}
    queue = list(variables)
    for name in queue:  # It grows meanwhile.
        variable = variables[name]
        bare_names = {}
        for reference in (*variable.dimensions, *referenced_arrays(variable.attributes)):
            if (found := _resolve(path, version, homes[name], reference)) is None:
                continue
            (home, other), bare_name = found, posixpath.basename(reference)
            other_lengths = dict(zip(other.dimensions, other.shape, strict=True))
            fits = all(lengths.get(dimension, length) == length for dimension, length in other_lengths.items())
            if fits and bare_name not in variables and bare_name not in group.subgroups:
                variables[bare_name], homes[bare_name] = other, home
                lengths |= other_lengths
                queue.append(bare_name)
            if homes.get(bare_name) == home and bare_name != reference:
                bare_names[reference] = bare_name
        if bare_names:
            variables[name] = replace(variable, attributes=_renamed(variable.attributes, bare_names))
    return variables


def _resolve(path: str, version: Version, group_path: str, reference: str) -> tuple[str, NetcdfVariable] | None:
    """The variable that a reference in a group means, and the path of its own group.

    By the CF conventions a reference is a path, or else a name to look for in the group and then in those above.
    """
    if "/" in reference:
        home, name = posixpath.split(posixpath.normpath(posixpath.join("/", group_path, reference)).lstrip("/"))
        group = _stored_group(path, version, home)
        return (home, group.variables[name]) if group and name in group.variables else None
    redefined: set[str] = set()  # The dimensions that mean something else in the groups above.
    while group := _stored_group(path, version, group_path):
        if variable := group.variables.get(reference):
            is_shadowed = redefined.intersection((reference, *variable.dimensions))
            return None if is_shadowed else (group_path, variable)
        if not group_path:
            break
        redefined |= group.dimensions
        group_path = posixpath.dirname(group_path)
    return None


def _renamed(attributes: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """The attributes, with other names in their references. A name may end with a colon, as in "crs: x y"."""
    words = new_names | {f"{old}:": f"{new}:" for old, new in new_names.items()}
    return attributes | {
        key: " ".join(words.get(word, word) for word in attributes[key].split())
        for key in REFERENCE_ATTRIBUTES
        if isinstance(attributes.get(key), str)
    }
