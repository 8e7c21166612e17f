"""The envelope of the checkpoint's binary files: a header that says whose they are, and a checksum.

A file begins with 8 bytes that name its kind and the 16 of the job id. It ends with a checksum of all before it, which
is big-endian, as xxHash writes it. Checksums are 64-bit XXH3. Other numbers take 8 bytes and are little-endian. A file
that fails its checksum, or has another header than the reader expects, counts as absent.
"""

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
