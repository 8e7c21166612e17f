"""Sorts what a folder holds into what `--overwrite` deletes and what it keeps, and refuses everything else.

A live job's output is refused too, and so are a level of an image, a coordinate, bounds or grid mapping of anything
that the job reads, and a store that a source links into: see `provenance`. `measure` and `stats` guard their file
alike. The same command finishes a deletion that was interrupted.
"""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tilewright.core.errors import RefusedError, none_if_invalid
from tilewright.storage.arrays.documents import attributes_of, group_attributes
from tilewright.storage.checkpoint.marks import INTENT, has_record, mark_of, read_record
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.conventions.raw_array import read_array_if_valid, read_with_coordinates, referenced_arrays
from tilewright.storage.outputs.overwriting.folder_contents import (
    file_keys,
    folders_and_files,
    has_zarr3_array,
    holds_nodes,
    nodes_in,
)
from tilewright.storage.outputs.overwriting.provenance import GROUP_SIDECARS, image_of_level
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import METADATA_FILES, Store

_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")
_DESKTOP_FILE = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini")  # macOS and Windows leave these anywhere.
_UNFINISHED_WRITE = re.compile(r".*\.[0-9a-f]{32}\.partial")  # As zarr-python's killed writers leave them.
_METADATA_NAMES = {*METADATA_FILES, *GROUP_SIDECARS, "METADATA.ome.xml"}
_MAX_NAMED = 12  # Paths in one message.


class Replacement(NamedTuple):
    """What replacing a store does to its content. Paths are within the store, and "" is the store itself."""

    deleted: list[str]  # The arrays that are deleted.
    kept: list[str]  # The arrays and groups that others added, which stay.


def occupants(store: Store) -> set[str]:
    """The names in a folder that show it to be in use: all but the checkpoint and what desktops leave behind."""
    return {name for name in store.names() if name != CHECKPOINT and not _DESKTOP_FILE.fullmatch(name)}


def needs_overwrite_error(problem: str, replacement: Replacement) -> RefusedError:
    """The refusal of a run that `--overwrite` would allow."""
    deleted, kept = replacement
    if deleted == [""]:
        what = "that array"
    elif deleted:
        what = f"its arrays {_format_paths(deleted)}"
    else:
        what = "its metadata"
    message = f"{problem} Choose another output, or add --overwrite to delete {what}."
    if kept:
        message += f" That keeps {_format_paths(kept)}."
    return RefusedError(message)


def cannot_keep_error(store: Store, path: str, reason: str) -> RefusedError:
    """The refusal of a replacement that would destroy or invalidate what someone added at `path`."""
    arrays = [posixpath.join(path, inner).rstrip("/") for inner in _first_arrays(store.child(path))]
    return RefusedError(
        f"{store} holds {_format_paths(arrays or [path])}, which its job did not write, and {reason}. "
        f"--overwrite deletes no such array. Choose another output, or move {store.path(path)} away."
    )


def plan_replacement(store: Store, listed: Sequence[str] | None, reused: Collection[str] = ()) -> Replacement:
    """Sorts an occupied folder's content into what would be deleted and what would be kept.

    Refuses all but one plain array, or a job's output. `listed` names the job's arrays if the folder is a group that a
    job wrote, and `reused` those that stay as they are.
    """
    names = occupants(store)
    if has_record(store) or ".zarray" in names or has_zarr3_array(store):
        _require_standalone(store)
        _require_only_chunks(store, "")
        return Replacement([""], [])
    if listed and not _is_copy(store, listed):
        return _plan_group_replacement(store, listed, reused)
    if names & {"zarr.json", ".zgroup"}:
        arrays = _format_paths(_first_arrays(store)) or "no array"
        raise RefusedError(
            f"{store} is a Zarr group that is not the output of a Tilewright job, and --overwrite deletes no such "
            f"group. It holds {arrays}. Choose another output, such as {store.path('NAME')}."
        )
    if names:
        not_metadata = names - _METADATA_NAMES
        raise _stray_file_error(store, min(not_metadata or names))
    return Replacement([], [])


def parent_groups(paths: Iterable[str]) -> set[str]:
    """The groups that lead to these paths, with "" for the outermost."""
    groups: set[str] = set()
    for path in paths:
        parts = path.split("/")
        groups.update("/".join(parts[:depth]) for depth in range(len(parts)))
    return groups


