"""Launches zstd.cu, the GPU's zstd encoder and checksum."""

from collections.abc import Sequence
from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.compiler import count_blocks, load_kernel
from tilewright.tasks.cuda.streams import upload_table
from tilewright.tasks.gpu.scratch import Scratch

_WARP = 32
_BLOCK_BYTES = 1 << 16  # Must equal that of zstd.cu.
_NEIGHBOURS = 3  # The previous pixel, row and plane.
_MAX_WARPS = 4096  # About what a large GPU runs at once. Each has working memory of its own.
_BLOCK_HEADER_BYTES = 3
_FRAME_OVERHEAD_BYTES = 14  # The longest header, and a checksum.


class ZstdCompressor:
    """A `Compressor` that writes one standard zstd frame for each stream."""

    def __init__(self, strides: Sequence[int], *, checksum: bool = False) -> None:
        """`strides` say how many bytes back the neighbours of a pixel lie, nearest first. Matches are sought there."""
        self._strides = [*strides, *[0] * _NEIGHBOURS][:_NEIGHBOURS]
        self._checksum = checksum

    def bound(self, size: int) -> int:
        """The room that `size` bytes need to be compressed into, as a multiple of 16."""
        headers = _FRAME_OVERHEAD_BYTES + _BLOCK_HEADER_BYTES * count_blocks(size, _BLOCK_BYTES)
        return 16 * count_blocks(size + headers, 16)

    def workspace(self, count: int, longest: int) -> int:
        """The working memory for `count` streams: a slot for each block, and two for each warp."""
        blocks = count * count_blocks(longest, _BLOCK_BYTES)
        return (blocks + 2 * min(blocks, _MAX_WARPS)) * _slot_bytes(longest)

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        """Queues a batch on the current stream, and returns the compressed lengths on the GPU."""
        count, longest = len(sources), int(sizes.max())
        per_frame, pitch = count_blocks(longest, _BLOCK_BYTES), _slot_bytes(longest)
        blocks = count * per_frame
        slots = scratch.address("zstd blocks", self.workspace(count, longest))
        work = slots + blocks * pitch
        frames = upload_table(np.stack([sources, targets, sizes], 1))
        block_lengths, frame_lengths = cp.empty(blocks, np.uint32), cp.empty(count, np.int64)
        shared = (frames, np.uint32(per_frame), np.uint32(pitch), np.uint64(slots), block_lengths)
        load_kernel("zstd.cu", "compress")(
            (min(blocks, _MAX_WARPS),),
            (_WARP,),
            (*shared, np.uint32(blocks), upload_table(self._strides), np.uint64(work)),
        )
        checksums = content_checksums(sources, sizes) if self._checksum else np.uint64(0)
        load_kernel("zstd.cu", "assemble")((blocks,), (_WARP,), (*shared, checksums, frame_lengths))
        return frame_lengths


def content_checksums(contents: Integers, sizes: Integers) -> Any:
    """Queues the checksums that zstd frames of the bytes at these addresses have, and returns them on the GPU."""
    checksums = cp.empty(len(contents), np.uint32)
    frames = upload_table(np.stack([contents, np.zeros_like(contents), sizes], 1))
    load_kernel("zstd.cu", "checksum")((len(contents),), (_WARP,), (frames, checksums))
    return checksums


def _slot_bytes(longest: int) -> int:
    return 16 * count_blocks(min(longest, _BLOCK_BYTES), 16)
