"""Launches lz4.cu, which is quicker than nvCOMP's LZ4 encoder on the short matches of filtered images."""

from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.compiler import load_kernel
from tilewright.tasks.cuda.streams import upload_table
from tilewright.tasks.gpu.scratch import Scratch

_WARP = 32


class Lz4Compressor:
    """A `BatchCompressor` that writes standard LZ4 blocks, with one warp for each."""

    def bound(self, size: int) -> int:
        """The room that `size` bytes need to be compressed into, as a multiple of 16."""
        return (size + size // 255 + 31) // 16 * 16

    def workspace(self, count: int, longest: int) -> int:
        """The working memory for a batch, of which this kernel needs none."""
        return 0

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        """Queues a batch on the current stream, and returns the compressed lengths on the GPU."""
        lengths = cp.empty(len(sources), np.int64)
        block_table = upload_table(np.stack([sources, targets, sizes], 1))
        load_kernel("lz4.cu", "compress")((len(sources),), (_WARP,), (block_table, lengths))
        return lengths
