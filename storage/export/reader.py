"""Reads a box of an array, block by block, and notices if the array changes meanwhile."""

import math
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.formatting import format_first_few, plural
from tilewright.core.grid import Box, Index, ravel, unravel
from tilewright.storage.arrays.box_reader import by_stored_object, decode_into
from tilewright.storage.arrays.chunk_keys import probe_for_strays
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.listing.objects import scan_source
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.missing_chunks import missing_chunks
from tilewright.storage.stores.store import ABSENT

_BATCH_BYTES = 4 << 20  # Of values, in the chunks of a shard that are read at once.
_KEYS_PER_REQUEST = 16  # A listing is quicker than asking for each key, unless it is so many times longer.
_VERSION = np.dtype([("size", "i8"), ("stamp", "u8"), ("ctime", "u8")])


class BoxReader:
    """A reader of one box of a source, as that was when the reader was made."""

    def __init__(self, source: Source, box: Box, interrupt: InterruptCheck) -> None:
        """Notes the version of each stored object. Refuses a job's output that lacks some within the box."""
        self.layout = source.layout
        self._source = source
        self._interrupt = interrupt
        self._codec = CpuCodec(source.layout)
        self._objects = box.covering(source.layout.stored_object_shape)
        self._versions = self._list_versions()
        self._require_whole()

    @property
    def absent(self) -> int:
        """How many of the box's stored objects are absent, and count as fill."""
        return int((self._versions["size"] < 0).sum())

    def read(self, box: Box, threads: Executor) -> NDArray[Any]:
        """The values within a part of the box."""
        layout = self.layout
        values = np.empty(box.shape, layout.dtype)
        groups = by_stored_object(layout, box.covering(layout.chunks).indices())
        step = math.ceil(_BATCH_BYTES / layout.chunk_bytes)
        batches = [chunks[at : at + step] for chunks in groups for at in range(0, len(chunks), step)]

        def read_batch(chunks: list[Index]) -> None:
            self._interrupt()
            listed = self._versions[self._place(layout.stored_object_of(chunks[0]))].item()
            for chunk, (data, version) in zip(chunks, self._source.read(chunks), strict=True):
                if version[:2] != listed[:2]:
                    raise changed_error(self._source.store)
                decode_into(values, box, self._source, self._codec, chunk, data)

        list(threads.map(read_batch, batches))
        return values

    def require_unchanged(self) -> None:
        """Fails if any of the box's stored objects has been written, added or removed."""
        if not np.array_equal(self._list_versions(), self._versions):
            raise changed_error(self._source.store)

    def _place(self, index: Index) -> Index:
        """Where a stored object is in the table of versions."""
        return tuple(position - start for position, start in zip(index, self._objects.start, strict=True))

    def _list_versions(self) -> NDArray[Any]:
        store, layout, objects = self._source.store, self.layout, self._objects
        versions = np.full(objects.shape, np.array(tuple(ABSENT), _VERSION))
        if store.listable and objects.size * _KEYS_PER_REQUEST >= layout.total:
            for number, version in scan_source(store, layout, self._interrupt):
                place = self._place(unravel(number, layout.grid))
                if all(0 <= position < length for position, length in zip(place, objects.shape, strict=True)):
                    versions[place] = tuple(version)
        else:
            for index, version in store.map(lambda index: (index, store.version(layout.key(index))), objects.indices()):
                self._interrupt()
                versions[self._place(index)] = tuple(version)
            if not store.is_virtual:  # With no listing, only asking shows a chunk that lies under another key.
                absent = (index for index in objects.indices() if versions[self._place(index)]["size"] < 0)
                probe_for_strays(store, layout, (ravel(index, layout.grid) for index in absent), None)
        return versions

    def _require_whole(self) -> None:
        if not self.absent:
            return
        store, layout = self._source.store, self.layout
        present = np.ones(layout.grid, bool)  # What lies outside the box does not matter.
        present[self._objects.slices()] = self._versions["size"] >= 0
        missing = np.flatnonzero(missing_chunks(store, present.ravel()))
        if count := len(missing):
            keys = format_first_few([layout.key(unravel(number, layout.grid)) for number in missing[:3]], count, 3)
            raise RefusedError(
                f"{store} lacks {count:,} {plural(count, layout.noun)} that the job which made it should have left "
                f"({keys}). Restore what is absent, or run that job again: `tilewright status {store}` shows how."
            )


def changed_error(source: object) -> FailedError:
    """The error for a source that changed while it was exported."""
    return FailedError(f"{source} changed during the export, so no file was written. Export it again once it is still.")
