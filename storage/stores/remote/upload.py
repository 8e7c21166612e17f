"""An object on its way into a bucket: held until it is whole, or if large, sent in parts as it grows."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Protocol

import xxhash

from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.remote.stores import BucketStore
from tilewright.storage.stores.store import Version

MAX_BUFFERED_BYTES = 32 << 20  # A larger object is sent in parts.
PART_BYTES = 16 << 20  # S3 takes 10,000 parts.
_PARTS_IN_FLIGHT = 4


class UploadTarget(Protocol):
    """What an upload needs of a bucket's staging."""

    store: BucketStore

    def check(self) -> None:
        """Raises FencedError if the writer has lost its right to write."""

    def write(self, key: str, data: BytesLike) -> Version:
        """Stores a whole object."""

    def version(self, size: int, receipt: dict[str, Any]) -> Version:
        """The version of an object whose upload has given this receipt."""


class Upload:
    """A `Draft` in a bucket."""

    def __init__(self, staging: UploadTarget, key: str) -> None:
        self._staging = staging
        self._key = key
        self._hash = xxhash.xxh3_64()
        self._buffer = bytearray()
        self._multipart: _MultipartUpload | None = None
        self.size = 0

    def append(self, data: BytesLike) -> None:
        """Adds bytes to the object's end. Once it is large, they are sent at once."""
        self._hash.update(data)
        self.size += len(data)
        if self.size <= MAX_BUFFERED_BYTES:
            self._buffer += memoryview(data)
            return
        if self._multipart is None:
            self._multipart = _MultipartUpload(self._staging, self._key)
        buffered, self._buffer = self._buffer, bytearray()
        for view in (memoryview(buffered), memoryview(data)):
            for start in range(0, len(view), PART_BYTES):
                self._multipart.add(bytes(view[start : start + PART_BYTES]))

    def commit(self) -> tuple[Version, int]:
        """Sends what remains, and returns the object's version and checksum."""
        if self._multipart:
            version = self._staging.version(self.size, self._multipart.finish())
        else:
            version = self._staging.write(self._key, memoryview(self._buffer))
        self.close()
        return version, self._hash.intdigest()

    def close(self) -> None:
        """Frees the buffer, and aborts an upload in parts unless it was committed."""
        self._buffer = bytearray()
        if self._multipart:
            self._multipart.abandon()


class _MultipartUpload:
    """An upload in parts, under way.

    obstore pulls parts from an iterator, so it needs a thread to wait on. An error there aborts the upload.
    """

    def __init__(self, staging: UploadTarget, key: str) -> None:
        self._staging = staging
        self._queue: queue.Queue[bytes | None] = queue.Queue(1)
        self._abandoned = False
        self._receipt: Future[dict[str, Any]] = Future()
        threading.Thread(target=self._send, args=(staging.store.locate(key),), name="upload", daemon=True).start()

    def add(self, data: bytes | None) -> None:
        """Queues a part, or None for the end, waiting for room. Raises the upload's error if it has failed."""
        while not self._receipt.done():
            with contextlib.suppress(queue.Full):
                return self._queue.put(data, timeout=0.1)
        self._receipt.result()

    def finish(self) -> dict[str, Any]:
        """Completes the upload, and returns the server's receipt."""
        self._staging.check()  # As late as can be, since completing an upload takes no condition.
        self.add(None)
        return self._receipt.result()

    def abandon(self) -> None:
        """Has the upload aborted, without waiting for that."""
        self._abandoned = True
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(b"")  # Wakes the thread.

    def _queued_parts(self) -> Iterator[bytes]:
        while (data := self._queue.get()) is not None:
            if self._abandoned:
                raise InterruptedError
            yield data

    def _send(self, path: str) -> None:
        def put(client: Any) -> Any:
            return client.put(
                path, self._queued_parts(), use_multipart=True, chunk_size=PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT
            )

        try:
            self._receipt.set_result(self._staging.store.connection.multi_request(path, put, large=True))
        except BaseException as error:
            self._receipt.set_exception(error)
