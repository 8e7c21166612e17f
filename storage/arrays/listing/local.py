"""Lists the chunks or shards of an array in a local folder, by the native library and on many threads."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Integers
from tilewright.core.grid import unravel
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.native import files
from tilewright.storage.native.chunks import Chunks, new_chunks
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.folder_threads import MAX_IN_FLIGHT, native_rounds

_FILES_PER_THREAD = 1024  # Between two checks for an interrupt.
_FILES_PER_BATCH = MAX_IN_FLIGHT * _FILES_PER_THREAD
_CALLS_PER_LISTING = 4  # To open a folder, read it, find its end and close it.


@dataclass(frozen=True)
class LocalListing:
    """Finds the files of one array's stored objects.

    With nested keys, a folder at depth `axis` holds the entries along that axis. It is known by the number of the first
    stored object that could lie below it.
    """

    store: FolderStore
    layout: Layout
    keys: files.Keys
    interrupt: InterruptCheck

    def find(self) -> Iterator[Chunks]:
        """The stored objects, in batches. Only those that are marked as served have their versions."""
        if self.layout.separator == "/":
            return self._below(np.zeros(1, np.int64), 0)
        return in_batches(map(self.layout.numbering(), self.store.keys("", 1)))

    def with_versions(self, batches: Iterable[Chunks]) -> Iterator[Chunks]:
        """Gives every stored object in these batches its version, and leaves out those that have gone."""
        for chunks in batches:
            self._stat(chunks)
            yield _completed(self.store, self.layout, chunks)

    def _below(self, folders: Integers, axis: int) -> Iterator[Chunks]:
        """The stored objects below some folders of one depth."""
        grid = self.layout.grid
        if axis == len(grid):  # These are the files themselves.
            for start in range(0, len(folders), _FILES_PER_BATCH):
                yield new_chunks(folders[start : start + _FILES_PER_BATCH])
            return
        capacity = math.prod(grid[axis:])
        # As where each chunk is a whole plane. Asking for the few files by name costs less than listing them.
        by_name = axis > 0 and capacity <= _CALLS_PER_LISTING < capacity * grid[axis - 1]
        step = max(_FILES_PER_BATCH // grid[axis], MAX_IN_FLIGHT)
        for start in range(0, len(folders), step):
            some = folders[start : start + step]
            if by_name:
                chunks = new_chunks(np.add.outer(some, np.arange(capacity)).ravel())
                self._stat(chunks)
                is_full = chunks["served"].reshape(-1, capacity).all(axis=1)
                yield chunks[is_full.repeat(capacity)]
                some = some[~is_full]  # Only a listing tells what is absent from a broken link.
            yield from self._below(self._entries(some, axis), axis + 1)

    def _entries(self, folders: Integers, axis: int) -> Integers:
        """What some folders of one depth hold: files at the last axis, and otherwise folders."""
        records = new_chunks(folders)
        most = max(_FILES_PER_THREAD // (self.layout.grid[axis] + _CALLS_PER_LISTING), 1)
        entries = [np.zeros(0, np.int64)]
        for part, step, threads in native_rounds(len(folders), most, least=_CALLS_PER_LISTING):
            entries.append(files.list_folders(self.keys, axis, records[part], step, threads))
            self.interrupt()
        unserved = records["number"][records["served"] == 0].tolist()
        for found in self.store.map(lambda folder: self._entries_by_store(folder, axis), unserved):
            entries.append(found)
            self.interrupt()
        return np.concatenate(entries)

    def _entries_by_store(self, folder: int, axis: int) -> Integers:
        """What a folder holds that the library could not list. The store retries, or names the cause."""
        layout = self.layout
        path = layout.key_prefix + "/".join(map(str, unravel(folder, layout.grid)[:axis]))
        first_below = "/0" * (len(layout.grid) - axis - 1)
        numbers = (layout.number(key + first_below) for key in self.store.keys(path.rstrip("/"), 1))
        return np.array([number for number in numbers if number is not None], np.int64)

    def _stat(self, chunks: Chunks) -> None:
        """Fills in the versions of the chunks that are not yet served, as far as the library finds them."""
        unserved = np.flatnonzero(chunks["served"] == 0)
        asked = chunks.take(unserved)
        for part, step, threads in native_rounds(len(asked), _FILES_PER_THREAD):
            files.stat_files(self.keys, asked[part], step, threads)
            self.interrupt()
        chunks.put(unserved, asked)


def in_batches(numbers: Iterable[int | None]) -> Iterator[Chunks]:
    """Batches of the stored objects with these numbers. None stands for some other file."""
    remaining = (number for number in numbers if number is not None)
    while batch := list(itertools.islice(remaining, _FILES_PER_BATCH)):
        yield new_chunks(batch)


def _completed(store: FolderStore, layout: Layout, chunks: Chunks) -> Chunks:
    """Asks the store for the versions that the library could not find, and leaves out the files that have gone."""
    places = np.flatnonzero(chunks["served"] == 0)
    keys = (layout.key(unravel(number, layout.grid)) for number in chunks["number"][places].tolist())
    for place, version in zip(places, store.map(store.listed_version, keys), strict=True):
        chunks["size"][place], chunks["stamp"][place], chunks["ctime"][place] = version
    return chunks.compress(chunks["size"] >= 0)
