"""Lists, reads and commits the local files of many chunks in one call.

Python gives up its lock for each system call, and with dozens of I/O threads, getting it back costs more than the
copies do. A chunk that meets an error is not `served`. Its caller then tries it through the store, which retries or
names the cause.
"""

import ctypes
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Shape
from tilewright.storage.native.chunks import Chunks, call


class Keys(ctypes.Structure):
    """How the paths of an array's chunks are made. It must match Keys in native.h."""

    read_function = "read_files"
    _fields_ = (
        ("prefix", ctypes.c_char_p),
        ("root_length", ctypes.c_int64),
        ("grid", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int64),
        ("separator", ctypes.c_char),
    )

    @classmethod
    def of(cls, root: str, prefix: str, separator: str, grid: Shape) -> "Keys":
        """The keys that have `prefix` and then the indices, in the store at `root`."""
        lengths = (ctypes.c_int64 * len(grid))(*grid)
        return cls(os.fsencode(f"{root}/{prefix}"), len(os.fsencode(root)), lengths, len(grid), separator.encode())


class ContiguousArray(ctypes.Structure):
    """An array that lies uncompressed in one file, in C order. It must match ContiguousArray in files.c."""

    read_function = "read_boxes"
    _fields_ = (
        ("path", ctypes.c_char_p),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "chunk_shape", "strides")),
        *((name, ctypes.c_int64) for name in ("rank", "offset", "size")),
        ("stamp", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, path: str, offset: int, shape: Shape, chunks: Shape, itemsize: int, stamp: int) -> "ContiguousArray":
        """The array that begins at an offset. `stamp` is that of each chunk's version."""
        strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
        per_axis = ((ctypes.c_int64 * len(shape))(*values) for values in (shape, chunks, strides))
        return cls(os.fsencode(path), *per_axis, len(shape), offset, math.prod(chunks) * itemsize, stamp)


class OpenShards(ctypes.Structure):
    """The open shard of each chunk of a batch. It must match OpenShards in files.c."""

    read_function = "read_ranges"
    _fields_ = (("batch", ctypes.c_void_p), ("files", ctypes.POINTER(ctypes.c_int64)))

    @classmethod
    def of(cls, chunks: Chunks, descriptors: NDArray[np.int64]) -> "OpenShards":
        """It serves only these very records, which must have their offsets and lengths in their shards."""
        return cls(chunks.ctypes.data, (ctypes.c_int64 * len(chunks)).from_buffer(descriptors.data))


NativeSource = Keys | ContiguousArray | OpenShards  # Where the library can read chunks from.


def stat_files(keys: Keys, chunks: Chunks, step: int, threads: int) -> None:
    """Fills in the versions of these chunks' files. An absent one is not served. A thread takes `step` at a time."""
    call("stat_files", ctypes.byref(keys), chunks, len(chunks), step, threads)


def list_folders(keys: Keys, axis: int, folders: Chunks, step: int, threads: int) -> NDArray[np.int64]:
    """The entries of folders that hold the indices along one axis of nested keys.

    A folder or an entry is given by the number of the first chunk that could lie at or below it. Each of the `folders`
    is marked as served if it could be listed. A thread takes `step` of them at a time.
    """
    found = np.empty(len(folders) * keys.grid[axis], np.int64)
    return found[: call("list_folders", ctypes.byref(keys), axis, folders, len(folders), found, step, threads)].copy()


def read_files(source: NativeSource, chunks: Chunks, buffer: NDArray[np.uint8]) -> int:
    """Reads chunks into a buffer as far as it has room, and returns how many of its bytes are used."""
    return call(source.read_function, ctypes.byref(source), chunks, len(chunks), buffer, buffer.size)


def read_runs(descriptor: int, offsets: NDArray[np.int64], runs: NDArray[np.uint8]) -> int:
    """Fills each row of `runs` from its offset in a file. Returns how many come before the first error."""
    return call("read_runs", descriptor, offsets, *runs.shape, runs)


def commit_files(keys: Keys, chunks: Chunks, data: NDArray[Any], staged: str) -> None:
    """Writes, syncs and renames each chunk's bytes of `data`, or removes the file of one that has none.

    The paths of the staged files begin with `staged`, which must be new.
    """
    folder, token = map(os.fsencode, os.path.split(staged))
    call("commit_files", ctypes.byref(keys), chunks, len(chunks), data, folder, token)


def sync_folders(paths: Sequence[str]) -> list[str]:
    """Makes the entries of folders durable, several at a time. Returns those that are left after an error."""
    synced = np.zeros(len(paths), bool)
    call("sync_folders", (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths)), len(paths), synced)
    return [paths[place] for place in np.flatnonzero(~synced).tolist()]
