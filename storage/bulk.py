"""Reads or commits a group of local files in one native call.

Python gives up its lock for each system call, and with dozens of I/O threads, handing it over costs more than the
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
from tilewright.storage.arrays.source import Source, Stored
from tilewright.storage.checkpoint.sink import ObjectWriter
from tilewright.storage.stores import disk
from tilewright.storage.stores.folder import Folder
from tilewright.storage.stores.folder_staging import FolderStaging
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import ABSENT, Version

_FAILED, _DONE, _ABSENT, _STAGED = range(4)  # As in bulk.c.


def library() -> Any:
    return native.load("storage._bulk")


def read(source: Source, chunks: Sequence[Index], buffer: memoryview) -> list[Stored | None]:
    """Puts each chunk at the next multiple of 16 bytes in `buffer`."""
    if not library() or not isinstance(source.store, Folder) or source.layout.shards or source.by_checksum:
        return [None] * len(chunks)
    paths = [source.store.path(source.layout.key(chunk)) for chunk in chunks]
    found: list[Stored | None] = []
    used = 0
    for state, size, stamp in _call("read_files", len(paths), paths, buffer, ctypes.c_size_t(len(buffer))):
        if state == _DONE:
            found.append(Stored(buffer[used : used + size], Version(size, stamp)))
            used += -(-size // 16) * 16
        else:
            found.append(Stored(None, ABSENT) if state == _ABSENT else None)
    return found


def commit(staging: Staging, writers: Sequence[ObjectWriter], lengths: Sequence[int], data: disk.Data) -> None:
    """Commits whole objects that lie end to end in `data`. A writer whose `stored` stays None was not served."""
    if not isinstance(staging, FolderStaging):
        return
    paths = [path for writer in writers for path in (staging.scratch(), staging.store.path(writer.key))]
    view, checksums, at = memoryview(data), [], 0
    for length in lengths:
        checksums.append(xxhash.xxh3_64(view[at : at + length]).intdigest())
        at += length
    outcomes = _call("commit_files", len(writers), paths, view, (ctypes.c_uint64 * len(lengths))(*lengths))
    for writer, staged, checksum, (state, size, stamp) in zip(writers, paths[::2], checksums, outcomes, strict=True):
        if state == _STAGED:  # Most likely its folder is new.
            try:
                staging.place(staged, writer.key)
            except (OSError, FencedError):
                disk.delete(staged)
                continue
        if state != _FAILED:
            writer.stored = Version(size, stamp), checksum


def _call(name: str, count: int, paths: list[str], buffer: memoryview, sizes: Any) -> list[list[int]]:
    outcomes = (ctypes.c_uint64 * (3 * count))()
    address = ctypes.c_void_p(np.frombuffer(buffer, np.uint8).ctypes.data)
    getattr(library(), name)(ctypes.c_size_t(count), os.fsencode("\0".join(paths)), address, sizes, outcomes)
    return [outcomes[at : at + 3] for at in range(0, 3 * count, 3)]
