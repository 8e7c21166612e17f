"""A stand-in for the CUDA driver whose "GPU" is the host's memory, so that the native relay runs without one."""

import contextlib
import ctypes

import numpy as np

from tilewright.storage.native.relay import GpuBytes, Link, Relay
from tilewright.tasks.chunkio.encoding import CpuEncoder

_Address = ctypes.c_void_p


class HostDriver:
    """Counts its copies and its live events. The copy whose number is `failing` fails."""

    def __init__(self, failing=None):
        self.copies, self.events, self._failing = [], [], failing
        self._functions = {
            "cuMemcpyAsync": ctypes.CFUNCTYPE(ctypes.c_int, _Address, _Address, ctypes.c_size_t)(self._copy),
            "cuEventCreate": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: self.events.append(None) or 0),
            "cuEventDestroy_v2": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: self.events.pop() or 0),
        }
        self._succeed = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)

    def __getitem__(self, name):
        return self._functions.get(name, self._succeed)

    def _copy(self, target, source, size):
        self.copies.append(size)
        if len(self.copies) == self._failing:
            return 700
        ctypes.memmove(target, source, size)
        return 0

    @contextlib.contextmanager
    def relay(self, buffer_bytes, threads):
        """Lends a relay, and checks that nothing was written beyond its buffers."""
        buffers = np.full(threads * buffer_bytes + 64, 0xAB, np.uint8)
        yield Relay(ctypes.pointer(Link.of(self, 0, 0)), buffers.ctypes.data, buffer_bytes, threads)
        assert (buffers[-64:] == 0xAB).all() and not self.events


def relay_writes(monkeypatch, driver):
    """Makes the CPU's encoder hand its batches over as a GPU's does."""

    @contextlib.contextmanager
    def locate(encoder, start, count):
        starts = encoder._chunk_starts
        with encoder.fetch(start, len(starts) - 1) as data, driver.relay(2 * int(np.diff(starts).max()), 3) as relay:
            yield GpuBytes(relay, np.frombuffer(data, np.uint8).ctypes.data)

    relayed = type("Relayed", (CpuEncoder,), {"locate": locate})
    monkeypatch.setattr("tilewright.tasks.chunkio.encoding.CpuEncoder", relayed)
