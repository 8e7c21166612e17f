"""The current stream: waiting for it, and moving small arrays to and from the GPU in its order.

A kernel moves them, through pinned memory. A copy engine would make them wait behind the chunks.
"""

import threading
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.tasks.cuda.compiler import blocks, kernel


class _Lane(threading.local):
    def __init__(self) -> None:
        self.event: Any = None
        self.in_use: list[Any] = []


_lane = _Lane()


def sync() -> None:
    """Waits for the current stream."""
    # It sleeps, where a stream's own wait would spin.
    _lane.event = _lane.event or cp.cuda.Event(block=True, disable_timing=True)
    _lane.event.record()
    _lane.event.synchronize()
    _lane.in_use.clear()


def mark() -> Callable[[], None]:
    """A wait for the current stream's work so far. Some thread must call it, since it holds that work's tables."""
    event = cp.cuda.Event(block=True, disable_timing=True)
    event.record()
    in_use, _lane.in_use = _lane.in_use, []

    def wait() -> None:
        event.synchronize()
        in_use.clear()

    return wait


def send(values: NDArray[Any]) -> Any:
    host, array = _pinned_like(values), cp.empty(values.shape, values.dtype)
    host[...] = values
    _copy(host.ctypes.data, array.data.ptr, host.nbytes)
    return array


def table(values: ArrayLike) -> Any:
    """Addresses or sizes as a kernel takes them."""
    return send(np.asarray(values, np.int64))


def receive(array: Any) -> NDArray[Any]:
    """The result holds the values only once the stream has been waited for."""
    host = _pinned_like(array)
    _copy(array.data.ptr, host.ctypes.data, host.nbytes)
    return host


def _pinned_like(array: Any) -> NDArray[Any]:
    memory = cp.cuda.alloc_pinned_memory(array.nbytes)
    _lane.in_use.append(memory)
    return np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)


def _copy(source: int, target: int, size: int) -> None:
    arguments = np.uint64(source), np.uint64(target), np.int64(size)
    kernel("bytes.cu", "copy")((min(blocks(size, 4096), 64),), (256,), arguments)
