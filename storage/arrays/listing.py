"""Finds which stored objects (chunks or shards) of an array exist, and their versions."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.control import InterruptCheck
from tilewright.core.grid import Box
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


def scan_in_batches(source: Source, interrupt: InterruptCheck) -> Iterator[Versions]:
    """The numbers and versions that `scan` gives, in tables of up to 65,536 rows."""
    rows = ((number, *version) for number, version in scan(source.store, source.layout, interrupt))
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
