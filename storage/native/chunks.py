"""The record of one chunk in a batch, and the call that hands arrays of records to the native library."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.core import native

# One chunk or shard of a batch. native.h describes the fields.
CHUNK = np.dtype(
    [
        *((name, "i8") for name in ("number", "offset", "length", "size")),
        *((name, "u8") for name in ("stamp", "ctime", "checksum")),
        ("served", "i8"),
    ]
)
Chunks = NDArray[Any]  # A contiguous array with the dtype CHUNK.
ALIGNMENT = 16  # Of each chunk in a buffer that is read into, as in files.c.


def new_chunks(numbers: ArrayLike) -> Chunks:
    """Records of the chunks with these numbers, of which nothing is known yet."""
    chunks = np.zeros(np.size(numbers), CHUNK)
    chunks["number"] = numbers
    return chunks


def library() -> Any:
    """The native library."""
    return native.load("storage.native._library")


def call(name: str, *arguments: Any) -> int:
    """Calls a function of the library. Each argument is a whole number, an array to take the address of, or ctypes'."""
    function = getattr(library(), f"tw_{name}")
    function.restype = ctypes.c_int64
    return int(function(*map(_as_argument, arguments)))


def _as_argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_int64(int(value)) if isinstance(value, (int, np.integer)) else value
