"""Reads JSON files from a store, and the attributes in them, where they may be missing, damaged or hostile."""

import errno
import json
from typing import Any

from tilewright.core.errors import RefusedError, UnreadableError, none_if_invalid
from tilewright.storage.arrays.gdal_zarr3 import conforming
from tilewright.storage.stores.store import Store

Document = dict[str, Any]  # The content of a JSON file.
_MAX_DOCUMENT_BYTES = 64 << 20


def read_document_or_empty(store: Store, key: str) -> Document:
    """A JSON file's content, which is empty if the file is missing or damaged."""
    return none_if_invalid(lambda: read_document(store, key)) or {}


def attributes_of(store: Store) -> Document:
    """The attributes of an array or a group, which are empty if they are missing or damaged."""
    document = read_document_or_empty(store, "zarr.json")
    attributes = document.get("attributes") if document else read_document_or_empty(store, ".zattrs")
    return attributes if isinstance(attributes, dict) else {}


def is_inner_path(path: object) -> bool:
    """Whether a path from metadata stays within its group, and out of hidden folders."""
    return isinstance(path, str) and all(part and not part.startswith(".") for part in path.split("/"))


def group_format(group: Store) -> int:
    """The Zarr format of a group that exists."""
    return 3 if read_document(group, "zarr.json") else 2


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


def read_document(store: Store, key: str) -> Document | None:
    """Reads a JSON file, or returns None if it is absent. Refuses one that is too large, or holds no JSON object."""
    try:
        size = 0 if store.remote else store.version(key).size  # A second request would double the wait.
        data = store.get(key) if size <= _MAX_DOCUMENT_BYTES else None
        size = max(size, len(data or b""))
        document = None if data is None or size > _MAX_DOCUMENT_BYTES else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{store.path(key)} is not valid JSON ({error}). Restore that file.") from None
    except OSError as error:
        raise UnreadableError(f"Cannot read {store.path(key)}: {error.strerror}.") from error
    if size > _MAX_DOCUMENT_BYTES:
        raise RefusedError(
            f"{store.path(key)} has {size:,} bytes, and the limit for metadata is {_MAX_DOCUMENT_BYTES:,}."
        )
    if data is not None and not isinstance(document, dict):
        raise RefusedError(f"{store.path(key)} is not a JSON object. Restore that file.")
    return conforming(document) if document and key.endswith("zarr.json") else document


def dump_json(document: Any) -> bytes:
    """The bytes of a JSON file with this content."""
    return json.dumps(document, indent=2).encode()
