"""Launches lz4.cu."""

from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.compiler import kernel
from tilewright.tasks.cuda.streams import table
from tilewright.tasks.gpu.scratch import Scratch

_WARP = 32


class Lz4Compressor:
    def bound(self, size: int) -> int:
        return (size + size // 255 + 31) // 16 * 16

    def workspace(self, count: int, longest: int, total: int) -> int:
        return 0

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        lengths = cp.empty(len(sources), np.int64)
        blocks = table(np.stack([sources, targets, sizes], 1))
        kernel("lz4.cu", "compress")((len(sources),), (_WARP,), (blocks, lengths))
        return lengths
