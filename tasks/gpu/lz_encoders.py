"""Launches zstd.cu and deflate.cu: the GPU's encoders of zstd, gzip and zlib, and those formats' checksums."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.compiler import count_blocks, load_kernel
from tilewright.tasks.cuda.streams import upload, upload_table
from tilewright.tasks.gpu.scratch import Scratch

_WARP = 32
_NEIGHBOURS = 3  # The previous pixel, row and plane.
_MAX_WARPS = 4096  # About what a large GPU runs at once. Each has working memory of its own.
_BLOCK_OVERHEAD_BYTES = 5  # The most that a block grows by, in any of the formats.
_FRAME_OVERHEAD_BYTES = 20  # The same for a frame's header and trailer.


class _FrameFormat(NamedTuple):
    """The source of a format's kernels."""

    file: str
    prelude: str
    block_bytes: int  # Must equal BLOCK_BYTES in the file.

    def launch(self, kernel: str, warps: int, *arguments: Any) -> None:
        """Queues one of the kernels, in blocks of one warp."""
        load_kernel(self.file, kernel, self.prelude)((warps,), (_WARP,), arguments)


FORMATS = {
    "zstd": _FrameFormat("zstd.cu", "", 1 << 16),
    "gzip": _FrameFormat("deflate.cu", "constexpr bool IS_GZIP = true;", 65520),
    "zlib": _FrameFormat("deflate.cu", "constexpr bool IS_GZIP = false;", 65520),
}


class LzCompressor:
    """A `BatchCompressor` that writes one standard frame of zstd, gzip or zlib for each stream."""

    def __init__(self, name: str, strides: Sequence[int], *, checksum: bool = False) -> None:
        """`strides` say how many bytes back the neighbours of a pixel lie, nearest first. Matches are sought there.

        `checksum` is for zstd, since the other formats always have one.
        """
        self._name, self._format = name, FORMATS[name]
        self._strides = np.array([*strides, *[0] * _NEIGHBOURS][:_NEIGHBOURS], np.uint32)
        self._has_checksum = checksum or name != "zstd"

    def bound(self, size: int) -> int:
        """The room that `size` bytes need to be compressed into, as a multiple of 16."""
        overhead = _FRAME_OVERHEAD_BYTES + _BLOCK_OVERHEAD_BYTES * count_blocks(size, self._format.block_bytes)
        return 16 * count_blocks(size + overhead, 16)

    def workspace(self, count: int, longest: int) -> int:
        """The working memory for `count` streams: a slot for each block, and two for each warp."""
        blocks = count * count_blocks(longest, self._format.block_bytes)
        return (blocks + 2 * min(blocks, _MAX_WARPS)) * self._slot_bytes(longest)

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        """Queues a batch on the current stream, and returns the compressed lengths on the GPU."""
        count, longest = len(sources), int(sizes.max())
        per_frame, pitch = count_blocks(longest, self._format.block_bytes), self._slot_bytes(longest)
        blocks = count * per_frame
        slots = scratch.address("blocks", self.workspace(count, longest))
        work = np.uint64(slots + blocks * pitch)
        frames = upload_table(np.stack([sources, targets, sizes], 1))
        block_lengths, frame_lengths = cp.empty(blocks, np.uint32), cp.empty(count, np.int64)
        shared = (frames, np.uint32(per_frame), np.uint32(pitch), np.uint64(slots), block_lengths)
        warps = min(blocks, _MAX_WARPS)
        self._format.launch("compress", warps, *shared, np.uint32(blocks), upload(self._strides), work)
        checksums = content_checksums(self._name, sources, sizes) if self._has_checksum else np.uint64(0)
        self._format.launch("assemble", blocks, *shared, checksums, frame_lengths)
        return frame_lengths

    def _slot_bytes(self, longest: int) -> int:
        return 16 * count_blocks(min(longest, self._format.block_bytes), 16)


def content_checksums(name: str, contents: Integers, sizes: Integers) -> Any:
    """Queues the checksums that a format's frames of the bytes at these addresses have. Returns them on the GPU."""
    checksums = cp.empty(len(contents), np.uint32)
    frames = upload_table(np.stack([contents, np.zeros_like(contents), sizes], 1))
    FORMATS[name].launch("checksum", len(contents), frames, checksums)
    return checksums
