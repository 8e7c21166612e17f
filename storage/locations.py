"""Where an open zarr-python array is stored, since workers must open it for themselves."""

import os
import sys
from typing import Any

from tilewright.core.errors import RefusedError

Location = str | os.PathLike[str]


def location_of(given: Any) -> Any:
    """The path or URL of a `zarr.Array` or `zarr.Group`. Another array is refused, and the rest returned as it is."""
    zarr = sys.modules.get("zarr")
    if zarr is None or not isinstance(given, zarr.Array | zarr.Group):
        if hasattr(given, "__array__") and not isinstance(given, str):
            kind = type(given).__name__
            raise RefusedError(f"Workers cannot reach this {kind}. Save it as Zarr or .npy, and give its path.")
        return given
    store = given.store
    if isinstance(store, zarr.storage.LocalStore):
        return str(store.root.absolute() / given.path)
    if isinstance(store, zarr.storage.ZipStore):
        if store.read_only:
            return str(store.path.absolute() / given.path)
        raise RefusedError(f"{store.path} is open for writing, so it is not a whole zip yet. Close it; give its path.")
    # A remote store's endpoint and credentials would not travel, so its URL might mean another array.
    remedy = (
        "Give its URL instead, with any credentials in the environment."
        if type(store).__name__ in ("FsspecStore", "ObjectStore")
        else "Save it to a folder or a bucket, and give that."
    )
    raise RefusedError(f"Workers cannot reach an array in a {type(store).__name__}. {remedy}")
