"""Decompresses with a limit, so that a small chunk cannot fill the memory."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any

import numcodecs

from tilewright.storage.arrays import frames
from tilewright.storage.stores.disk import Data

BOUNDED = ("gzip", "zlib", "bz2", "lzma", "zstd", "lz4", "blosc")
_ZSTD_BLOCK = 128 << 10


def inflate(name: str, settings: dict[str, Any], data: Data, size: int, limit: int) -> Any:
    """The content, which is expected to have `size` bytes. Raises rather than make many more than `limit`."""
    if name in ("gzip", "zlib"):
        return _streams(lambda: zlib.decompressobj(wbits=47), data, limit)
    if name == "bz2":
        return _streams(bz2.BZ2Decompressor, data, limit)
    if name == "lzma":
        form = settings.get("format", lzma.FORMAT_XZ)
        filters = settings.get("filters") if form == lzma.FORMAT_RAW else None
        return _streams(lambda: lzma.LZMADecompressor(form, filters=filters), data, limit)
    if name == "zstd":
        most, stated = frames.zstd_bound(data)
        if not stated and most > limit + _ZSTD_BLOCK:  # Its blocks may be short. With a buffer, it must fit exactly.
            return numcodecs.Zstd().decode(data, bytearray(size))
        _require(most if stated else 0, size, limit)
        return numcodecs.Zstd().decode(data)
    if name == "lz4":
        _require(int.from_bytes(data[:4], "little"), size, limit)
        return numcodecs.LZ4().decode(data)
    content = int.from_bytes(data[4:8], "little")
    frames.blosc_header(data, content)  # c-blosc trusts the sizes in it.
    _require(content, size, limit)
    return numcodecs.Blosc().decode(data)


def _require(content: int, size: int, limit: int) -> None:
    if content > limit:
        raise ValueError(f"it holds {content} bytes where the metadata implies {size}")


def _streams(start: Callable[[], Any], data: Data, limit: int) -> bytes:
    """Every stream in `data`, one after the other."""
    parts, room = [], limit
    while len(data):
        stream = start()
        parts.append(stream.decompress(data, room + 1))
        if (room := room - len(parts[-1])) < 0:
            raise ValueError(f"it holds over {limit} bytes, more than the metadata implies")
        if not stream.eof:
            raise ValueError("it ends early")
        data = stream.unused_data.lstrip(b"\0")
    return b"".join(parts)
