"""Sorts what a folder holds into what `--overwrite` deletes and what it keeps, and refuses everything else."""

import itertools
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright.core.errors import RefusedError, if_sound
from tilewright.storage.arrays.documents import attributes_of, group_attributes
from tilewright.storage.checkpoint.marks import INTENT, has_record, mark_of, read_record
from tilewright.storage.conventions.attributes import ATTRIBUTE
from tilewright.storage.conventions.raw_array import referenced, sound_array, with_coordinates
from tilewright.storage.outputs.provenance import GROUP_SIDECARS, image_levels
from tilewright.storage.stores.remote.stores import Bucket
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import METADATA_FILES, Store

_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")
_DESKTOP_FILE = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini")  # macOS and Windows leave these anywhere.
_UNFINISHED_WRITE = re.compile(r".*\.[0-9a-f]{32}\.partial")  # As zarr-python's killed writers leave them.
_METADATA = {*METADATA_FILES, *GROUP_SIDECARS, "METADATA.ome.xml"}
_MOST_NAMED = 12


class Replacement(NamedTuple):
    """What replacing a store does to its content. Paths are within the store, and "" is the store itself."""

    deleted: list[str]  # Arrays.
    kept: list[str]  # Arrays and groups that others added.


def occupants(store: Store) -> set[str]:
    """The names in a folder, but for those that an unused one may have."""
    return {name for name in store.names() if name != CHECKPOINT and not _DESKTOP_FILE.fullmatch(name)}


def in_the_way(problem: str, replacement: Replacement) -> RefusedError:
    """The refusal of a run that `--overwrite` would allow."""
    deleted, kept = replacement
    what = "that array" if deleted == [""] else f"its arrays {_some(deleted)}" if deleted else "its metadata"
    return RefusedError(
        f"{problem} Choose another output, or add --overwrite to delete {what}."
        + (f" That keeps {_some(kept)}." if kept else "")
    )


def cannot_keep(store: Store, path: str, reason: str) -> RefusedError:
    """The refusal of a replacement that would destroy or spoil what someone added."""
    arrays = [posixpath.join(path, inner).rstrip("/") for inner in _first_arrays(store.child(path))]
    return RefusedError(
        f"{store} holds {_some(arrays or [path])}, which its job did not write, and {reason}. "
        f"--overwrite deletes no such array. Choose another output, or move {store.path(path)} away."
    )


def survey(store: Store, listed: Sequence[str] | None, reused: Collection[str] = ()) -> Replacement:
    """Sorts an occupied folder's content. Refuses all but one plain array, or a job's output.

    `listed` names the job's arrays if it is a group that a job wrote, and `reused` those that stay as they are.
    """
    names = occupants(store)
    if has_record(store) or ".zarray" in names or _describes_array(store.get("zarr.json") or b""):
        _require_plain(store)
        _require_only_chunks(store, "")
        return Replacement([""], [])
    if listed and not _is_copy(store, listed):
        return _survey_group(store, listed, reused)
    if names & {"zarr.json", ".zgroup"}:
        arrays = _first_arrays(store)
        raise RefusedError(
            f"{store} is a Zarr group that is not the output of a Tilewright job, and --overwrite deletes no such "
            f"group. It holds {_some(arrays) or 'no array'}. Choose another output, such as {store.path('NAME')}."
        )
    if names:
        raise _stray(store, min(names - _METADATA or names))
    return Replacement([], [])


def parents(paths: Iterable[str]) -> set[str]:
    """The groups that lead to these paths, with "" for the outermost."""
    return {"/".join(parts[:depth]) for parts in (path.split("/") for path in paths) for depth in range(len(parts))}


def nodes_in(store: Store) -> Iterator[tuple[str, bool]]:
    """The path of each array and group within a folder, itself included, and whether that is an array."""
    folders, files = _entries(store)
    is_array = ".zarray" in files or ("zarr.json" in files and _describes_array(store.get("zarr.json") or b""))
    if is_array or (CHECKPOINT in folders and not {"zarr.json", ".zgroup"} & set(files)):  # Or a job is just starting.
        yield "", True
        return
    if {"zarr.json", ".zgroup"} & set(files):
        yield "", False
    for name in folders:
        if name != CHECKPOINT:
            yield from ((f"{name}/{path}".rstrip("/"), kind) for path, kind in nodes_in(store.child(name)))


def _survey_group(store: Store, listed: Sequence[str], reused: Collection[str]) -> Replacement:
    attributes = attributes_of(store)
    groups = parents([*listed, *reused])
    if "bioformats2raw.layout" in attributes or "bioformats2raw.layout" in (attributes.get("ome") or ()):
        groups.add("OME")
    coordinates = _copied_coordinates(store, listed)
    found = Replacement([], [])
    for group in sorted(groups):
        folders, files = _entries(store.child(group))
        if stray := next((name for name in files if name not in _METADATA and not _is_litter(name)), None):
            raise _stray(store, posixpath.join(group, stray))
        for path in (posixpath.join(group, name) for name in folders if name != CHECKPOINT):
            if path in groups or path in reused:
                continue
            child = store.child(path)
            if path in listed:
                is_own = _is_job_array(child)
            else:
                is_own = CHECKPOINT not in child.names() and (path in coordinates or _is_level(store, path, listed))
            if is_own:
                _require_only_chunks(store, path)
                found.deleted.append(path)
            elif next(nodes_in(child), None):
                found.kept.append(path)
            elif stray := next((key for key in _keys(child) if not _is_litter(posixpath.basename(key))), None):
                raise _stray(store, f"{path}/{stray}")
    return found


