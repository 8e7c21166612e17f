"""Changes a bucket, where nothing can be renamed, by conditional writes.

A writer looks at an object, then at its fence, and then writes on condition that the object is as it saw it.
So a conditional write never replaces what a later run has changed, however late it arrives.

- A new object is written on condition that there is none, within 1 s of a look at the fence. A takeover waits out that
  second.
- A replacement is written on condition that the ETag is the one read before the look at the fence.
- An object over 32 MiB goes in parts. The upload is completed after a look at the fence, without a condition.
- A deletion follows a look at the fence, and has no condition either.

A late deletion, or a late object over 32 MiB, can still arrive. A late write can also fill a place that the later
run left empty, or replace a chunk whose bytes that run did not change. The next audit takes that for an edit.
"""

import contextlib
import itertools
import math
import posixpath
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.remote.conditions import (
    CREATE,
    Condition,
    try_conditions,
    unchanged_since,
    unsupported_conditions,
)
from tilewright.storage.stores.remote.errors import Absent, Conflict, NotImplementedByServer, StoreError
from tilewright.storage.stores.remote.reader import stamp_of
from tilewright.storage.stores.remote.stores import PAGE_SIZE, BucketStore
from tilewright.storage.stores.remote.upload import Upload
from tilewright.storage.stores.staging import STAGING, Draft, Staging
from tilewright.storage.stores.store import Version

TRUSTED_SECONDS = 1.0  # For so long after it has checked its fence, a writer may make objects that are new.
# The names of the empty objects that mark a staging folder.
_OPEN = "open"
_REVOKED = "revoked"
_LARGE_BYTES = 1 << 20  # A write of more gets the long timeouts.
_MAX_CONFLICTS = 10  # Attempts to replace an object that others keep changing.


