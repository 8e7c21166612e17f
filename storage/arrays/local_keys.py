"""Tells the native library where an array's files lie."""

from tilewright.storage.arrays.layout import Layout
from tilewright.storage.native.files import Keys
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import Store


def local_keys(store: Store, layout: Layout, folder: str = "") -> Keys | None:
    """The keys of an array in a folder of a store. None unless those are the paths of local files, and have indices."""
    if not isinstance(store, FolderStore) or layout.scalar or not layout.total:
        return None
    prefix = f"{folder}/{layout.key_prefix}" if folder else layout.key_prefix
    return Keys.of(store.root, prefix, layout.separator, layout.grid)
