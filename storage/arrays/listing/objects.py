"""Finds which stored objects (chunks or shards) of an array exist, and their versions."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.control import InterruptCheck
from tilewright.core.grid import Box, unravel
from tilewright.storage.arrays import chunk_keys
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.listing.local import LocalListing, in_batches
from tilewright.storage.arrays.local_keys import local_keys
from tilewright.storage.arrays.source import Source
from tilewright.storage.native.chunks import Chunks
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import Store, Version

# The number and the `Version` of a stored object, as a row of a table.
VERSION_DTYPE = np.dtype([("number", "i8"), ("size", "i8"), ("stamp", "u8"), ("ctime", "u8")])
Versions = NDArray[Any]  # A table with such a row for each stored object.
_TABLE_ROWS = 1 << 16


def scan(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """The number and version of every stored object of an array. `interrupt` is called now and then."""
    return _rows(_scan(store, layout, interrupt))


def scan_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """Does as `scan`, and at the end refuses an array that has chunks under other keys than its layout's."""
    return _rows(_scan_source(store, layout, interrupt))


def scan_in_batches(source: Source, interrupt: InterruptCheck) -> Iterator[Versions]:
    """What `scan_source` gives, or for a job's own array `scan`, in tables of a handy size."""
    return (_scan if source.is_intermediate else _scan_source)(source.store, source.layout, interrupt)


def _rows(tables: Iterable[Versions]) -> Iterator[tuple[int, Version]]:
    return ((number, Version(*version)) for table in tables for number, *version in table.tolist())


def _scan(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[Versions]:
    if local := _local_listing(store, layout, interrupt):
        return map(_as_versions, local.with_versions(local.find()))
    listing = store.walk(*_chunk_folder(layout)) if store.listable else _probe_every_key(store, layout)
    return _tables(listing, layout.numbering(), interrupt)


def _local_listing(store: Store, layout: Layout, interrupt: InterruptCheck) -> LocalListing | None:
    """The quick way to list an array, if its stored objects are local files."""
    keys = local_keys(store, layout)
    return LocalListing(store, layout, keys, interrupt) if keys and isinstance(store, FolderStore) else None


def _as_versions(chunks: Chunks) -> Versions:
    return chunks[["number", "size", "stamp", "ctime"]].astype(VERSION_DTYPE)


def _tables(
    listing: Iterable[tuple[str, Version]], number_of: Callable[[str], int | None], interrupt: InterruptCheck
) -> Iterator[Versions]:
    """The stored objects among a listing's keys."""

    def rows() -> Iterator[tuple[int, ...]]:
        for seen, (key, version) in enumerate(listing):
            if seen % 64 == 0:
                interrupt()
            if (number := number_of(key)) is not None and version.size >= 0:
                yield number, *version

    remaining = rows()
    while len(table := np.fromiter(itertools.islice(remaining, _TABLE_ROWS), VERSION_DTYPE)):
        yield table


def _scan_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[Versions]:
    if store.is_virtual or not layout.total:
        return _scan(store, layout, interrupt)
    if not store.listable:
        return _scan_unlisted_source(store, layout, interrupt)
    if layout.scalar or "/" not in layout.key((0,) * len(layout.grid)):
        return _scan_flat_source(store, layout, interrupt)
    return _scan_nested_source(store, layout, interrupt)


def _scan_flat_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[Versions]:
    """The keys all lie in the root, so one listing shows them and everything else."""
    own_number = layout.numbering()
    others = []

    def number_of(name: str) -> int | None:
        number = own_number(name)
        if number is None and chunk_keys.may_be_key(layout, name):
            others.append(name)
        return number

    tables: Iterator[Versions]
    if local := _local_listing(store, layout, interrupt):
        tables = map(_as_versions, local.with_versions(in_batches(map(number_of, store.keys("", 1)))))
    else:
        tables = _tables(store.walk_root(), number_of, interrupt)
    own_key = yield from _noting_a_key(layout, tables)
    chunk_keys.require_no_stray(store, layout, sorted(others), own_key)


def _noting_a_key(layout: Layout, tables: Iterable[Versions]) -> Generator[Versions, None, str | None]:
    """Passes the tables on, and returns the key of one of their stored objects, if they have any."""
    key = None
    for table in tables:
        if len(table):
            key = key or layout.key(unravel(table["number"][0], layout.grid))
        yield table
    return key


def _scan_nested_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[Versions]:
    """The keys lie in folders, and other kinds of key would begin beside the outermost of those."""
    own_key = yield from _noting_a_key(layout, _scan(store, layout, interrupt))
    paths = store.names()
    if own_key is None:  # With no chunk found, it costs little to look everywhere.
        chunk_keys.require_no_stray(store, layout, sorted(paths), None)
        return
    folder = layout.key_prefix.rstrip("/")
    others = [name for name in paths if name != folder] if folder else []
    if len(layout.grid) > 1:  # With one axis, this would list every chunk again.
        names = store.names(folder) if folder else paths
        others += [layout.key_prefix + name for name in names if not name.isdecimal()]
    chunk_keys.require_no_stray(store, layout, sorted(others), own_key)


def _scan_unlisted_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[Versions]:
    """Other keys are tried for a few absent chunks, or for all if every chunk is absent."""
    present = np.zeros(layout.total, bool)
    for table in _scan(store, layout, interrupt):
        present[table["number"]] = True
        yield table
    own_key = layout.key(unravel(int(present.argmax()), layout.grid)) if present.any() else None
    absent = np.flatnonzero(~present)

    def numbers_to_try() -> Iterator[int]:
        for place in chunk_keys.sample(range(len(absent))) if own_key else range(len(absent)):
            interrupt()
            yield int(absent[place])

    chunk_keys.probe_for_strays(store, layout, numbers_to_try(), own_key)


def presence_mask(store: Store, layout: Layout) -> NDArray[np.bool_]:
    """For each stored object of an array, whether it exists. It takes listings only, so is quicker than `scan`."""
    if local := _local_listing(store, layout, lambda: None):
        batches = local.find()
    else:
        batches = in_batches(map(layout.numbering(), store.keys(*_chunk_folder(layout))))
    present = np.zeros(layout.total, bool)
    for chunks in batches:
        present[chunks["number"]] = True
    return present


def _chunk_folder(layout: Layout) -> tuple[str, int]:
    """The folder that holds the stored objects, and how many levels below it they lie."""
    if layout.scalar or layout.separator != "/":
        return "", 1
    return layout.key_prefix.rstrip("/"), len(layout.shape)


def _probe_every_key(store: Store, layout: Layout) -> Iterator[tuple[str, Version]]:
    """Asks for the version of every possible stored object, for a store that cannot be listed."""
    return store.map(lambda key: (key, store.version(key)), map(layout.key, Box.whole(layout.grid).indices()))