class BucketStaging(Staging):
    """The staging of a bucket, whose fences are marker objects.

    A run's folder is open while it holds `open`; a worker's, while its run's is and it lacks `revoked`.
    """

    store: BucketStore

    def __init__(self, store: BucketStore, folder: str) -> None:
        self.store = store
        self.folder = folder
        self._run_folder = "/".join(folder.split("/")[: STAGING.count("/") + 2])  # One level below STAGING.
        self._checked_at = -math.inf  # When it was last seen to be open.
        self._check_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketStaging, (self.store, self.folder)

    def open(self) -> None:
        try:
            self.signal(_OPEN)
        except NotImplementedByServer:
            raise unsupported_conditions("has no") from None
        self.store.keeps_folders(self.folder)  # Found out now, while this folder is sure to exist.

    def close(self) -> None:
        self._checked_at = -math.inf
        self._delete([f"{self.folder}/{_OPEN}"])  # First, or a revoked worker would be let in again.
        self._delete([key for key, _ in self.store.objects(self.folder)])
        self.remove_empty_folders(self.folder, fenced=False)

    def is_open(self) -> bool:
        began = time.monotonic()
        revoked = self.folder != self._run_folder and self.store.head(f"{self.folder}/{_REVOKED}") is not None
        is_open = not revoked and self.store.head(f"{self._run_folder}/{_OPEN}") is not None
        self._checked_at = began if is_open else -math.inf
        return is_open

    def _check_if_due(self) -> None:
        """Checks the fence unless that was done lately. One thread checks early, so that the others seldom wait."""
        age = time.monotonic() - self._checked_at
        if age > TRUSTED_SECONDS / 2 and self._check_lock.acquire(blocking=age > TRUSTED_SECONDS):
            try:
                if time.monotonic() - self._checked_at > TRUSTED_SECONDS / 2:
                    self.check()
            finally:
                self._check_lock.release()

    def delegate(self, name: str) -> Staging:
        return BucketStaging(self.store, f"{self.folder}/{name}")

    def revoke(self, other: Staging) -> None:
        self._check_if_due()
        if other.folder.startswith(f"{self.folder}/"):
            other.signal(_REVOKED)
        elif self.store.child(other.folder).exists():  # Some servers go on listing the folder of a run that has ended.
            other.close()
            time.sleep(TRUSTED_SECONDS)  # Until its workers must have checked their fence again.

    def signal(self, name: str) -> None:
        with contextlib.suppress(Conflict):
            self._send(f"{self.folder}/{name}", b"", CREATE, fenced=False)

    def claim(self, key: str, data: bytes) -> bool:
        try:
            self._send(key, data, CREATE)
        except Conflict:  # Perhaps with our own attempt, whose answer was lost.
            return self.store.get(key) == data
        return True

    def draft(self, key: str) -> Draft:
        return Upload(self, key)

    def put(self, key: str, data: BytesLike) -> None:
        if len(data) > _LARGE_BYTES:
            with contextlib.closing(self.draft(key)) as draft:
                draft.append(data)
                draft.commit()
        else:
            self._replace(key, data)

    def add(self, key: str, data: BytesLike) -> None:
        self.write(key, data)

    def write(self, key: str, data: BytesLike) -> Version:
        """Stores a whole object, and returns its version. It takes one request if the key is new, as nearly all are."""
        try:
            return self._send(key, data, CREATE)
        except Conflict:
            return self._replace(key, data)

    def _replace(self, key: str, data: BytesLike) -> Version:
        """Stores an object on condition that it has not changed since just before the fence was checked."""
        traits = self.store.connection.traits
        conflicts = 0
        rejected = None  # The object as it was seen before the last conflict.
        while True:
            seen = self.store.head(key)
            if seen and seen == rejected and traits.bare_etags is None:  # The condition held, but not in that form.
                self.learn_conditions(trial := f"{self.folder}/{secrets.token_hex(8)}")
                self._delete([trial])
            self.check()
            try:
                return self._send(key, data, unchanged_since(seen, bare=bool(traits.bare_etags)))
            except Conflict:  # A second worker has the same tile, or this one is fenced by now.
                conflicts += 1
                if conflicts == _MAX_CONFLICTS:
                    raise
            rejected = seen
            time.sleep(0.01 * conflicts)

    def learn_conditions(self, key: str) -> None:
        """Finds the form of condition that the server honours, on a new object. Raises UnsupportedStore for none."""
        try:
            bare = try_conditions(self.store, key, lambda data, condition: self._send(key, data, condition))
        except OSError:
            self.check()  # A run that takes over deletes that object.
            raise
        self.store.connection.traits.bare_etags = bare

    def _send(self, key: str, data: BytesLike, condition: Condition, *, fenced: bool = True) -> Version:
        """Makes one conditional write."""
        path = self.store.locate(key)

        def put(client: Any) -> Any:
            if fenced:
                self._check_if_due()
            return client.put(path, data, mode=condition, use_multipart=False)

        return self.version(len(data), self.store.connection.request(path, put, large=len(data) > _LARGE_BYTES))

    @staticmethod
    def version(size: int, receipt: dict[str, Any]) -> Version:
        """The version of an object whose upload gave this receipt.

        Without an ETag the stamp matches nothing, so the audit goes by the checksum.
        """
        return Version(size, stamp_of(receipt["e_tag"] or ""))

    def remove(self, key: str) -> None:
        if self.store.head(key) is None:
            self._check_if_due()
        else:
            self.remove_all([key])

    def remove_all(self, keys: Sequence[str]) -> None:
        self._delete(keys, fenced=True)

    def remove_folder(self, folder: str) -> None:
        self._remove_objects(folder, ())
        self.remove_empty_folders(folder)

    def clear(self, folder: str, keep: Collection[str]) -> None:
        self._remove_objects(folder, keep)
        if self.store.connection.traits.keeps_folders:
            for name in set(self.store.listed_entries(folder)[0]).difference(keep):
                self.remove_empty_folders(posixpath.join(folder, name))

    def remove_empty_folders(self, folder: str, *, fenced: bool = True) -> None:
        """Removes a folder and those within it, where a bucket would keep them. Each may be in a later chunk's way.

        The server refuses for a folder that holds anything. Listings pass over an empty one, so a failure is no fault.
        """
        if self.store.connection.traits.keeps_folders:
            names, objects = self.store.listed_entries(folder)
            list(self.store.map(lambda name: self.remove_empty_folders(f"{folder}/{name}", fenced=fenced), names))
            if not objects and self.store.head(folder) is None:  # An object may have taken the folder's name.
                with contextlib.suppress(StoreError):
                    self._delete([folder], fenced=fenced)

    def _remove_objects(self, folder: str, keep: Collection[str]) -> None:
        start = len(folder) + 1 if folder else 0  # Of the part of a key below the folder.
        unwanted = (key for key, _ in self.store.objects(folder) if key[start:].partition("/")[0] not in keep)
        while keys := list(itertools.islice(unwanted, 16 * PAGE_SIZE)):
            self.remove_all(keys)

    def _delete(self, keys: Sequence[str], *, fenced: bool = False) -> None:
        """Deletes objects. A deletion can have no condition, so if `fenced`, the fence is checked just before each."""

        def delete(batch: Sequence[str]) -> None:
            paths = [self.store.locate(key) for key in batch]

            def attempt(client: Any) -> None:
                if fenced:
                    self.check()
                client.delete(paths)

            try:
                self.store.connection.request(paths[0], attempt)
            except Absent:
                if len(batch) > 1:  # obstore tells only of the first key that failed.
                    list(self.store.map(delete, ([key] for key in batch)))

        # Only S3 takes many keys in a request and passes over those that are gone.
        size = PAGE_SIZE if self.store.connection.origin.scheme == "s3" else 1
        batches = (keys[start : start + size] for start in range(0, len(keys), size))
        list(self.store.map(delete, batches))

    def sync(self, keys: Iterable[str]) -> None:
        """Does nothing, since a write is durable once it is answered."""