def _is_job_array(array: Store) -> bool:
    """Whether a path that a group lists for its job holds that job's array, and not one put there in its place."""
    names = array.names()
    return CHECKPOINT in names or set(METADATA_FILES).isdisjoint(names)


def _is_copy(store: Store, listed: Sequence[str]) -> bool:
    """Whether another program wrote this group from a job's output. xarray copies attributes, but no checkpoint."""
    return not any(_is_job_array(store.child(path)) for path in listed)


def _is_level(store: Store, path: str, listed: Sequence[str]) -> bool:
    """Whether an array is a pyramid level that the group's job wrote."""
    level, (folder, name) = store.child(path), posixpath.split(path)
    if next(nodes_in(level), None) and ATTRIBUTE not in attributes_of(level):
        return False
    full = next((store.child(each) for each in listed if posixpath.dirname(each) == folder), None)
    if full and (record := if_sound(lambda: read_record(full))):
        return name in record.levels
    return image_levels(level) is not None


def _copied_coordinates(store: Store, listed: Sequence[str]) -> list[str]:
    """The coordinates that a group's job copied from its source."""
    if isinstance(recorded := mark_of(store).get("coordinates"), list):
        return [name for name in recorded if isinstance(name, str)]
    # Earlier releases did not record them, but copied just those that the variable refers to.
    return list(with_coordinates(store, [*listed, *referenced(attributes_of(store))]))


def _require_plain(store: Store) -> None:
    """Refuses an array that the group around it needs, unless it is a job's own output."""
    if has_record(store):
        return
    above, name = store.split()
    is_in_group = group_attributes(above, optional=True) is not None
    if image := image_levels(store):
        role = f"a level of the image {image[0]}"
    elif (array := sound_array(store)) and array.dimensions == [name] and is_in_group:
        role = f"a coordinate of {above}"
    else:
        return
    raise RefusedError(f"{store} is {role}, and --overwrite deletes no part of one. Choose another output.")


def _require_only_chunks(store: Store, path: str) -> None:
    """Refuses an array's folder that holds anything else, another array included."""
    array = store.child(path)
    half_deleted = array.get(INTENT) is not None  # It may have been a group, which was checked then.
    for key in _keys(array):
        *folders, name = key.split("/")
        if half_deleted:
            is_zarr = CHECKPOINT in folders or name in _METADATA or bool(_CHUNK_NAME.fullmatch(name))
        else:
            is_zarr = key in _METADATA or all(map(_CHUNK_NAME.fullmatch, [*folders, name]))
        if not is_zarr and not _is_litter(name):
            raise _stray(store, posixpath.join(path, key))


def _stray(store: Store, key: str) -> RefusedError:
    return RefusedError(
        f"{store} is not just a Zarr store: it holds {key}. It will not be overwritten; "
        "choose another output, or move that away."
    )


def _is_litter(name: str) -> bool:
    return bool(_DESKTOP_FILE.fullmatch(name) or _UNFINISHED_WRITE.fullmatch(name))


def _describes_array(document: bytes) -> bool:
    """A group's consolidated metadata names arrays too, so the word alone counts only in a damaged file."""
    try:
        return bool(json.loads(document)["node_type"] == "array")
    except (ValueError, LookupError, TypeError, RecursionError):
        return b'"array"' in document


def _entries(store: Store) -> tuple[list[str], list[str]]:
    """The folders and the files directly within a folder. A symbolic link counts as a file."""
    if isinstance(store, Bucket):
        return store.entries()
    try:
        with os.scandir(store.root) as entries:
            kinds = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    except (FileNotFoundError, NotADirectoryError):
        kinds = []
    return [name for name, is_folder in kinds if is_folder], [name for name, is_folder in kinds if not is_folder]


def _keys(store: Store, folder: str = "") -> Iterator[str]:
    """Every file within a folder, at any depth, but for its own checkpoint."""
    if isinstance(store, Bucket):  # One listing, rather than one for each folder of chunks.
        yield from (key for key, _ in store.objects() if not key.startswith(f"{CHECKPOINT}/"))
        return
    folders, files = _entries(store.child(folder))
    yield from (posixpath.join(folder, name) for name in files)
    for name in folders:
        if folder or name != CHECKPOINT:
            yield from _keys(store, posixpath.join(folder, name))


def _first_arrays(store: Store) -> list[str]:
    """Enough of a folder's arrays for a message."""
    return list(itertools.islice((path for path, is_array in nodes_in(store) if is_array), _MOST_NAMED + 1))


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_MOST_NAMED]) + (" and more" if len(paths) > _MOST_NAMED else "")
