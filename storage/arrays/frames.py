"""Walks zstd and Blosc frames on the host, because nvCOMP's behaviour on a bad one is undefined.

A ValueError means "not for the GPU". The CPU codec then decodes the chunk or names its fault.
"""

import struct
from typing import NamedTuple

from tilewright.storage.stores.disk import Data

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_BLOCK = 128 << 10
_RAW, _RUN, _COMPRESSED = range(3)

BLOSC_HEADER = 16
BYTE_SHUFFLE, STORED, BIT_SHUFFLE, UNSPLIT = 0x1, 0x2, 0x4, 0x10
BLOSC_LZ4, BLOSC_ZSTD = 1, 4
_read_length = struct.Struct("<I").unpack_from


def _zstd_header(frame: Data) -> tuple[int, int | None]:
    """The header's length, and the content size if it is stated."""
    if len(frame) < 6 or frame[:4] != _ZSTD_MAGIC:
        raise ValueError("it does not begin with a zstd frame")
    flags = frame[4]
    single_segment = flags >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    width = (single_segment, 2, 4, 8)[flags >> 6]
    stated = int.from_bytes(frame[start : start + width], "little") + (256 if width == 2 else 0)
    return start + width, stated if width else None


def zstd_bound(data: Data) -> tuple[int, bool]:
    """The most bytes that all the frames can hold, and whether each states its size."""
    view, most, all_stated = memoryview(data), 0, True
    while len(view):
        if view[0] >> 4 == 5 and bytes(view[1:4]) == b"\x2a\x4d\x18":  # A skippable frame.
            view = view[8 + int.from_bytes(view[4:8], "little") :]
            continue
        (at, stated), blocks, last = _zstd_header(view), 0, 0
        while not last:
            if at + 3 > len(view):
                raise ValueError("it ends early")
            header = int.from_bytes(view[at : at + 3], "little")
            last, kind, length = header & 1, header >> 1 & 3, header >> 3
            at += 3 + (1 if kind == _RUN else length)
            blocks += _ZSTD_BLOCK if kind == _COMPRESSED else length
        most += blocks if stated is None else stated
        all_stated &= stated is not None
        view = view[at + (view[4] & 4) :]  # That flag is worth its checksum's length.
    return most, all_stated


def check_zstd(frame: Data, size: int) -> None:
    """Requires one whole frame of `size` bytes, with no dictionary and no checksum."""
    at, stated = _zstd_header(frame)
    if frame[4] & 0b1111:  # nvCOMP would not verify a checksum.
        raise ValueError("the frame has a dictionary, a checksum or a reserved bit")
    if stated not in (size, None):
        raise ValueError(f"the frame holds {stated} bytes, not {size}")
    end, least, most, last = len(frame), 0, 0, 0
    while not last:
        if at + 3 > end:
            raise ValueError("the frame ends early")
        header = frame[at] | frame[at + 1] << 8 | frame[at + 2] << 16
        last, kind, length = header & 1, header >> 1 & 3, header >> 3
        if kind > _COMPRESSED or length > _ZSTD_BLOCK or (kind == _COMPRESSED and length < 2):
            raise ValueError("a block header is invalid")
        at += 3 + (1 if kind == _RUN else length)
        least += 0 if kind == _COMPRESSED else length
        most += _ZSTD_BLOCK if kind == _COMPRESSED else length
    if at != end or not least <= size <= most:
        raise ValueError("the blocks do not add up to the frame")


class BloscHeader(NamedTuple):
    flags: int
    typesize: int
    blocksize: int

    @property
    def codec(self) -> int:
        return self.flags >> 5

    @property
    def splits(self) -> int:
        """Streams in each full block. A last, short block is always one stream."""
        small = self.typesize > 16 or self.blocksize // self.typesize < 128
        return 1 if self.flags & UNSPLIT or small else self.typesize


def blosc_header(frame: Data, size: int) -> BloscHeader:
    if len(frame) < BLOSC_HEADER:
        raise ValueError("it is shorter than a Blosc header")
    version, _, flags, typesize, content, blocksize, length = struct.unpack_from("<4B3I", frame)
    if version != 2 or not typesize or not 0 < blocksize < 1 << 31:
        raise ValueError("it does not begin with a Blosc header")
    if length > len(frame):
        raise ValueError(f"it is cut short, at {len(frame)} bytes of {length}")
    if content != size:
        raise ValueError(f"it holds {content} bytes where the metadata implies {size}")
    return BloscHeader(flags, typesize, blocksize)


def blosc_streams(frame: Data, size: int) -> tuple[BloscHeader, list[int]]:
    """The header, and four numbers for each stream: its offset and length, then its content's.

    A stream as long as its content is stored uncompressed.
    """
    header, end = blosc_header(frame, size), len(frame)
    if header.flags & STORED:
        if end < BLOSC_HEADER + size:
            raise ValueError("the frame ends early")
        return header._replace(flags=STORED), [BLOSC_HEADER, size, 0, size]
    blocksize, splits = header.blocksize, header.splits
    if header.codec not in (BLOSC_LZ4, BLOSC_ZSTD) or header.flags & 0x8 or blocksize % splits:
        raise ValueError("the GPU has no decoder for this kind of frame")
    blocks = -(-size // blocksize)
    first = BLOSC_HEADER + 4 * blocks
    if first > end:
        raise ValueError("the frame ends early")
    full, rest = divmod(size, blocksize)
    contents = [(blocksize // splits,) * splits] * full + [(rest,)] * bool(rest)
    streams: list[int] = []
    done, nested = 0, header.codec == BLOSC_ZSTD
    # This loop runs for every 128 KiB of a source, under Python's lock.
    for at, block in zip(struct.unpack_from(f"<{blocks}I", frame, BLOSC_HEADER), contents, strict=True):
        for content in block:
            length = _read_length(frame, at)[0] if first <= at <= end - 4 else 0
            at += 4
            if not 0 < length <= end - at:
                raise ValueError("a stream lies outside the frame")
            if nested and length != content:
                check_zstd(frame[at : at + length], content)
            streams += (at, length, done, content)
            at += length
            done += content
    return header, streams
