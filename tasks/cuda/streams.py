"""The current stream: waiting for it, and moving small arrays to and from the GPU in its order.

A kernel moves them, through pinned memory. A copy engine would make them wait behind the chunks.
"""

import threading
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.tasks.cuda.compiler import count_blocks, load_kernel


class _LaneState(threading.local):
    """What each thread keeps for its own stream."""

    def __init__(self) -> None:
        self.event: Any = None  # Reused by each `sync`.
        self.pinned_in_use: list[Any] = []  # Queued kernels use these buffers, so they live until a wait.


_lane = _LaneState()


def sync() -> None:
    """Waits for the current stream, and lets go of the pinned buffers that its work used."""
    # A blocking event sleeps, where a stream's own wait would spin.
    _lane.event = _lane.event or cp.cuda.Event(block=True, disable_timing=True)
    _lane.event.record()
    _lane.event.synchronize()
    _lane.pinned_in_use.clear()


def mark() -> Callable[[], None]:
    """Returns a function that waits for the current stream's work so far.

    Some thread must call it, since it holds the pinned buffers of that work.
    """
    event = cp.cuda.Event(block=True, disable_timing=True)
    event.record()
    pinned_in_use, _lane.pinned_in_use = _lane.pinned_in_use, []

    def wait() -> None:
        event.synchronize()
        pinned_in_use.clear()

    return wait


def upload(values: NDArray[Any]) -> Any:
    """Queues a copy of a small host array to the GPU, and returns the array there."""
    host, array = _pinned_like(values), cp.empty(values.shape, values.dtype)
    host[...] = values
    _copy(host.ctypes.data, array.data.ptr, host.nbytes)
    return array


def upload_table(values: ArrayLike) -> Any:
    """Uploads addresses or sizes as int64, which is how the kernels take them."""
    return upload(np.asarray(values, np.int64))


def download(array: Any) -> NDArray[Any]:
    """Queues a copy of a small GPU array to the host. The result has its values only after a wait for the stream."""
    host = _pinned_like(array)
    _copy(array.data.ptr, host.ctypes.data, host.nbytes)
    return host


def _pinned_like(array: Any) -> NDArray[Any]:
    """An empty array in pinned memory, which is kept at least until this lane's next wait."""
    memory = cp.cuda.alloc_pinned_memory(array.nbytes)
    _lane.pinned_in_use.append(memory)
    return np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)


def _copy(source: int, target: int, size: int) -> None:
    """Queues a kernel that copies `size` bytes between two addresses."""
    arguments = np.uint64(source), np.uint64(target), np.int64(size)
    load_kernel("bytes.cu", "copy")((min(count_blocks(size, 4096), 64),), (256,), arguments)
