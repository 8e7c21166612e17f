"""Lists the files, arrays and groups within a folder on a file system or in a bucket, whatever state they are in."""

import json
import os
import posixpath
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tilewright.storage.arrays.documents import Document, read_document_or_empty
from tilewright.storage.stores.remote.stores import BucketStore
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store


class ZarrNode(NamedTuple):
    """A Zarr array or group within a folder."""

    path: str  # From that folder, so "" is the folder itself.
    is_array: bool


def nodes_in(store: Store) -> Iterator[ZarrNode]:
    """Each array and group within a folder, itself included."""
    folders, files = folders_and_files(store)
    is_array = ".zarray" in files or ("zarr.json" in files and has_zarr3_array(store))
    may_be_group = "zarr.json" in files or ".zgroup" in files
    is_starting_job = CHECKPOINT in folders and not may_be_group  # It has a checkpoint, but no metadata yet.
    if is_array or is_starting_job:
        yield ZarrNode("", is_array=True)
        return
    if may_be_group:
        yield ZarrNode("", is_array=False)
    for name in folders:
        if name != CHECKPOINT:
            for inner in nodes_in(store.child(name)):
                yield ZarrNode(f"{name}/{inner.path}".rstrip("/"), inner.is_array)


def metadata_within(store: Store, paths: Collection[str], zarr_format: int) -> dict[str, Document]:
    """The metadata files of every array and group at or below these paths, by key."""
    names = ("zarr.json",) if zarr_format == 3 else (".zarray", ".zgroup", ".zattrs")
    nodes = (posixpath.join(path, node.path) for path in paths for node in nodes_in(store.child(path)))
    keys = (posixpath.join(node, name) for node in nodes for name in names)
    files = {key: read_document_or_empty(store, key) for key in keys}
    return {key: document for key, document in files.items() if document}


def holds_nodes(store: Store) -> bool:
    """Whether a folder is an array or a group, or holds one at any depth."""
    return next(nodes_in(store), None) is not None


def has_zarr3_array(store: Store) -> bool:
    """Whether a folder has a `zarr.json` that describes an array.

    A group's consolidated metadata names arrays too, so the word "array" alone counts only in a damaged file.
    """
    document = store.get("zarr.json") or b""
    try:
        return bool(json.loads(document)["node_type"] == "array")
    except (ValueError, LookupError, TypeError, RecursionError):
        return b'"array"' in document


def folders_and_files(store: Store) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files directly within a folder. A symbolic link counts as a file."""
    if isinstance(store, BucketStore):
        return store.entries()
    try:
        with os.scandir(store.root) as entries:
            listing = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    except (FileNotFoundError, NotADirectoryError):
        listing = []
    folders = [name for name, is_folder in listing if is_folder]
    files = [name for name, is_folder in listing if not is_folder]
    return folders, files


def file_keys(store: Store, folder: str = "") -> Iterator[str]:
    """The key of every file within a folder, at any depth, but for those of its own checkpoint."""
    if isinstance(store, BucketStore):  # One listing, rather than one for each folder of chunks.
        yield from (key for key, _ in store.objects() if not key.startswith(f"{CHECKPOINT}/"))
        return
    folders, files = folders_and_files(store.child(folder))
    yield from (posixpath.join(folder, name) for name in files)
    for name in folders:
        is_own_checkpoint = not folder and name == CHECKPOINT
        if not is_own_checkpoint:
            yield from file_keys(store, posixpath.join(folder, name))
