"""Writes a PNG, so that pictures need no imaging library."""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray


def png(pixels: NDArray[np.uint8], palette: bytes = b"") -> bytes:
    """Rows of grey levels, or of places in a palette of RGB triples."""
    height, width = pixels.shape
    parts = {
        b"IHDR": struct.pack(">2I5B", width, height, 8, 3 if palette else 0, 0, 0, 0),
        **({b"PLTE": palette} if palette else {}),
        b"IDAT": zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes()),
        b"IEND": b"",
    }
    blocks = (
        struct.pack(">I", len(d)) + kind + d + struct.pack(">I", zlib.crc32(kind + d)) for kind, d in parts.items()
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(blocks)
