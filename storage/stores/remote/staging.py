"""Changes a bucket, where nothing can be renamed, by conditional writes.

A writer looks at an object, then at its fence, and then writes on condition that the object is as it saw it.
Whatever a later run has put there therefore stays, however late the write arrives.
"""

import contextlib
import errno
import itertools
import math
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tilewright.storage.stores.disk import Data
from tilewright.storage.stores.remote.errors import Absent, Conflict, StoreError
from tilewright.storage.stores.remote.reader import stamp_of
from tilewright.storage.stores.remote.stores import PAGE, Bucket
from tilewright.storage.stores.remote.upload import Upload
from tilewright.storage.stores.staging import STAGING, Draft, Staging
from tilewright.storage.stores.store import Version

TRUSTED_SECONDS = 1.0  # For so long after a look at its fence, a writer may make objects that are new.
_OPEN, _REVOKED = "open", "revoked"
_LARGE = 1 << 20
_CONFLICTS = 10


class BucketStaging(Staging):
    """A run's folder is open while it holds `open`; a worker's, while its run's is and it lacks `revoked`."""

    store: Bucket

    def __init__(self, store: Bucket, folder: str) -> None:
        self.store, self.folder = store, folder
        self._run = "/".join(folder.split("/")[: STAGING.count("/") + 2])
        self._looked = -math.inf
        self._looking = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketStaging, (self.store, self.folder)

    def open(self) -> None:
        self.signal(_OPEN)
        with contextlib.suppress(Conflict):
            self._send(f"{self.folder}/{_OPEN}", b"", "create", fenced=False)
            self.close()
            raise StoreError(errno.ENOTSUP, "the server ignores conditional writes, which keep two runs apart")

    def close(self) -> None:
        self._looked = -math.inf
        self._delete([f"{self.folder}/{_OPEN}"])  # First, or a revoked worker would be let in again.
        self._delete([key for key, _ in self.store.objects(self.folder)])

    def is_open(self) -> bool:
        began = time.monotonic()
        revoked = self.folder != self._run and self.store.head(f"{self.folder}/{_REVOKED}") is not None
        is_open = not revoked and self.store.head(f"{self._run}/{_OPEN}") is not None
        self._looked = began if is_open else -math.inf
        return is_open

    def _check_lately(self) -> None:
        """One thread looks again early, so that the others seldom wait."""
        age = time.monotonic() - self._looked
        if age > TRUSTED_SECONDS / 2 and self._looking.acquire(blocking=age > TRUSTED_SECONDS):
            try:
                if time.monotonic() - self._looked > TRUSTED_SECONDS / 2:
                    self.check()
            finally:
                self._looking.release()

    def delegate(self, name: str) -> Staging:
        return BucketStaging(self.store, f"{self.folder}/{name}")

    def revoke(self, other: Staging) -> None:
        self._check_lately()
        if other.folder.startswith(f"{self.folder}/"):
            other.signal(_REVOKED)
        else:
            other.close()
            time.sleep(TRUSTED_SECONDS)  # Until its workers must have looked again.

    def signal(self, name: str) -> None:
        with contextlib.suppress(Conflict):
            self._send(f"{self.folder}/{name}", b"", "create", fenced=False)

    def claim(self, key: str, data: bytes) -> bool:
        try:
            self._send(key, data, "create")
        except Conflict:  # Perhaps with our own attempt, whose answer was lost.
            return self.store.get(key) == data
        return True

    def draft(self, key: str) -> Draft:
        return Upload(self, key)

    def put(self, key: str, data: Data) -> None:
        if len(data) > _LARGE:
            with contextlib.closing(self.draft(key)) as draft:
                draft.append(data)
                draft.commit()
        else:
            self._replace(key, data)

    def add(self, key: str, data: Data) -> None:
        self.write(key, data)

    def write(self, key: str, data: Data) -> Version:
        """One request if the object is new, as nearly all are."""
        try:
            return self._send(key, data, "create")
        except Conflict:
            return self._replace(key, data)

    def _replace(self, key: str, data: Data) -> Version:
        conflicts = 0
        while True:
            seen = self.store.head(key)
            mode = {name: seen[name] for name in ("e_tag", "version") if seen[name]} if seen else "create"
            self.check()
            try:
                return self._send(key, data, mode)
            except Conflict:  # A second worker has the same tile, or this one is fenced by now.
                if (conflicts := conflicts + 1) == _CONFLICTS:
                    raise
            time.sleep(0.01 * conflicts)

    def _send(self, key: str, data: Data, mode: Any, *, fenced: bool = True) -> Version:
        path = self.store.locate(key)

        def put(client: Any) -> Any:
            if fenced:
                self._check_lately()
            return client.put(path, data, mode=mode, use_multipart=False)

        return self.version(len(data), self.store.connection.request(path, put, large=len(data) > _LARGE))

    @staticmethod
    def version(size: int, receipt: dict[str, Any]) -> Version:
        """Without an ETag the stamp matches nothing, so the audit goes by the checksum."""
        return Version(size, stamp_of(receipt["e_tag"] or ""))

    def remove(self, key: str) -> None:
        if self.store.head(key) is None:
            self._check_lately()
        else:
            self.remove_all([key])

    def remove_all(self, keys: Sequence[str]) -> None:
        self._delete(keys, fenced=True)

    def remove_folder(self, folder: str) -> None:
        self.clear(folder, ())

    def clear(self, folder: str, keep: Collection[str]) -> None:
        start = len(folder) + bool(folder)
        doomed = (key for key, _ in self.store.objects(folder) if key[start:].partition("/")[0] not in keep)
        while keys := list(itertools.islice(doomed, 16 * PAGE)):
            self.remove_all(keys)

    def _delete(self, keys: Sequence[str], *, fenced: bool = False) -> None:
        """A deletion can have no condition, so the fence is looked at just before each."""

        def delete(some: Sequence[str]) -> None:
            paths = [self.store.locate(key) for key in some]

            def attempt(client: Any) -> None:
                if fenced:
                    self.check()
                client.delete(paths)

            with contextlib.suppress(Absent):
                self.store.connection.request(paths[0], attempt)

        # Only S3 takes many keys in a request and passes over those that are gone.
        size = PAGE if self.store.connection.origin.scheme == "s3" else 1
        list(self.store.map(delete, (keys[at : at + size] for at in range(0, len(keys), size))))

    def sync(self, keys: Iterable[str]) -> None:
        """A write is durable once it is answered."""
