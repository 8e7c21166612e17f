"""The headers of zstd and Blosc frames, which say how much a chunk will take before it is decompressed."""

import struct
from typing import NamedTuple

from tilewright.storage.stores.disk import BytesLike

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
ZSTD_MAX_BLOCK = 128 << 10
_RAW, _RLE, _COMPRESSED = range(3)  # The kinds of zstd block.
_ZSTD_CHECKSUM_FLAG = 0x4
_ZSTD_CHECKSUM_BYTES = 4

BLOSC_HEADER_BYTES = 16
# The flags in a Blosc header.
BYTE_SHUFFLE = 0x1
BIT_SHUFFLE = 0x4
UNSPLIT = 0x10  # Each block is one stream.
BLOSC_LZ4, BLOSC_ZSTD = 1, 4  # The numbers of Blosc's inner codecs.


def _zstd_header(frame: BytesLike) -> tuple[int, int | None]:
    """The header's length, and the content size if it is stated."""
    if len(frame) < 6 or frame[:4] != _ZSTD_MAGIC:
        raise ValueError("it does not begin with a zstd frame")
    flags = frame[4]
    single_segment = flags >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]  # Past the window size and the dictionary's ID.
    width = (single_segment, 2, 4, 8)[flags >> 6]  # Of the field that holds the content size.
    stated = int.from_bytes(frame[start : start + width], "little") + (256 if width == 2 else 0)
    return start + width, stated if width else None


def zstd_bound(data: BytesLike) -> tuple[int, bool]:
    """The most bytes that all the frames can hold, and whether each states its size."""
    view = memoryview(data)
    most = 0
    all_stated = True
    while len(view):
        if view[0] >> 4 == 5 and bytes(view[1:4]) == b"\x2a\x4d\x18":  # A skippable frame.
            view = view[8 + int.from_bytes(view[4:8], "little") :]
            continue
        offset, stated = _zstd_header(view)
        most_in_blocks = 0
        last = 0
        while not last:
            if offset + 3 > len(view):
                raise ValueError("it ends early")
            header = int.from_bytes(view[offset : offset + 3], "little")
            last, kind, length = header & 1, header >> 1 & 3, header >> 3
            offset += 3 + (1 if kind == _RLE else length)
            most_in_blocks += ZSTD_MAX_BLOCK if kind == _COMPRESSED else length
        most += most_in_blocks if stated is None else stated
        all_stated &= stated is not None
        if view[4] & _ZSTD_CHECKSUM_FLAG:
            offset += _ZSTD_CHECKSUM_BYTES
        view = view[offset:]
    return most, all_stated


class BloscHeader(NamedTuple):
    """What a Blosc frame's header says about how to decode it."""

    flags: int
    typesize: int  # The bytes of one element.
    blocksize: int  # The bytes of content in a full block.

    @property
    def splits(self) -> int:
        """The number of streams in each full block. A last, short block is always one stream."""
        small = self.typesize > 16 or self.blocksize // self.typesize < 128
        return 1 if self.flags & UNSPLIT or small else self.typesize


def blosc_header(frame: BytesLike, size: int) -> BloscHeader:
    """Reads the header of a Blosc frame, and requires that the frame is whole and holds `size` bytes."""
    if len(frame) < BLOSC_HEADER_BYTES:
        raise ValueError("it is shorter than a Blosc header")
    version, _, flags, typesize, content, blocksize, length = struct.unpack_from("<4B3I", frame)
    if version != 2 or not typesize or not 0 < blocksize < 1 << 31:
        raise ValueError("it does not begin with a Blosc header")
    if length > len(frame):
        raise ValueError(f"it is cut short, at {len(frame)} bytes of {length}")
    if content != size:
        raise ValueError(f"it holds {content} bytes where the metadata implies {size}")
    return BloscHeader(flags, typesize, blocksize)
