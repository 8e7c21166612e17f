"""Turns a location that a user gives (a path, a URL or an open Zarr array) into a store."""

import os
import re
import sys
from typing import Any

from tilewright.core.errors import RefusedError, refusing_unreadable
from tilewright.core.result import Result
from tilewright.storage.formats.detect import detect_format, require_same_as_link
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.memory import MemoryStore
from tilewright.storage.stores.remote import urls
from tilewright.storage.stores.remote.connection import Connection
from tilewright.storage.stores.remote.stores import BucketStore
from tilewright.storage.stores.remote.web import WebStore
from tilewright.storage.stores.store import Store

Location = str | os.PathLike[str]


def store_at(location: Location) -> Store:
    """The Zarr store at a path or URL. No request is made yet."""
    if isinstance(location, MemoryStore):
        return location
    location = location_of(location)
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise RefusedError(f"Expected the path or URL of a Zarr array, but got {location!r}.")
    text = os.fspath(location)
    if one_slash := re.match(r"(s3|gs|az|https?):/(?!/)", text):
        raise RefusedError(f"A URL begins {one_slash[1]}://, with two slashes. In Python, give it as a str.")
    if "://" in text and not text.startswith("file://"):
        origin, path = urls.parse(text)
        kind = WebStore if origin.is_web else BucketStore
        return kind(f"{origin}/{path}".rstrip("/"), Connection(origin))
    return FolderStore.named(text)


def source_at(location: Location, reading: Reading = DEFAULT_READING) -> Store:
    """The store of a source. Unlike an output, a source may also lie in a zip, or be a file of another format."""
    if isinstance(location, MemoryStore):
        return location
    with refusing_unreadable():
        store = detect_format(store_at(location), reading)
        require_same_as_link(os.path.expanduser(location_of(location)), store, reading)
        return store


def location_of(location: Any) -> Any:
    """The path or URL of a `zarr.Array` or `zarr.Group`. Another array is refused, and the rest returned as it is."""
    if isinstance(location, Result):
        raise RefusedError("A result is not an array. Give its output's path, or `result.open()`.")
    zarr = sys.modules.get("zarr")  # It is slow to import, and whoever has one of its arrays has imported it.
    if zarr is None or not isinstance(location, zarr.Array | zarr.Group):
        if hasattr(location, "__array__") and not isinstance(location, str):
            kind = type(location).__name__
            raise RefusedError(f"Workers cannot reach this {kind}. Save it as Zarr or .npy, and give its path.")
        return location
    store = location.store
    if isinstance(store, zarr.storage.LocalStore):
        return str(store.root.absolute() / location.path)
    if isinstance(store, zarr.storage.ZipStore):
        if store.read_only:
            return str(store.path.absolute() / location.path)
        raise RefusedError(f"{store.path} is open for writing, so it is not a whole zip yet. Close it; give its path.")
    # A remote store's endpoint and credentials would not travel, so its URL might mean another array.
    remedy = (
        "Give its URL instead, with any credentials in the environment."
        if type(store).__name__ in ("FsspecStore", "ObjectStore")
        else "Save it to a folder or a bucket, and give that."
    )
    raise RefusedError(f"Workers cannot reach an array in a {type(store).__name__}. {remedy}")
