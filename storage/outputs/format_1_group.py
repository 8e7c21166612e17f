"""The files of a group whose job began in checkpoint format 1. They stay as they were written then."""

import json
import posixpath
from collections.abc import Collection

from tilewright.storage.arrays.documents import attributes_of, read_document_or_empty
from tilewright.storage.checkpoint.marks import mark_of
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.outputs.consolidated import ZARR2_LISTING
from tilewright.storage.stores.store import Store

_FILE_COORDINATES = ("y", "x")  # The only arrays that format 1 wrote beside the result of a file.


def contents_as_stored(
    store: Store, source: Store, arrays: Collection[str], planned: GroupContents
) -> tuple[GroupContents, str | None]:
    """What the group must hold, and the digest in its mark if its files were ever whole.

    Of a whole group, only what it has lost is written, and the values of coordinates that it copies from a dataset.
    """
    if source.is_virtual and planned.consolidated is not None:
        planned = _only(planned, {*_FILE_COORDINATES, *arrays})
    mark = mark_of(store)
    if "digest" not in mark or mark.get("arrays") != list(arrays):
        return planned, None

    if planned.consolidated is not None:
        planned = _only(planned, {*store.names(), *_listed_names(store), *arrays})
    stored = _stored_documents(store, planned)
    parents = {parent for path in arrays for parent in _parents(path)}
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


def _listed_names(store: Store) -> set[str]:
    """The names of the arrays in a group's consolidated metadata."""
    listing = read_document_or_empty(store, "zarr.json").get("consolidated_metadata")
    listing = listing or read_document_or_empty(store, ZARR2_LISTING)
    return set(map(_name, listing.get("metadata") or ()))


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


def _parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]
