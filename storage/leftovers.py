"""Finds what `--overwrite` would destroy besides the Zarr store that it replaces."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator

from tilewright.storage.errors import RefusedError
from tilewright.storage.remote.stores import Bucket
from tilewright.storage.staging import CHECKPOINT
from tilewright.storage.store import METADATA_FILES, Store

_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")
_UNFINISHED_WRITE = re.compile(r".*\.[0-9a-f]{32}\.partial")  # As zarr-python's killed writers leave them.
_COMPANIONS = {*METADATA_FILES, CHECKPOINT, ".zmetadata", ".DS_Store", "pam.aux.xml", "METADATA.ome.xml"}


def occupants(store: Store) -> set[str]:
    """The names in a folder, but for those that an unused one may have."""
    return set(store.names()) - {CHECKPOINT, ".DS_Store"}


def in_the_way(problem: str) -> RefusedError:
    return RefusedError(f"{problem} Choose another output, or add --overwrite to delete what it holds.")


def require_no_stray(store: Store, *, is_array: bool) -> None:
    if stray := _stray_in(store, is_array=is_array):
        raise RefusedError(
            f"{store} is not just a Zarr store: it holds {stray}. It will not be overwritten; "
            "choose another output, or move that away."
        )


def require_no_link(sources: Iterable[str], store: Store) -> None:
    for link, target in () if store.remote else itertools.chain.from_iterable(map(links_in, sources)):
        if store.holds(target):
            raise RefusedError(f"{link} is a link into {store}, so overwriting would destroy the source.")


def _stray_in(store: Store, *, is_array: bool = False) -> str | None:
    """Something in a folder, at any depth, that is no part of a Zarr array or group."""
    names = occupants(store)
    if not is_array and not names & {*METADATA_FILES, "METADATA.ome.xml"}:
        return min(names, default=None)
    is_array = is_array or ".zarray" in names or _describes_array(store.get("zarr.json") or b"")
    if isinstance(store, Bucket):
        return _stray_in_bucket(store, is_array)
    with os.scandir(store.root) as entries:
        for entry in entries:
            if _is_companion(entry.name):
                continue
            is_chunk = is_array and bool(_CHUNK_NAME.fullmatch(entry.name))
            if entry.is_dir(follow_symlinks=False):
                if found := _stray_in(store.child(entry.name), is_array=is_chunk):
                    return f"{entry.name}/{found}"
            elif not is_chunk:
                return entry.name
    return None


def _describes_array(document: bytes) -> bool:
    """A group's consolidated metadata names arrays too, so the word alone counts only in a damaged file."""
    try:
        return bool(json.loads(document)["node_type"] == "array")
    except (ValueError, LookupError, TypeError, RecursionError):
        return b'"array"' in document


def _stray_in_bucket(store: Bucket, is_array: bool) -> str | None:
    if is_array:  # One listing, rather than one for each folder of chunks.
        for key, _ in store.objects():
            odd = next((name for name in key.split("/") if not _CHUNK_NAME.fullmatch(name)), None)
            if odd is not None and not _is_companion(odd):
                return key
        return None
    folders, objects = store.entries()
    for name in folders:
        if not _is_companion(name) and (found := _stray_in(store.child(name))):
            return f"{name}/{found}"
    return next((name for name in objects if not _is_companion(name)), None)


def _is_companion(name: str) -> bool:
    return name in _COMPANIONS or bool(_UNFINISHED_WRITE.fullmatch(name))


def links_in(path: str) -> Iterator[tuple[str, str]]:
    """Each symbolic link within a local folder, and where it leads."""
    if os.path.isabs(path) and os.path.isdir(path):
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path, os.path.realpath(entry.path)
                elif entry.is_dir():
                    yield from links_in(entry.path)
