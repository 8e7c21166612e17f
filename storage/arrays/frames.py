"""Walks zstd and Blosc frames on the host, because nvCOMP's behaviour on a bad one is undefined.

A ValueError means "not for the GPU". The CPU codec then decodes the chunk or names its fault.
"""

import struct
from typing import NamedTuple

import google_crc32c
import numpy as np

from tilewright.storage.stores.disk import BytesLike

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
ZSTD_MAX_BLOCK = 128 << 10
_RAW, _RLE, _COMPRESSED = range(3)  # The kinds of zstd block.
_ZSTD_CHECKSUM_FLAG = 0x4
_ZSTD_CHECKSUM_BYTES = 4
_CRC32C_BYTES = 4

BLOSC_HEADER_BYTES = 16
# The flags in a Blosc header.
BYTE_SHUFFLE = 0x1
STORED = 0x2  # The content follows the header as it is.
BIT_SHUFFLE = 0x4
_DELTA = 0x8
UNSPLIT = 0x10  # Each block is one stream.
BLOSC_LZ4, BLOSC_ZSTD = 1, 4  # The numbers of Blosc's inner codecs.
_read_length = struct.Struct("<I").unpack_from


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


def without_crc32c(data: memoryview) -> memoryview:
    """The bytes that a CRC32C follows. Requires that it is theirs."""
    content, stated = data[:-_CRC32C_BYTES], int.from_bytes(data[-_CRC32C_BYTES:], "little")
    if not content or google_crc32c.value(np.frombuffer(content, np.uint8)) != stated:
        raise ValueError("its CRC32C is wrong")
    return content


def take_zstd_checksum(frame: memoryview) -> tuple[memoryview, int | None]:
    """Changes a frame, in place, to one without a checksum. Returns that, and the checksum if there was one."""
    _zstd_header(frame)
    if not frame[4] & _ZSTD_CHECKSUM_FLAG:
        return frame, None
    frame[4] ^= _ZSTD_CHECKSUM_FLAG
    return frame[:-_ZSTD_CHECKSUM_BYTES], int.from_bytes(frame[-_ZSTD_CHECKSUM_BYTES:], "little")


def check_zstd(frame: BytesLike, size: int) -> None:
    """Requires one whole frame of `size` bytes, with no dictionary and no checksum."""
    offset, stated = _zstd_header(frame)
    if frame[4] & 0b1111:  # nvCOMP would not verify a checksum.
        raise ValueError("the frame has a dictionary, a checksum or a reserved bit")
    if stated not in (size, None):
        raise ValueError(f"the frame holds {stated} bytes, not {size}")
    end = len(frame)
    least = most = 0  # The bounds on the content's size.
    last = 0
    while not last:
        if offset + 3 > end:
            raise ValueError("the frame ends early")
        header = frame[offset] | frame[offset + 1] << 8 | frame[offset + 2] << 16
        last, kind, length = header & 1, header >> 1 & 3, header >> 3
        if kind > _COMPRESSED or length > ZSTD_MAX_BLOCK or (kind == _COMPRESSED and length < 2):
            raise ValueError("a block header is invalid")
        offset += 3 + (1 if kind == _RLE else length)
        least += 0 if kind == _COMPRESSED else length
        most += ZSTD_MAX_BLOCK if kind == _COMPRESSED else length
    if offset != end or not least <= size <= most:
        raise ValueError("the blocks do not add up to the frame")


class BloscHeader(NamedTuple):
    """What a Blosc frame's header says about how to decode it."""

    flags: int
    typesize: int  # The bytes of one element.
    blocksize: int  # The bytes of content in a full block.

    @property
    def codec(self) -> int:
        """The number of the inner codec, such as BLOSC_LZ4."""
        return self.flags >> 5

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


def blosc_streams(frame: BytesLike, size: int) -> tuple[BloscHeader, list[int]]:
    """The header, and four numbers for each stream: its offset and length, then its content's.

    A stream as long as its content is stored uncompressed.
    """
    header = blosc_header(frame, size)
    end = len(frame)
    if header.flags & STORED:
        if end < BLOSC_HEADER_BYTES + size:
            raise ValueError("the frame ends early")
        return header._replace(flags=STORED), [BLOSC_HEADER_BYTES, size, 0, size]
    blocksize, splits = header.blocksize, header.splits
    if header.codec not in (BLOSC_LZ4, BLOSC_ZSTD) or header.flags & _DELTA or blocksize % splits:
        raise ValueError("the GPU has no decoder for this kind of frame")
    blocks = -(-size // blocksize)
    data_start = BLOSC_HEADER_BYTES + 4 * blocks  # Past the table of the blocks' offsets.
    if data_start > end:
        raise ValueError("the frame ends early")
    full_blocks, rest = divmod(size, blocksize)
    contents = [(blocksize // splits,) * splits] * full_blocks  # For each block, the content size of each stream.
    if rest:
        contents.append((rest,))
    streams: list[int] = []
    done = 0
    is_zstd = header.codec == BLOSC_ZSTD
    # This loop runs for every 128 KiB of a source, under the GIL.
    for offset, block in zip(struct.unpack_from(f"<{blocks}I", frame, BLOSC_HEADER_BYTES), contents, strict=True):
        for content in block:
            length = _read_length(frame, offset)[0] if data_start <= offset <= end - 4 else 0
            offset += 4
            if not 0 < length <= end - offset:
                raise ValueError("a stream lies outside the frame")
            if is_zstd and length != content:
                check_zstd(frame[offset : offset + length], content)
            streams += (offset, length, done, content)
            offset += length
            done += content
    return header, streams
