"""An object on its way into a bucket: held until it is whole, or if large, sent in parts as it grows."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Protocol

import xxhash

from tilewright.storage.stores.disk import Data
from tilewright.storage.stores.remote.stores import Bucket
from tilewright.storage.stores.store import Version

MOST_HELD = 32 << 20
PART = 16 << 20  # S3 takes 10,000 parts.
_PARTS_IN_FLIGHT = 4


class Destination(Protocol):
    """What an upload needs of a bucket's staging."""

    store: Bucket

    def check(self) -> None:
        """Raises FencedError if the writer has lost its right to write."""

    def write(self, key: str, data: Data) -> Version:
        """Stores a whole object."""

    def version(self, size: int, receipt: dict[str, Any]) -> Version:
        """The version of an object whose upload has given this receipt."""


class Upload:
    def __init__(self, staging: Destination, key: str) -> None:
        self._staging, self._key = staging, key
        self._hash = xxhash.xxh3_64()
        self._held = bytearray()
        self._parts: _Parts | None = None
        self.size = 0

    def append(self, data: Data) -> None:
        self._hash.update(data)
        self.size += len(data)
        if self.size <= MOST_HELD:
            self._held += memoryview(data)
            return
        self._parts = self._parts or _Parts(self._staging, self._key)
        held, self._held = self._held, bytearray()
        for whole in (memoryview(held), memoryview(data)):
            for at in range(0, len(whole), PART):
                self._parts.give(bytes(whole[at : at + PART]))

    def commit(self) -> tuple[Version, int]:
        if self._parts:
            version = self._staging.version(self.size, self._parts.finish())
        else:
            version = self._staging.write(self._key, memoryview(self._held))
        self.close()
        return version, self._hash.intdigest()

    def close(self) -> None:
        self._held = bytearray()
        if self._parts:
            self._parts.abandon()


class _Parts:
    """obstore pulls parts from an iterator, so it needs a thread to wait on. An error there aborts the upload."""

    def __init__(self, staging: Destination, key: str) -> None:
        self._staging = staging
        self._waiting: queue.Queue[bytes | None] = queue.Queue(1)
        self._abandoned = False
        self._receipt: Future[dict[str, Any]] = Future()
        threading.Thread(target=self._send, args=(staging.store.locate(key),), name="upload", daemon=True).start()

    def give(self, data: bytes | None) -> None:
        while not self._receipt.done():
            with contextlib.suppress(queue.Full):
                return self._waiting.put(data, timeout=0.1)
        self._receipt.result()

    def finish(self) -> dict[str, Any]:
        self._staging.check()  # As late as can be, since completing an upload takes no condition.
        self.give(None)
        return self._receipt.result()

    def abandon(self) -> None:
        self._abandoned = True
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(b"")

    def _pull(self) -> Iterator[bytes]:
        while (data := self._waiting.get()) is not None:
            if self._abandoned:
                raise InterruptedError
            yield data

    def _send(self, path: str) -> None:
        def put(client: Any) -> Any:
            return client.put(path, self._pull(), use_multipart=True, chunk_size=PART, max_concurrency=_PARTS_IN_FLIGHT)

        try:
            self._receipt.set_result(self._staging.store.connection.series(path, put, large=True))
        except BaseException as error:
            self._receipt.set_exception(error)
