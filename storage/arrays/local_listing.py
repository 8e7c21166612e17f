"""Lists the chunks or shards of an array in a local folder, by the native library and on several threads."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.grid import unravel
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.native import files
from tilewright.storage.native.chunks import Chunks, new_chunks
from tilewright.storage.stores.folder import FolderStore

_THREADS = 16  # A file system's answers take longer than the work of asking.
_FILES_PER_CALL = 1024


def list_nested(store: FolderStore, layout: Layout, keys: files.Keys, interrupt: InterruptCheck) -> Iterator[Chunks]:
    """The stored objects and their versions, in batches, where each row along the last axis has a folder."""
    root, depth = layout.key_prefix.rstrip("/"), len(layout.grid) - 1
    folders = store.keys(root, depth) if depth else iter([root])
    first_numbers = (layout.number(f"{folder}/0".lstrip("/")) for folder in folders)

    def list_rows(numbers: list[int]) -> Chunks:
        rows = new_chunks(numbers)
        found = files.list_rows(keys, rows)
        for first in rows["number"][rows["served"] == 0].tolist():
            names = store.keys(layout.key(unravel(first, layout.grid)).rpartition("/")[0], 1)
            found = np.concatenate([found, new_chunks([n for n in map(layout.number, names) if n is not None])])
        return _completed(store, layout, found)

    rows_per_call = max(_FILES_PER_CALL // layout.grid[-1], 1)
    return _in_parallel(list_rows, (n for n in first_numbers if n is not None), rows_per_call, interrupt)


def stat_listed(
    store: FolderStore, layout: Layout, keys: files.Keys, numbers: Iterable[int], interrupt: InterruptCheck
) -> Iterator[Chunks]:
    """The versions of stored objects that a listing has shown, in batches."""

    def stat(some: list[int]) -> Chunks:
        chunks = new_chunks(some)
        files.stat_files(keys, chunks)
        return _completed(store, layout, chunks)

    return _in_parallel(stat, numbers, _FILES_PER_CALL, interrupt)


def _completed(store: FolderStore, layout: Layout, chunks: Chunks) -> Chunks:
    """Asks the store for the versions that the library could not find, and leaves out the files that have gone."""
    for place in np.flatnonzero(chunks["served"] == 0).tolist():
        version = store.listed_version(layout.key(unravel(chunks["number"][place], layout.grid)))
        chunks["size"][place], chunks["stamp"][place], chunks["ctime"][place] = version
    return chunks[chunks["size"] >= 0]


def _in_parallel(
    work: Callable[[list[int]], Chunks], numbers: Iterable[int], per_call: int, interrupt: InterruptCheck
) -> Iterator[Chunks]:
    """Applies `work` to a few numbers at a time. Each batch has the results of a few calls for each thread."""
    numbers = iter(numbers)
    calls = iter(lambda: list(itertools.islice(numbers, per_call)), [])
    with ThreadPoolExecutor(_THREADS) as threads:
        while results := list(threads.map(work, itertools.islice(calls, 4 * _THREADS))):
            interrupt()
            yield np.concatenate(results)