def _plan_group_replacement(store: Store, listed: Sequence[str], reused: Collection[str]) -> Replacement:
    """Sorts a group that a job wrote. That job's own arrays go, other arrays stay, and any other file is refused."""
    attributes = attributes_of(store)
    groups = parent_groups([*listed, *reused])
    if "bioformats2raw.layout" in attributes or "bioformats2raw.layout" in (attributes.get("ome") or ()):
        groups.add("OME")
    coordinates = _copied_coordinates(store, listed)
    replacement = Replacement([], [])
    for group in sorted(groups):
        folders, files = folders_and_files(store.child(group))
        strays = (name for name in files if name not in _METADATA_NAMES and not _is_junk_file(name))
        if stray := next(strays, None):
            raise _stray_file_error(store, posixpath.join(group, stray))
        for path in (posixpath.join(group, name) for name in folders if name != CHECKPOINT):
            if path in groups or path in reused:
                continue
            child = store.child(path)
            if path in listed:
                is_own = _is_job_array(child)
            elif CHECKPOINT in child.names():  # Another job's output.
                is_own = False
            else:
                is_own = path in coordinates or _is_level(store, path, listed)
            if is_own:
                _require_only_chunks(store, path)
                replacement.deleted.append(path)
            elif holds_nodes(child):
                replacement.kept.append(path)
            else:
                strays = (key for key in file_keys(child) if not _is_junk_file(posixpath.basename(key)))
                if stray := next(strays, None):
                    raise _stray_file_error(store, f"{path}/{stray}")
    return replacement


def _is_job_array(array: Store) -> bool:
    """Whether a path that a group lists for its job holds that job's array, and not one put there in its place."""
    names = array.names()
    return CHECKPOINT in names or set(METADATA_FILES).isdisjoint(names)


def _is_copy(store: Store, listed: Sequence[str]) -> bool:
    """Whether another program wrote this group from a job's output. xarray copies attributes, but no checkpoint."""
    return not any(_is_job_array(store.child(path)) for path in listed)


def _is_level(store: Store, path: str, listed: Sequence[str]) -> bool:
    """Whether an array is a pyramid level that the group's job wrote."""
    level = store.child(path)
    folder, name = posixpath.split(path)
    if holds_nodes(level) and TILEWRIGHT_ATTRIBUTE not in attributes_of(level):
        return False
    full_resolution = next((store.child(array) for array in listed if posixpath.dirname(array) == folder), None)
    record = none_if_invalid(lambda: read_record(full_resolution)) if full_resolution else None
    if record:
        return name in record.levels
    return image_of_level(level) is not None


def _copied_coordinates(store: Store, listed: Sequence[str]) -> list[str]:
    """The coordinates that a group's job copied from its source."""
    recorded = mark_of(store).get("coordinates")
    if isinstance(recorded, list):
        return [name for name in recorded if isinstance(name, str)]
    # Earlier releases did not record them, but copied just those that the variable refers to.
    return list(read_with_coordinates(store, [*listed, *referenced_arrays(attributes_of(store))]))


def _require_standalone(store: Store) -> None:
    """Refuses an array that the group around it needs, unless it is a job's own output."""
    if has_record(store):
        return
    parent, name = store.split()
    is_in_group = group_attributes(parent, optional=True) is not None
    if image := image_of_level(store):
        role = f"a level of the image {image.group}"
    elif (array := read_array_if_valid(store)) and array.dimensions == [name] and is_in_group:
        role = f"a coordinate of {parent}"
    else:
        return
    raise RefusedError(f"{store} is {role}, and --overwrite deletes no part of one. Choose another output.")


def _require_only_chunks(store: Store, path: str) -> None:
    """Refuses an array's folder that holds anything else, another array included."""
    array = store.child(path)
    half_deleted = array.get(INTENT) is not None  # It may have been a group, which was checked then.
    for key in file_keys(array):
        *folders, name = key.split("/")
        if half_deleted:
            is_zarr = CHECKPOINT in folders or name in _METADATA_NAMES or bool(_CHUNK_NAME.fullmatch(name))
        else:
            is_zarr = key in _METADATA_NAMES or all(map(_CHUNK_NAME.fullmatch, [*folders, name]))
        if not is_zarr and not _is_junk_file(name):
            raise _stray_file_error(store, posixpath.join(path, key))


def _stray_file_error(store: Store, key: str) -> RefusedError:
    """The refusal of a store that holds a file which is no part of Zarr."""
    return RefusedError(
        f"{store} is not just a Zarr store: it holds {key}. It will not be overwritten; "
        "choose another output, or move that away."
    )


def _is_junk_file(name: str) -> bool:
    """Whether a file was left by a desktop or a killed writer, and so may be deleted with its folder."""
    return bool(_DESKTOP_FILE.fullmatch(name) or _UNFINISHED_WRITE.fullmatch(name))


def _first_arrays(store: Store) -> list[str]:
    """The paths of a folder's first arrays: one more than a message names, to show whether there are more."""
    arrays = (node.path for node in nodes_in(store) if node.is_array)
    return list(itertools.islice(arrays, _MAX_NAMED + 1))


def _format_paths(paths: Sequence[str]) -> str:
    """The first few paths, for a message."""
    text = ", ".join(paths[:_MAX_NAMED])
    return f"{text} and more" if len(paths) > _MAX_NAMED else text
