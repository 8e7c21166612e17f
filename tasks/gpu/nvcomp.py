"""nvCOMP's batched C interface, which decompresses standard zstd frames, LZ4 blocks and Deflate streams."""

import ctypes
import functools
from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.tasks.cuda.streams import upload_table
from tilewright.tasks.gpu.scratch import Scratch

_Size = ctypes.c_size_t
_Address = ctypes.c_void_p


class _Options(ctypes.Structure):
    """The 64 bytes of options that nvCOMP's calls take by value. Zero is the default of each."""

    _fields_ = (("backend", ctypes.c_int), ("others", ctypes.c_int * 15))


# NVCOMP_DECOMPRESS_BACKEND_CUDA. The default may choose Blackwell's hardware engine, which reports no corrupt input.
_OPTIONS = _Options(backend=2)


@functools.cache
def library() -> Any:
    """The nvCOMP library, or None if version 6 is not installed."""
    try:
        from nvidia import libnvcomp

        return libnvcomp.load_library() if libnvcomp.__version__.startswith("6.") else None
    except (ImportError, OSError):
        return None


class Codec:
    """One of nvCOMP's batched codecs. Its calls are queued on the current CUDA stream."""

    def __init__(self, name: str) -> None:
        """`name` is "Zstd", "LZ4" or "Deflate", as in the names of nvCOMP's functions."""
        self._name = name

    def _call(self, function: str, *arguments: Any) -> None:
        """Calls this codec's variant of an nvCOMP function, and raises if that fails."""
        if status := getattr(library(), f"nvcompBatched{self._name}{function}")(*arguments):
            raise RuntimeError(f"nvCOMP's {self._name} {function} failed with status {status}.")

    def workspace(self, count: int, longest: int, total: int) -> int:
        """The bytes of working memory to decompress a batch, from its uncompressed sizes."""
        size = _Size()
        arguments = _Size(count), _Size(longest), _OPTIONS, ctypes.byref(size), _Size(total), _current_stream()
        self._call("DecompressGetTempSize", *arguments)
        return size.value

    def decompress(self, streams: Integers, scratch: Scratch) -> Any:
        """Queues a batch to decompress. Returns a mask, on the GPU, of the streams that came out whole.

        Each row of `streams` is a source's address and length, then a target's.
        """
        count = len(streams)
        sizes = streams[:, 3]
        workspace_bytes = self.workspace(count, int(sizes.max()), int(sizes.sum()))
        workspace = _Address(scratch.address(self._name, workspace_bytes))
        source_table, length_table, target_table, size_table = upload_table(streams.T)
        produced, status = cp.zeros(count, np.int64), cp.full(count, -1, np.int32)
        self._call(
            "DecompressAsync",
            *map(_address, (source_table, length_table, size_table, produced)),
            *(
                _Size(count),
                workspace,
                _Size(workspace_bytes),
                _address(target_table),
                _OPTIONS,
                _address(status),
                _current_stream(),
            ),
        )
        return (status == 0) & (produced == size_table)


ZSTD = Codec("Zstd")
LZ4 = Codec("LZ4")
DEFLATE = Codec("Deflate")


def _address(array: Any) -> _Address:
    return _Address(array.data.ptr)


def _current_stream() -> _Address:
    return _Address(cp.cuda.get_current_stream().ptr)
