"""Reads or commits a group of local files in one native call.

Python gives up the GIL for each system call, and with dozens of I/O threads, handing it over costs more than the
copies do. Only the plain case is served here. For a file that meets an error the answer is None, and the caller takes
the ordinary way, which retries or names the cause.
"""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from tilewright.core import native
from tilewright.core.errors import FencedError
from tilewright.core.grid import Index
from tilewright.storage.arrays.source import Source, StoredChunk
from tilewright.storage.checkpoint.sink import ObjectWriter
from tilewright.storage.stores import disk
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.folder_staging import FolderStaging
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import ABSENT, Version

# What became of a file, as in bulk.c. A staged one was written, but could not be renamed into place.
_FAILED, _DONE, _ABSENT, _STAGED = range(4)
_ALIGNMENT = 16  # Of each chunk in a read buffer, as in bulk.c.


def library() -> Any:
    """The C library, or None if it was not built."""
    return native.load("storage._bulk")


def read(source: Source, chunks: Sequence[Index], buffer: memoryview) -> list[StoredChunk | None]:
    """Reads chunks into `buffer`, each at the next multiple of 16 bytes. One that was not served gives None."""
    if not library() or not isinstance(source.store, FolderStore) or source.layout.shards or source.by_checksum:
        return [None] * len(chunks)
    paths = [source.store.path(source.layout.key(chunk)) for chunk in chunks]
    results: list[StoredChunk | None] = []
    offset = 0
    for state, size, stamp in _call("read_files", len(paths), paths, buffer, ctypes.c_size_t(len(buffer))):
        if state == _DONE:
            results.append(StoredChunk(buffer[offset : offset + size], Version(size, stamp)))
            offset += -(-size // _ALIGNMENT) * _ALIGNMENT
        elif state == _ABSENT:
            results.append(StoredChunk(None, ABSENT))
        else:
            results.append(None)
    return results


def commit(staging: Staging, writers: Sequence[ObjectWriter], lengths: Sequence[int], data: disk.BytesLike) -> None:
    """Commits whole chunks that lie end to end in `data`. A writer whose `stored` stays None was not served."""
    if not isinstance(staging, FolderStaging):
        return
    paths = [path for writer in writers for path in (staging.temporary_path(), staging.store.path(writer.key))]
    staged_paths = paths[::2]
    view = memoryview(data)
    checksums = []
    offset = 0
    for length in lengths:
        checksums.append(xxhash.xxh3_64(view[offset : offset + length]).intdigest())
        offset += length
    outcomes = _call("commit_files", len(writers), paths, view, (ctypes.c_uint64 * len(lengths))(*lengths))
    for writer, staged, checksum, (state, size, stamp) in zip(writers, staged_paths, checksums, outcomes, strict=True):
        if state == _STAGED:  # Most likely its folder is new.
            try:
                staging.move_into_place(staged, writer.key)
            except (OSError, FencedError):
                disk.delete(staged)
                continue
        if state != _FAILED:
            writer.stored = Version(size, stamp), checksum


def _call(name: str, count: int, paths: list[str], buffer: memoryview, sizes: Any) -> list[list[int]]:
    """Calls a function of bulk.c, and returns the state, size and stamp of each of `count` files."""
    outcomes = (ctypes.c_uint64 * (3 * count))()
    address = ctypes.c_void_p(np.frombuffer(buffer, np.uint8).ctypes.data)
    getattr(library(), name)(ctypes.c_size_t(count), os.fsencode("\0".join(paths)), address, sizes, outcomes)
    return [outcomes[start : start + 3] for start in range(0, 3 * count, 3)]
