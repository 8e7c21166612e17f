"""Copies between the host and the GPU, through a ring of small pinned buffers."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import cupy as cp
import numpy as np

from tilewright.storage.arrays.codecs import Bytes
from tilewright.tasks.chunkio.decoding import GROUP_BYTES

_SLOT_BYTES = GROUP_BYTES * 17 // 16  # An I/O thread's portion, with room for chunks that did not compress.
_runtime = cp.cuda.runtime


def pinned(size: int, flags: int = 0) -> Bytes:
    """Not from CuPy's pool, which rounds up to a power of two."""
    memory = cp.cuda.PinnedMemoryPointer(cp.cuda.PinnedMemory(size, flags), 0)
    return np.frombuffer(memory, np.uint8, size)


class Slot:
    """Each copy has ended when its call returns, so the buffer is never reused too early."""

    def __init__(self, size: int, up: Any, down: Any) -> None:
        self.bytes = pinned(size)
        self.address = int(self.bytes.ctypes.data)
        self._up, self._down = up, down
        self._copied = cp.cuda.Event(block=True, disable_timing=True)

    def offset(self, data: memoryview) -> int:
        """Where `data` lies in this buffer. A ValueError if it does not."""
        offset = -1 if data.readonly else ctypes.addressof(ctypes.c_char.from_buffer(data)) - self.address
        if not 0 <= offset < self.bytes.size:
            raise ValueError("the chunk had no room")
        return offset

    def upload(self, address: int, size: int) -> None:
        self._copy(address, self.address, size, _runtime.memcpyHostToDevice, self._up)

    def download(self, address: int, size: int) -> Bytes:
        self._copy(self.address, address, size, _runtime.memcpyDeviceToHost, self._down)
        return self.bytes[:size]

    def _copy(self, to: int, source: int, size: int, kind: int, stream: Any) -> None:
        if size:
            _runtime.memcpyAsync(to, source, size, kind, stream.ptr)
            self._copied.record(stream)
            self._copied.synchronize()


class Ring:
    """Grows to the number of copies that are ever under way at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[Slot] = []
        self._streams = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
        self.held = 0

    @contextlib.contextmanager
    def slot(self, size: int) -> Iterator[Slot]:
        size = max(size, _SLOT_BYTES)
        with self._lock:
            slot = self._free.pop() if self._free else None
            if slot and slot.bytes.size < size:
                self.held -= slot.bytes.size
                slot = None
            if slot is None:
                size += size // 8 * (size > _SLOT_BYTES)  # So that a slightly larger chunk still fits.
                self.held += size
        slot = slot or Slot(size, *self._streams)
        try:
            yield slot
        finally:
            self._free.append(slot)
