"""The envelope of the checkpoint's binary files: a header that says whose they are, and a checksum."""

import xxhash


def seal(header: bytes, content: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_64(header)
    digest.update(content)
    return b"".join([header, content, digest.digest()])


def unseal(header: bytes, data: bytes | None) -> memoryview | None:
    """The content of a file, or None if the file is absent, is damaged or has another header."""
    if data is None or not data.startswith(header):
        return None
    body = memoryview(data)[:-8]
    return body[len(header) :] if xxhash.xxh3_64_digest(body) == data[-8:] else None
