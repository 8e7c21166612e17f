"""Launches take.cu. CuPy's own `take` needs a pass for each axis, and each is slower than this one."""

from collections.abc import Sequence
from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.compiler import ELEMENT_TYPES, UNSIGNED_TYPES, by_value, count_blocks, load_kernel
from tilewright.tasks.cuda.streams import upload_table

_THREADS = 256
_ELEMENTS_PER_THREAD = 8


def take(values: Any, indices: Sequence[Integers]) -> Any:
    """Queues `values[np.ix_(*indices)]`. The indices must lie within the array, and none may be empty."""
    taken = cp.empty(tuple(map(len, indices)), values.dtype)
    offsets = np.concatenate([own * stride for own, stride in zip(indices, values.strides, strict=True)])
    launch = load_kernel("take.cu", "take", _prelude(values.ndim, 4 if taken.size < 1 << 32 else 8, values.itemsize))
    launch(
        (count_blocks(taken.size, _THREADS * _ELEMENTS_PER_THREAD),),
        (_THREADS,),
        (by_value([taken.size, *taken.shape]), upload_table(offsets), values, taken),
    )
    return taken


def _prelude(rank: int, index_bytes: int, element_bytes: int) -> str:
    """The definitions that take.cu needs."""
    return f"constexpr int RANK = {rank}; typedef {UNSIGNED_TYPES[index_bytes]} Index;\n{ELEMENT_TYPES[element_bytes]}"
