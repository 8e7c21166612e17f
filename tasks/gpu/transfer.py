"""Copies between the host and the GPU, through a ring of small pinned buffers."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import cupy as cp
import numpy as np

from tilewright.storage.arrays.codecs.chunk_codec import Bytes
from tilewright.storage.native.relay import Link, Relay
from tilewright.tasks.chunkio.decoding import GROUP_BYTES

_SLOT_BYTES = GROUP_BYTES * 17 // 16  # An I/O thread's group, with room for chunks that did not compress.
_LARGE_SLOT_BYTES = 4 * _SLOT_BYTES
_RELAY_BUFFER_BYTES = 2 << 20  # The least for each thread. Shorter copies would cost more in waits than in bytes.


def allocate_pinned(size: int, flags: int = 0) -> Bytes:
    """Allocates pinned host memory. It is not from CuPy's pool, which rounds up to a power of two."""
    memory = cp.cuda.PinnedMemoryPointer(cp.cuda.PinnedMemory(size, flags), 0)
    return np.frombuffer(memory, np.uint8, size)


class PinnedSlot:
    """One pinned buffer of the ring. Each copy has ended when its call returns, so it is never reused too early."""

    def __init__(self, size: int, up: Link, down: Link) -> None:
        self.bytes = allocate_pinned(size)
        self.address = int(self.bytes.ctypes.data)
        self._up, self._down = up, down

    def upload(self, address: int, size: int, start: int = 0) -> None:
        """Copies `size` bytes of this buffer, from `start` on, to an address on the GPU."""
        _check(self._up.copy(address, self.address + start, size))

    def download(self, address: int, size: int) -> Bytes:
        """Copies `size` bytes from an address on the GPU, and returns them as a view of this buffer."""
        _check(self._down.copy(self.address, address, size))
        return self.bytes[:size]


def _check(status: int) -> None:
    if status:
        raise cp.cuda.driver.CUDADriverError(status)


class PinnedRing:
    """A thread-safe pool of pinned buffers. It grows to the most copies that are ever under way at once."""

    def __init__(self, relay_threads: int) -> None:
        """The GPU's context must be current. `relay_threads` is the most that one relay has."""
        self._relay_threads = relay_threads
        self._lock = threading.Lock()
        self._free: list[PinnedSlot] = []
        self._streams = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        _check(driver.cuCtxGetCurrent(ctypes.byref(context)))
        self._up, self._down = (Link.of(driver, context.value or 0, stream.ptr) for stream in self._streams)
        self.bytes_held = 0

    @contextlib.contextmanager
    def slot(self, size: int) -> Iterator[PinnedSlot]:
        """Lends a buffer of at least `size` bytes."""
        size = max(size, _SLOT_BYTES)
        with self._lock:
            # The smallest that will do, and of those the last used.
            self._free.sort(key=lambda free: (free.bytes.size >= size, -free.bytes.size))
            slot = self._free.pop() if self._free and self._free[-1].bytes.size >= size else None
            # Freeing one waits for all the GPU's work, so that is done only to make room for a very large one.
            if slot is None and self._free and size > _LARGE_SLOT_BYTES:
                self.bytes_held -= self._free.pop(0).bytes.size
        if slot is None:
            if size > _SLOT_BYTES:
                size += size // 8  # So that a slightly larger chunk still fits.
            slot = PinnedSlot(size, self._up, self._down)
            with self._lock:
                self.bytes_held += size
        try:
            yield slot
        finally:
            with self._lock:
                self._free.append(slot)

    @contextlib.contextmanager
    def relay(self, count: int, longest: int, *, up: bool) -> Iterator[Relay]:
        """Lends a relay to the GPU or from it, for so many chunks of up to `longest` bytes."""
        size = max(longest, _RELAY_BUFFER_BYTES)
        threads = min(self._relay_threads, count)
        with self.slot(threads * size) as slot:
            yield Relay(ctypes.pointer(self._up if up else self._down), slot.address, size, threads)
