"""Copies between the host and the GPU, through a ring of small pinned buffers."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import cupy as cp
import numpy as np

from tilewright.storage.arrays.codecs.chunk_codec import Bytes
from tilewright.tasks.chunkio.decoding import GROUP_BYTES

_SLOT_BYTES = GROUP_BYTES * 17 // 16  # An I/O thread's group, with room for chunks that did not compress.
_runtime = cp.cuda.runtime


def allocate_pinned(size: int, flags: int = 0) -> Bytes:
    """Allocates pinned host memory. It is not from CuPy's pool, which rounds up to a power of two."""
    memory = cp.cuda.PinnedMemoryPointer(cp.cuda.PinnedMemory(size, flags), 0)
    return np.frombuffer(memory, np.uint8, size)


class PinnedSlot:
    """One pinned buffer of the ring. Each copy has ended when its call returns, so it is never reused too early."""

    def __init__(self, size: int, upload_stream: Any, download_stream: Any) -> None:
        self.bytes = allocate_pinned(size)
        self.address = int(self.bytes.ctypes.data)
        self._upload_stream = upload_stream
        self._download_stream = download_stream
        self._copied = cp.cuda.Event(block=True, disable_timing=True)

    def upload(self, address: int, size: int, start: int = 0) -> None:
        """Copies `size` bytes of this buffer, from `start` on, to an address on the GPU."""
        self._copy(address, self.address + start, size, _runtime.memcpyHostToDevice, self._upload_stream)

    def download(self, address: int, size: int) -> Bytes:
        """Copies `size` bytes from an address on the GPU, and returns them as a view of this buffer."""
        self._copy(self.address, address, size, _runtime.memcpyDeviceToHost, self._download_stream)
        return self.bytes[:size]

    def _copy(self, target: int, source: int, size: int, kind: int, stream: Any) -> None:
        if size:
            _runtime.memcpyAsync(target, source, size, kind, stream.ptr)
            self._copied.record(stream)
            self._copied.synchronize()


class PinnedRing:
    """A thread-safe pool of pinned buffers. It grows to the most copies that are ever under way at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[PinnedSlot] = []
        self._streams = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)  # Up, and down.
        self.bytes_held = 0

    @contextlib.contextmanager
    def slot(self, size: int) -> Iterator[PinnedSlot]:
        """Lends a buffer of at least `size` bytes."""
        size = max(size, _SLOT_BYTES)
        with self._lock:
            slot = self._free.pop() if self._free else None
            if slot and slot.bytes.size < size:
                self.bytes_held -= slot.bytes.size
                slot = None
            if slot is None:
                if size > _SLOT_BYTES:
                    size += size // 8  # So that a slightly larger chunk still fits.
                self.bytes_held += size
        slot = slot or PinnedSlot(size, *self._streams)
        try:
            yield slot
        finally:
            self._free.append(slot)
