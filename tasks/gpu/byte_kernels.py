"""Launches the kernels of bytes.cu."""

import numpy as np
from numpy.typing import ArrayLike

from tilewright.core.digest import Integers
from tilewright.tasks.compute.device import Row
from tilewright.tasks.cuda.compiler import blocks, kernel
from tilewright.tasks.cuda.streams import table

_THREADS = 256


def address(row: Row) -> int:
    return int(row.block.data.ptr + row.number * row.block.shape[1])


def move(sources: Integers, targets: Integers, lengths: Integers) -> None:
    if len(lengths):
        width = max(1, min(blocks(int(lengths.max()), 64 << 10), blocks(8192, len(lengths))))
        kernel("bytes.cu", "move")(
            (len(lengths), width), (_THREADS,), (table(np.stack([sources, targets, lengths], 1)),)
        )


def shuffle(name: str, chunks: ArrayLike, size: int) -> None:
    """`name` is shuffle or unshuffle. Each row is a source, target, type size, block size, and 1 for bits."""
    rows = table(chunks)
    kernel("bytes.cu", name)((len(rows), min(blocks(size, 16 << 10), 4096)), (_THREADS,), (rows, np.uint32(size)))
