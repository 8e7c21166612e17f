"""The files of a group whose job began in checkpoint format 1. They stay as they were written then."""

import json
import posixpath
from collections.abc import Collection
from dataclasses import replace

from tilewright.storage.arrays.documents import Document, attributes_of, group_attributes, read_document_or_empty
from tilewright.storage.arrays.metadata import XARRAY_NAMES
from tilewright.storage.checkpoint.marks import listed_arrays, mark_of
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.outputs.consolidated import ZARR2_LISTING
from tilewright.storage.outputs.overwriting.overwrite_guard import parent_groups
from tilewright.storage.stores.store import Store

_FILE_COORDINATES = ("y", "x")  # The only arrays that format 1 wrote beside the result of a file.


def contents_as_stored(
    store: Store, source: Store, arrays: Collection[str], planned: GroupContents
) -> tuple[GroupContents, str | None]:
    """What the group must hold, and the digest in its mark if its files were ever whole.

    Of a whole group, only what it has lost is written, and the values of coordinates that it copies from a dataset.
    """
    if source.is_virtual and planned.consolidated is not None:
        planned = replace(_only(planned, {*_FILE_COORDINATES, *arrays}), attributes={})
    mark = mark_of(store)
    if "digest" not in mark or mark.get("arrays") != list(arrays):
        return planned, None

    if planned.consolidated is not None:
        planned = _only(planned, {*store.names(), *map(_name, _listing(store)), *arrays})
    stored = _stored_documents(store, planned)
    parents = parent_groups(arrays) - {""}
    documents = {
        key: stored[key] or data
        for key, data in planned.documents.items()
        if stored[key] or planned.consolidated is not None or posixpath.dirname(key) in parents
    }
    # New chunks would not fit old metadata. And a file's coordinates are computed, which may now give others.
    frozen = {_name(key) for key, data in planned.documents.items() if stored[key] and not _same(stored[key], data)}
    if source.is_virtual:
        frozen.update(_name(key) for key in planned.documents if stored[key])
    chunks = {key: read for key, read in planned.chunks.items() if _name(key) not in frozen}
    consolidated = planned.consolidated and {
        key: documents.get(key, data) for key, data in planned.consolidated.items()
    }
    return GroupContents({}, documents, chunks, consolidated), mark["digest"]


def listed_attributes(array: Store) -> Document | None:
    """The attributes of a job's array as its group lists them, which it does before the array has any."""
    group, name = array.split()
    if group_attributes(group, optional=True) is None or name not in (listed_arrays(group) or ()):
        return None
    listing = _listing(group)
    attributes = listing[name].get("attributes") if name in listing else listing.get(f"{name}/.zattrs")
    return None if attributes is None else {key: value for key, value in attributes.items() if key != XARRAY_NAMES}


def holds_other_files(store: Store, planned: GroupContents) -> bool:
    """Whether a whole group lacks any of this metadata, or has it otherwise."""
    if "digest" not in mark_of(store):
        return False
    if not json.loads(json.dumps(planned.attributes)).items() <= attributes_of(store).items():
        return True
    return not all(_same(data, planned.documents[key]) for key, data in _stored_documents(store, planned).items())


def _only(contents: GroupContents, names: Collection[str]) -> GroupContents:
    """A dataset's contents without the arrays and files that have other names."""
    return GroupContents(
        contents.attributes,
        {key: data for key, data in contents.documents.items() if _name(key) in names},
        {key: read for key, read in contents.chunks.items() if _name(key) in names},
        {key: data for key, data in (contents.consolidated or {}).items() if _name(key) in names},
    )


def _listing(store: Store) -> Document:
    """A group's consolidated metadata: its documents by path in Zarr 3, and by key in Zarr 2."""
    listing = read_document_or_empty(store, "zarr.json").get("consolidated_metadata")
    listing = listing or read_document_or_empty(store, ZARR2_LISTING)
    return listing.get("metadata") or {}


def _stored_documents(store: Store, planned: GroupContents) -> dict[str, bytes | None]:
    keys = list(planned.documents)
    return dict(zip(keys, store.map(store.get, keys), strict=True))


def _same(stored: bytes | None, planned: bytes) -> bool:
    """Whether two files have the same bytes, or the same JSON."""
    try:
        return stored == planned or (stored is not None and json.loads(stored) == json.loads(planned))
    except ValueError:
        return False


def _name(key: str) -> str:
    """The array or file of the group itself that a key belongs to."""
    return key.partition("/")[0]
