"""Checks that what others added to a group output still has its place and meaning once the group is replaced.

Labels keep the `labels` group that lists them, and a variable its coordinates and its place in the consolidated
metadata. The run is refused if an addition cannot be kept:

- anything, if the new output is a bare array, has another Zarr format, or needs that name;
- labels in a plate that no longer has their image, and a well or an image that the plate's metadata lists;
- a variable, if the length of one of its dimensions changes, or the values or units of one of its coordinates.
"""

import contextlib
import posixpath
import warnings
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tilewright.storage.arrays.documents import attributes_of
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.conventions.raw_array import RawArray, read_with_coordinates
from tilewright.storage.outputs.overwriting.overwrite_guard import Replacement, cannot_keep_error, parent_groups
from tilewright.storage.stores.store import Store

# Together with a coordinate's values, these attributes say where it puts the data.
_PLACING_ATTRIBUTES = ("units", "calendar", "scale_factor", "add_offset", "crs_wkt", "spatial_ref", "GeoTransform")


def require_room(store: Store, kept: Collection[str], written: Collection[str]) -> None:
    """Refuses if the new job, which writes these arrays and files, leaves no place for something that is kept."""
    groups = parent_groups(written)
    for path in kept:
        if path in written or path in groups:
            raise cannot_keep_error(store, path, "this job would write there")
        group = posixpath.dirname(path)
        if group not in groups:
            raise cannot_keep_error(store, path, f"the new output has no group {group} to keep it in")
    for member in _listed_members(store, parent_groups(kept)):
        for path in kept:
            if f"{member}/".startswith(f"{path}/"):
                raise cannot_keep_error(store, path, "the new plate or well would no longer list it")


def require_same_format(store: Store, kept: Collection[str], zarr_format: int) -> None:
    """Refuses a change of Zarr format, after which readers would pass over what is kept."""
    names = store.names()
    if "zarr.json" in names:
        old_format = 3
    elif ".zgroup" in names:
        old_format = 2
    else:
        return
    if kept and old_format != zarr_format:
        raise cannot_keep_error(
            store, min(kept), f"the group would change from Zarr format {old_format} to {zarr_format}"
        )


def with_needed_coordinates(store: Store, replacement: Replacement, new: Mapping[str, RawArray]) -> Replacement:
    """The replacement, changed to keep the coordinates of added variables too.

    Refuses if the `new` arrays would put those variables on another grid.
    """
    lengths = {name: length for array in new.values() for name, length in array.lengths.items()}
    needed: set[str] = set()
    for path in replacement.kept:
        for name, array in read_with_coordinates(store, [path]).items():
            for dimension, length in array.lengths.items():
                if lengths.get(dimension, length) != length:
                    reason = f"the length of its dimension {dimension} would go from {length} to {lengths[dimension]}"
                    raise cannot_keep_error(store, path, reason)
            is_copied_coordinate = name in replacement.deleted and TILEWRIGHT_ATTRIBUTE not in array.attributes
            if is_copied_coordinate:
                if name not in new:
                    needed.add(name)
                elif not same_coordinate(array, new[name]):
                    raise cannot_keep_error(store, path, f"this job would change its coordinate {name}")
    deleted = [path for path in replacement.deleted if path not in needed]
    return Replacement(deleted, kept=[*replacement.kept, *sorted(needed)])


def same_coordinate(old: RawArray, new: RawArray) -> bool:
    """Whether two coordinates put the data in the same places."""
    if any(old.attributes.get(key) != new.attributes.get(key) for key in _PLACING_ATTRIBUTES):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            before, after = (np.asarray(array.load()[...]) for array in (old, new))
    except OSError:
        raise
    except Exception:  # zarr-python raises many kinds for a damaged chunk.
        return False
    both_float = before.dtype.kind == after.dtype.kind == "f"
    return np.array_equal(before, after, equal_nan=both_float)


def _listed_members(store: Store, groups: Collection[str]) -> Iterator[str]:
    """The paths of the wells and images that the OME-Zarr metadata of these groups lists."""
    for group in groups:
        attributes = attributes_of(store.child(group))
        for kind, key in (("plate", "wells"), ("well", "images")):
            with contextlib.suppress(LookupError, TypeError):
                for member in attributes.get("ome", attributes)[kind][key]:
                    yield posixpath.join(group, member["path"])
