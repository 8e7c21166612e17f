"""Fetches an object, or a range of it. From a web server, it undoes any compression that was applied in transit.

A file whose Content-Encoding is gzip or deflate is fetched whole, even if it is a shard, and decompressed. So a server
must not set that header for a chunk's own codec.
"""

import errno
import gzip
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewright.storage.stores.remote import plain_http
from tilewright.storage.stores.remote.connection import Connection
from tilewright.storage.stores.remote.errors import BadHeaders, NoRange, StoreError
from tilewright.storage.stores.store import Extent

# Any other value of Content-Encoding is ignored. Uploaders leave "utf-8" or "aws-chunked" there.
_DECOMPRESSORS: dict[str, Callable[[memoryview], bytes] | None] = {
    "gzip": gzip.decompress,
    "x-gzip": gzip.decompress,
    "deflate": zlib.decompress,
    "br": None,
    "compress": None,
    "zstd": None,
}


class Fetched(NamedTuple):
    """A server's answer."""

    meta: Mapping[str, Any]  # The whole object's metadata, as obstore gives it.
    offset: int
    data: memoryview


def fetch_range(connection: Connection, path: str, extent: Extent) -> Fetched:
    """Fetches a range. A negative offset counts from the end. Raises NoRange if only the whole object can be had."""
    offset, size = extent

    def get(client: Any) -> Fetched:
        answer = client.get(path, options={"range": {"suffix": size} if offset < 0 else (offset, offset + size)})
        if _compressions(_encoding(connection, answer)):
            raise NoRange(errno.EINVAL, "the server gives parts of a compressed form only")
        return Fetched(answer.meta, answer.range[0], memoryview(answer.bytes()))

    return _request(connection, path, get)


def fetch_whole(connection: Connection, path: str) -> Fetched:
    """Fetches a whole object."""

    def get(client: Any) -> Fetched:
        answer = client.get(path)
        return _decompressed(answer.meta, _encoding(connection, answer), answer.bytes())

    try:
        return _request(connection, path, get)
    except BadHeaders:
        if not connection.origin.is_web:
            raise
    return _request(connection, path, lambda _: _decompressed(*plain_http.download(connection.origin, path)))


def fetch_meta(connection: Connection, path: str) -> Mapping[str, Any] | None:
    """A web file's metadata, from a HEAD request. None if the answer does not tell the file's own size."""

    def head(client: Any) -> Mapping[str, Any] | None:
        answer = client.get(path, options={"head": True})
        return None if _compressions(_encoding(connection, answer)) else dict(answer.meta)

    try:
        return connection.request(path, head)
    except BadHeaders:
        return None


def _request(connection: Connection, path: str, get: Callable[[Any], Fetched]) -> Fetched:
    """Makes a GET request, and notes the first file that a web server gives."""
    fetched = connection.request(path, get)
    if connection.origin.is_web and connection.traits.served_path is None:
        connection.traits.served_path = path
    return fetched


def _encoding(connection: Connection, answer: Any) -> str:
    """The Content-Encoding of one of obstore's answers. A bucket's is only a label on the bytes that it lists."""
    return str(answer.attributes.get("Content-Encoding", "")) if connection.origin.is_web else ""


def _compressions(encoding: str) -> list[str]:
    """The compressions that a Content-Encoding names, in the order in which they were applied."""
    return [name for name in map(str.strip, encoding.lower().split(",")) if name in _DECOMPRESSORS]


def _decompressed(meta: Mapping[str, Any], encoding: str, body: Any) -> Fetched:
    """The file that the body of an answer stands for."""
    data = memoryview(body)
    for name in reversed(_compressions(encoding)):
        if (decompress := _DECOMPRESSORS[name]) is None:
            problem = f"the server sends it with Content-Encoding: {name}, which is not supported. Download it first"
            raise StoreError(errno.EBADMSG, problem)
        try:
            data = memoryview(decompress(data))
        except (OSError, EOFError, zlib.error):
            problem = f"the server sends it with Content-Encoding: {name}, but it is no whole {name} stream"
            raise StoreError(errno.EBADMSG, problem) from None
    return Fetched({**meta, "size": len(data)}, 0, data)
