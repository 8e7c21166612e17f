"""Checks stored chunks on the host before they go to a GPU, since nvCOMP's behaviour on a bad one is undefined."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.storage.native.chunks import Chunks, call

COPIED, LZ4, ZSTD, DEFLATE, _BLOSC, _GZIP, _ZLIB = range(7)  # The codecs, as in frames.c.
CHUNK_CODECS = {"none": COPIED, "zstd": ZSTD, "blosc": _BLOSC, "gzip": _GZIP, "zlib": _ZLIB}
_USUAL_STREAM_BYTES = 16 << 10  # Blosc's streams are seldom shorter.
# native.h describes the fields of both.
FRAME = np.dtype([(name, "i8") for name in ("is_sound", "typesize", "blocksize", "bits", "checksum")])
STREAM = np.dtype([(name, "i8") for name in ("chunk", "offset", "length", "start", "size", "codec")])


class Walk(NamedTuple):
    """The structure of a batch of stored chunks."""

    frames: NDArray[Any]  # A FRAME for each chunk. One that is not sound is for the CPU, which can name its fault.
    streams: NDArray[Any]  # The STREAMs of those that are.


def usual_streams(size: int) -> int:
    """The most streams that a chunk of `size` bytes is likely to have."""
    return size // _USUAL_STREAM_BYTES + 2


def walk_frames(
    chunks: Chunks, buffer: NDArray[np.uint8], compressor: str, size: int, *, has_crc32c: bool = False
) -> Walk:
    """Walks chunks that each hold `size` bytes, and verifies their CRC32Cs.

    A checksum of a chunk's content is returned, for the caller to verify. The buffer is changed to suit nvCOMP.
    """
    frames = np.empty(len(chunks), FRAME)
    codec, room = CHUNK_CODECS[compressor], len(chunks) * usual_streams(size)
    while True:
        streams = np.empty(room, STREAM)
        count = call("walk_frames", chunks, len(chunks), buffer, codec, has_crc32c, size, frames, streams, room)
        if count <= room:
            return Walk(frames, streams[:count])
        room = count
