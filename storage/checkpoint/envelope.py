"""The envelope of the checkpoint's binary files: a header that says whose they are, and a checksum."""

import xxhash

_CHECKSUM_BYTES = 8


def seal(header: bytes, content: bytes | memoryview) -> bytes:
    """The bytes of a file: the header, the content, and a checksum of both."""
    digest = xxhash.xxh3_64(header)
    digest.update(content)
    return b"".join([header, content, digest.digest()])


def unseal(header: bytes, data: bytes | None) -> memoryview | None:
    """The content of a file, or None if the file is absent, is damaged or has another header."""
    if data is None or not data.startswith(header):
        return None
    body = memoryview(data)[:-_CHECKSUM_BYTES]
    if xxhash.xxh3_64_digest(body) != data[-_CHECKSUM_BYTES:]:
        return None
    return body[len(header) :]
