"""Decompresses with a limit, so that a small chunk cannot fill the memory."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any

import numcodecs

from tilewright.storage.arrays.codecs import frames
from tilewright.storage.stores.disk import BytesLike

BOUNDED_COMPRESSORS = ("gzip", "zlib", "bz2", "lzma", "zstd", "lz4", "blosc")
_ZLIB_OR_GZIP = 47  # The `wbits` with which zlib accepts either header.


def decompress(name: str, settings: dict[str, Any], data: BytesLike, size: int, limit: int) -> Any:
    """Decompresses data that should give `size` bytes. Raises rather than make many more than `limit`."""
    if name in ("gzip", "zlib"):
        return _decompress_streams(lambda: zlib.decompressobj(wbits=_ZLIB_OR_GZIP), data, limit)
    if name == "bz2":
        return _decompress_streams(bz2.BZ2Decompressor, data, limit)
    if name == "lzma":
        container = settings.get("format", lzma.FORMAT_XZ)
        filters = settings.get("filters") if container == lzma.FORMAT_RAW else None
        return _decompress_streams(lambda: lzma.LZMADecompressor(container, filters=filters), data, limit)
    if name == "zstd":
        bound, is_stated = frames.zstd_bound(data)
        if is_stated:
            _require_within_limit(bound, size, limit)
        elif bound > limit + frames.ZSTD_MAX_BLOCK:  # Its blocks may be short. With a buffer, it must fit exactly.
            return numcodecs.Zstd().decode(data, bytearray(size))
        return numcodecs.Zstd().decode(data)
    if name == "lz4":
        _require_within_limit(int.from_bytes(data[:4], "little"), size, limit)
        return numcodecs.LZ4().decode(data)
    stated_size = int.from_bytes(data[4:8], "little")
    frames.blosc_header(data, stated_size)  # Checks the header, since c-blosc trusts the sizes in it.
    _require_within_limit(stated_size, size, limit)
    return numcodecs.Blosc().decode(data)


def _require_within_limit(stated_size: int, size: int, limit: int) -> None:
    if stated_size > limit:
        raise ValueError(f"it holds {stated_size} bytes where the metadata implies {size}")


def _decompress_streams(new_decompressor: Callable[[], Any], data: BytesLike, limit: int) -> bytes:
    """Decompresses every stream in `data`, one after the other."""
    parts = []
    room = limit
    while len(data):
        stream = new_decompressor()
        parts.append(stream.decompress(data, room + 1))
        room -= len(parts[-1])
        if room < 0:
            raise ValueError(f"it holds over {limit} bytes, more than the metadata implies")
        if not stream.eof:
            raise ValueError("it ends early")
        data = stream.unused_data.lstrip(b"\0")
    return b"".join(parts)
