"""Decodes and encodes many chunks in one call on the CPU: uncompressed ones, Blosc and zstd.

The work is done by the C libraries inside numcodecs' extension modules, so the bytes are those that numcodecs gives.
Whatever is not done here is left to numcodecs itself, which can name the cause.
"""

import ctypes
import functools
import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.storage.native.chunks import Chunks, call

_KINDS = ("none", "blosc", "zstd")  # As in codecs.c.
_FUNCTIONS = {
    "blosc": ("blosc_compress_ctx", "blosc_decompress_ctx"),
    "zstd": (
        *("ZSTD_createCCtx", "ZSTD_CCtx_setParameter", "ZSTD_compress2", "ZSTD_freeCCtx"),
        *("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx"),
    ),
}
_AUTOMATIC_SHUFFLE, _BYTE_SHUFFLE, _BIT_SHUFFLE = -1, 1, 2


class BatchCodec(ctypes.Structure):
    """How an array's chunks are stored. It must match BatchCodec in codecs.c."""

    _fields_ = (
        ("kind", ctypes.c_int64),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        *((name, ctypes.c_int64) for name in ("size", "has_crc32c")),
        *((name, ctypes.c_int64) for name in ("level", "has_checksum", "shuffle", "typesize", "blocksize")),
        ("cname", ctypes.c_char_p),
    )

    @classmethod
    def for_decoding(cls, name: str, size: int, *, has_crc32c: bool = False) -> "BatchCodec | None":
        """The codec of chunks of `size` bytes under the named compressor, or None if this library cannot run that."""
        functions = _functions(name) if name in _FUNCTIONS else None
        return cls(_KINDS.index(name), functions, size, has_crc32c) if functions or name == "none" else None

    @classmethod
    def for_encoding(cls, name: str, size: int, itemsize: int, settings: dict[str, Any]) -> "BatchCodec | None":
        """The same, with all the settings of a numcodecs codec."""
        codec = cls.for_decoding(name, size)
        if codec and name == "zstd":
            codec.level, codec.has_checksum = settings["level"], bool(settings["checksum"])
        if codec and name == "blosc":
            codec.level, codec.cname = settings["clevel"], settings["cname"].encode()
            codec.shuffle, codec.typesize, codec.blocksize = settings["shuffle"], itemsize, settings["blocksize"] or 0
            if codec.shuffle == _AUTOMATIC_SHUFFLE:
                codec.shuffle = _BIT_SHUFFLE if itemsize == 1 else _BYTE_SHUFFLE
        return codec


@functools.cache
def _functions(name: str) -> "ctypes.Array[ctypes.c_void_p] | None":
    """The addresses of a compressor's functions, or None if this build of numcodecs hides them."""
    try:
        module = ctypes.CDLL(importlib.import_module(f"numcodecs.{name}").__file__)
        addresses = [ctypes.cast(module[function], ctypes.c_void_p) for function in _FUNCTIONS[name]]
    except (OSError, AttributeError):
        return None
    return (ctypes.c_void_p * len(addresses))(*addresses)


def decode_chunks(
    codec: BatchCodec, chunks: Chunks, buffer: NDArray[np.uint8], addresses: Integers
) -> NDArray[np.bool_]:
    """Decodes chunks that lie in a buffer, each to its address. Returns which of them were sound."""
    decoded = np.zeros(len(chunks), bool)
    call("decode_chunks", ctypes.byref(codec), chunks, len(chunks), buffer, addresses, decoded)
    return decoded


def encode_chunks(codec: BatchCodec, addresses: Integers) -> tuple[NDArray[np.uint8], Integers] | None:
    """Encodes the chunks at these addresses. Returns their bytes end to end and their lengths, or None on an error."""
    room = codec.size + codec.size // 256 + 64  # No less than ZSTD_compressBound, or Blosc's header and the chunk.
    buffer, lengths = np.empty(len(addresses) * room, np.uint8), np.empty(len(addresses), np.int64)
    if call("encode_chunks", ctypes.byref(codec), addresses, len(addresses), buffer, room, lengths) < len(addresses):
        return None
    return buffer[: lengths.sum()], lengths
