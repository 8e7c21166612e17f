"""nvCOMP's batched C interface, for standard zstd frames and LZ4 blocks."""

import ctypes
import functools
from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.streams import table
from tilewright.tasks.gpu.scratch import Scratch

_Size = ctypes.c_size_t
_Address = ctypes.c_void_p


class _Options(ctypes.Structure):
    _fields_ = (("defaults", ctypes.c_int * 16),)


@functools.cache
def library() -> Any:
    """None if nvCOMP 6 is not installed."""
    try:
        from nvidia import libnvcomp

        return libnvcomp.load_library() if libnvcomp.__version__.startswith("6.") else None
    except (ImportError, OSError):
        return None


class Codec:
    """Calls are queued on the current stream."""

    def __init__(self, name: str) -> None:
        """`name` is Zstd or LZ4."""
        self._name = name

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(library(), f"nvcompBatched{self._name}{function}")(*arguments):
            raise RuntimeError(f"nvCOMP's {self._name} {function} failed with status {status}.")

    def bound(self, size: int) -> int:
        bound = _Size()
        self._call("CompressGetMaxOutputChunkSize", _Size(size), _Options(), ctypes.byref(bound))
        return -(-bound.value // 16) * 16

    def workspace(self, count: int, longest: int, total: int, direction: str = "Compress") -> int:
        """The working memory to Compress or Decompress a batch."""
        size = _Size()
        arguments = _Size(count), _Size(longest), _Options(), ctypes.byref(size), _Size(total), _stream()
        self._call(f"{direction}GetTempSize", *arguments)
        return size.value

    def decompress(self, streams: Integers, scratch: Scratch) -> Any:
        """Each row is a source address and length, then a target's. Returns which came out whole."""
        count, sizes = len(streams), streams[:, 3]
        room = self.workspace(count, int(sizes.max()), int(sizes.sum()), "Decompress")
        temporary = _Address(scratch.address(self._name, room))
        source, length, target, size = table(streams.T)
        produced, status = cp.zeros(count, np.int64), cp.full(count, -1, np.int32)
        self._call(
            "DecompressAsync",
            *map(_address, (source, length, size, produced)),
            *(_Size(count), temporary, _Size(room), _address(target), _Options(), _address(status), _stream()),
        )
        return (status == 0) & (produced == size)

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        count, longest = len(sources), int(sizes.max())
        room = self.workspace(count, longest, int(sizes.sum()))
        temporary = _Address(scratch.address(self._name, room))
        source, size, target = table([sources, sizes, targets])
        produced, status = cp.zeros(count, np.int64), cp.full(count, -1, np.int32)
        self._call(
            "CompressAsync",
            *(_address(source), _address(size), _Size(longest), _Size(count), temporary, _Size(room)),
            *(_address(target), _address(produced), _Options(), _address(status), _stream()),
        )
        return produced * (status == 0)


ZSTD, LZ4 = Codec("Zstd"), Codec("LZ4")


def _address(array: Any) -> _Address:
    return _Address(array.data.ptr)


def _stream() -> _Address:
    return _Address(cp.cuda.get_current_stream().ptr)
