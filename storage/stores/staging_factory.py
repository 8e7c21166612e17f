"""Gives the kind of staging that goes with a store."""

from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.probe import ProbingBucketStaging, ProbingFolderStaging
from tilewright.storage.stores.remote.stores import BucketStore
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store


def staging_for(store: Store, folder: str) -> Staging:
    """The means to change a store, for as long as that staging folder is open. Refuses a store that is read-only.

    Opening it probes the store, and raises UnsupportedStore if that lacks what an output needs.
    """
    if isinstance(store, BucketStore):
        return ProbingBucketStaging(store, folder)
    if not isinstance(store, FolderStore):
        store.require_writable()
    return ProbingFolderStaging(store, folder)
