"""Finds which stored objects (chunks or shards) of an array exist, and their versions."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.control import InterruptCheck
from tilewright.core.grid import Box, unravel
from tilewright.storage.arrays import chunk_keys
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.stores.store import Store, Version

# The number and the `Version` of a stored object, as a row of a table.
VERSION_DTYPE = np.dtype([("number", "i8"), ("size", "i8"), ("stamp", "u8"), ("ctime", "u8")])
Versions = NDArray[Any]  # A table with such a row for each stored object.


def scan(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """The number and version of every stored object of an array. `interrupt` is called now and then."""
    number_of = layout.numbering()
    listing = store.walk(*_chunk_folder(layout)) if store.listable else _probe_every_key(store, layout)
    for seen, (key, version) in enumerate(listing):
        if seen % 64 == 0:
            interrupt()
        if version.size >= 0 and (number := number_of(key)) is not None:
            yield number, version


def scan_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """Does as `scan`, and at the end refuses an array that has chunks under other keys than its layout's."""
    if store.is_virtual or not layout.total:
        return scan(store, layout, interrupt)
    if not store.listable:
        return _scan_unlisted_source(store, layout, interrupt)
    if layout.scalar or "/" not in layout.key((0,) * len(layout.grid)):
        return _scan_flat_source(store, layout, interrupt)
    return _scan_nested_source(store, layout, interrupt)


def _scan_flat_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """The keys all lie in the root, so one listing shows them and everything else."""
    number_of = layout.numbering()
    own_key = None
    others = []
    for seen, (name, version) in enumerate(store.walk_root()):
        if seen % 64 == 0:
            interrupt()
        if version.size >= 0 and (number := number_of(name)) is not None:
            own_key = own_key or name
            yield number, version
        elif chunk_keys.may_be_key(layout, name):
            others.append(name)
    chunk_keys.require_no_stray(store, layout, sorted(others), own_key)


def _scan_nested_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """The keys lie in folders, and other kinds of key would begin beside the outermost of those."""
    number = None
    for number, version in scan(store, layout, interrupt):
        yield number, version
    paths = store.names()
    if number is None:  # With no chunk found, it costs little to look everywhere.
        chunk_keys.require_no_stray(store, layout, sorted(paths), None)
        return
    folder = layout.key_prefix.rstrip("/")
    others = [name for name in paths if name != folder] if folder else []
    if len(layout.grid) > 1:  # With one axis, this would list every chunk again.
        names = store.names(folder) if folder else paths
        others += [layout.key_prefix + name for name in names if not name.isdecimal()]
    chunk_keys.require_no_stray(store, layout, sorted(others), layout.key(unravel(number, layout.grid)))


def _scan_unlisted_source(store: Store, layout: Layout, interrupt: InterruptCheck) -> Iterator[tuple[int, Version]]:
    """Other keys are tried for a few absent chunks, or for all if every chunk is absent."""
    present = np.zeros(layout.total, bool)
    own_key = None
    for number, version in scan(store, layout, interrupt):
        present[number] = True
        own_key = own_key or layout.key(unravel(number, layout.grid))
        yield number, version
    absent = np.flatnonzero(~present)

    def numbers_to_try() -> Iterator[int]:
        for place in chunk_keys.sample(range(len(absent))) if own_key else range(len(absent)):
            interrupt()
            yield int(absent[place])

    chunk_keys.probe_for_strays(store, layout, numbers_to_try(), own_key)


def scan_in_batches(source: Source, interrupt: InterruptCheck) -> Iterator[Versions]:
    """The numbers and versions that `scan` gives, in tables of up to 65,536 rows."""
    scanner = scan if source.is_intermediate else scan_source
    rows = ((number, *version) for number, version in scanner(source.store, source.layout, interrupt))
    while len(table := np.fromiter(itertools.islice(rows, 1 << 16), VERSION_DTYPE)):
        yield table


def presence_mask(store: Store, layout: Layout) -> NDArray[np.bool_]:
    """For each stored object of an array, whether it exists. It takes listings only, so is quicker than `scan`."""
    numbers = map(layout.numbering(), store.keys(*_chunk_folder(layout)))
    present = np.zeros(layout.total, bool)
    present[np.fromiter((number for number in numbers if number is not None), np.int64)] = True
    return present


def _chunk_folder(layout: Layout) -> tuple[str, int]:
    """The folder that holds the stored objects, and how many levels below it they lie."""
    if layout.scalar or layout.separator != "/":
        return "", 1
    return layout.key_prefix.rstrip("/"), len(layout.shape)


def _probe_every_key(store: Store, layout: Layout) -> Iterator[tuple[str, Version]]:
    """Asks for the version of every possible stored object, for a store that cannot be listed."""
    return store.map(lambda key: (key, store.version(key)), map(layout.key, Box.whole(layout.grid).indices()))
