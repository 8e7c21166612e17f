"""Reads JSON files from a store, and the attributes in them, where they may be missing, damaged or hostile."""

import errno

from tilewright.core.errors import RefusedError, UnreadableError, if_sound
from tilewright.storage.arrays.metadata import Document, read_document
from tilewright.storage.stores.store import Store


def sound_document(store: Store, key: str) -> Document:
    """A JSON file's content, which is empty if the file is missing or damaged."""
    return if_sound(lambda: read_document(store, key)) or {}


def attributes_of(store: Store) -> Document:
    """The attributes of an array or a group, which are empty if they are missing or damaged."""
    document = sound_document(store, "zarr.json")
    attributes = document.get("attributes") if document else sound_document(store, ".zattrs")
    return attributes if isinstance(attributes, dict) else {}


def is_inner_path(path: object) -> bool:
    """Whether a path from metadata stays within its group, and out of hidden folders."""
    return isinstance(path, str) and all(part and not part.startswith(".") for part in path.split("/"))


def group_attributes(store: Store, *, optional: bool = False) -> Document | None:
    """The attributes of a group, or None if the store is no group.

    If it is `optional`, a group that is damaged or closed to this user gives None too.
    """
    try:
        if document := read_document(store, "zarr.json"):
            if document.get("node_type") != "group":
                return None
            attributes = document.get("attributes") or {}
            return attributes if isinstance(attributes, dict) else None
        if read_document(store, ".zgroup") is None:
            return None
        return read_document(store, ".zattrs") or {}
    except UnreadableError as error:
        # A user may have access to the array alone. But an outage must not change what its axes mean.
        denied = getattr(error.__cause__, "errno", None) in (errno.EACCES, errno.EPERM, errno.EISDIR, errno.EPROTO)
        if not (optional and denied):
            raise
    except RefusedError:
        if not optional:
            raise
    return None
