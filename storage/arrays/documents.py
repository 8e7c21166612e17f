"""Reads the attributes of arrays and groups whose metadata may be missing, damaged or hostile."""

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
    """None if it is no group. An optional one may also be damaged, or closed to this user."""
    try:
        if document := read_document(store, "zarr.json"):
            attributes = document.get("attributes") or {} if document.get("node_type") == "group" else None
            return attributes if isinstance(attributes, dict) else None
        return None if read_document(store, ".zgroup") is None else read_document(store, ".zattrs") or {}
    except UnreadableError as error:
        # A user may have access to the array alone. But an outage must not change what its axes mean.
        closed = getattr(error.__cause__, "errno", None) in (errno.EACCES, errno.EPERM, errno.EISDIR, errno.EPROTO)
        if not (optional and closed):
            raise
    except RefusedError:
        if not optional:
            raise
    return None
