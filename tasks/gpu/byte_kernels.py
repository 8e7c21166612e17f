"""Launches the kernels of bytes.cu, which move and shuffle bytes for the codecs."""

import numpy as np
from numpy.typing import ArrayLike

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.compiler import count_blocks, load_kernel
from tilewright.tasks.cuda.streams import upload_table

_THREADS = 256


def move(sources: Integers, targets: Integers, lengths: Integers) -> None:
    """Queues many copies within the GPU as one kernel. The arrays give the addresses and length of each."""
    if len(lengths):
        blocks_per_move = max(1, min(count_blocks(int(lengths.max()), 64 << 10), count_blocks(8192, len(lengths))))
        load_kernel("bytes.cu", "move")(
            (len(lengths), blocks_per_move), (_THREADS,), (upload_table(np.stack([sources, targets, lengths], 1)),)
        )


def shuffle(name: str, chunks: ArrayLike, chunk_bytes: int) -> None:
    """Queues Blosc's shuffle of a batch of chunks, or its inverse. `name` is "shuffle" or "unshuffle".

    Each row of `chunks` is a source and a target address, a type size, a block size, and 1 for bits or 0 for bytes.
    """
    rows = upload_table(chunks)
    load_kernel("bytes.cu", name)(
        (len(rows), min(count_blocks(chunk_bytes, 16 << 10), 4096)), (_THREADS,), (rows, np.uint32(chunk_bytes))
    )
