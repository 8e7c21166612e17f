"""Writes a PNG, so that pictures need no imaging library."""

import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_BYTES = 33  # The signature and the first block.
# PNG's colour types.
_GREYSCALE = 0
_RGB = 2
_INDEXED = 3


def encode_png(pixels: NDArray[np.uint8], palette: bytes = b"", title: str = "") -> bytes:
    """A PNG file of a 2-D image. Its pixels are grey levels, indices into a palette, or RGB along a third axis."""
    height, width = pixels.shape[:2]
    colour_type = _INDEXED if palette else _RGB if pixels.ndim == 3 else _GREYSCALE
    blocks = [_block(b"IHDR", struct.pack(">2I5B", width, height, 8, colour_type, 0, 0, 0))]
    if title:
        blocks.append(_title_block(title))
    if palette:
        blocks.append(_block(b"PLTE", palette))
    scanlines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # Each starts with its filter type: 0 for none.
    blocks.append(_block(b"IDAT", zlib.compress(scanlines.tobytes())))
    blocks.append(_block(b"IEND", b""))
    return _SIGNATURE + b"".join(blocks)


def has_title(path: Path, title: str) -> bool:
    """Whether a file is one that `encode_png` has given this title."""
    block = _title_block(title)
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES + len(block))[_HEADER_BYTES:] == block


def _title_block(title: str) -> bytes:
    return _block(b"tEXt", b"Title\0" + title.encode("latin-1"))


def _block(kind: bytes, data: bytes) -> bytes:
    """What PNG calls a chunk: a length, a type, the data and a CRC."""
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
