"""Reads many stored objects of an output at once, to compare them with their records."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.grid import Mask, unravel
from tilewright.storage.arrays.local_keys import local_keys
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.ledger import Records
from tilewright.storage.native import files
from tilewright.storage.native.chunks import ALIGNMENT, Chunks, new_chunks
from tilewright.storage.stores.folder_threads import shares, threaded_map
from tilewright.storage.stores.staging import read_checksum
from tilewright.storage.stores.store import ABSENT, Store

# Up to this size, a file's calls take longer than its bytes. It is also the buffer of each call of the native library.
_SMALL_BYTES = 1 << 20
_FILES_PER_CALL = 256
_LOCAL_READ_THREADS = 8
_REMOTE_READ_THREADS = 32
_READS_QUEUED = 1 << 14  # At most so many at a time, since a future takes far more memory than its result.


def read_checksums(store: Store, target: Target, records: Records, interrupt: InterruptCheck) -> Chunks:
    """The size, stamp and checksum that each record's stored object has now. An absent one has the size -1."""
    chunks = new_chunks(records["number"])
    if keys := local_keys(store, target.layout, target.folder):
        is_small = records["size"] <= _SMALL_BYTES
        chunks[is_small] = _read_small_files(keys, records[is_small], interrupt)
    unserved = np.flatnonzero(chunks["served"] == 0)

    def read_through_store(position: int) -> bool:
        place = unserved[position]
        key = target.key(unravel(chunks["number"][place], target.layout.grid))
        version, checksum = read_checksum(store, key) or (ABSENT, 0)
        chunks["size"][place], chunks["stamp"][place], chunks["checksum"][place] = version.size, version.stamp, checksum
        return True

    read_in_parallel(store, read_through_store, len(unserved), interrupt)
    return chunks


def _read_small_files(keys: files.Keys, records: Records, interrupt: InterruptCheck) -> Chunks:
    """Reads them by the native library. One that meets an error, or has grown, may be left unserved."""
    chunks = new_chunks(records["number"])
    rooms = records["size"] + ALIGNMENT

    def read(part: slice) -> None:
        offsets = rooms[part].cumsum() - rooms[part]
        cuts = np.flatnonzero(np.diff(offsets // _SMALL_BYTES)) + 1
        for some, their_rooms in zip(np.split(chunks[part], cuts), np.split(rooms[part], cuts), strict=True):
            files.read_files(keys, some, np.empty(their_rooms.sum(), np.uint8))

    for _ in threaded_map(read, shares(len(chunks), _FILES_PER_CALL)):
        interrupt()
    return chunks


def read_in_parallel(store: Store, test: Callable[[int], bool], count: int, interrupt: InterruptCheck) -> Mask:
    """Applies a test that reads a stored object of any size to each number below `count`, several at a time."""

    def interruptible(number: int) -> bool:
        interrupt()
        return test(number)

    results = np.zeros(count, bool)
    with ThreadPoolExecutor(_REMOTE_READ_THREADS if store.remote else _LOCAL_READ_THREADS) as threads:
        for start in range(0, count, _READS_QUEUED):
            part = range(start, min(start + _READS_QUEUED, count))
            results[part] = list(threads.map(interruptible, part))
    return results
