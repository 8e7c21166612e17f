"""Commits the stored objects of one array, and only then records them in the ledger."""

import secrets
import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.errors import FencedError
from tilewright.core.grid import Index, ravel
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.local_keys import local_keys
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.ledger import Ledger, Records
from tilewright.storage.native import files, relay
from tilewright.storage.native.chunks import Chunks
from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.folder_staging import FolderStaging
from tilewright.storage.stores.staging import Draft, Staging
from tilewright.storage.stores.store import ABSENT, Version


class Sender(Protocol):
    """Passes stored objects on to a receiver, for `--emit`."""

    def send(self, number: int, transfer: int, offset: int, data: BytesLike, *, last: bool) -> None:
        """Sends a part of one stored object."""

    def close(self) -> None:
        """Ends the connection."""


class ObjectWriter:
    """Gathers the encoded chunks of one stored object, and commits them once."""

    def __init__(self, target: Target, staging: Staging, index: Index, emitter: Sender | None) -> None:
        self._layout = target.layout
        self._staging = staging
        self._emitter = emitter
        self._transfer = 0  # Tells the receiver one attempt to send this stored object from another.
        self._draft: Draft | None = None
        self._shard_index = shards.empty_index(self._layout) if self._layout.shards else None
        self.stored: tuple[Version, int] | None = None  # Its version and checksum, once it is committed.
        self.key = target.key(index)
        self._number = ravel(index, self._layout.grid)

    def add(self, numbers: Integers, lengths: Integers, data: BytesLike) -> None:
        """Appends the chunks with these numbers, which lie end to end in `data`. Those never added are fill."""
        if self._draft is None:
            self._draft = self._staging.draft(self.key)
        if self._shard_index is not None:
            positions = self._layout.chunk_indices(numbers) % self._layout.chunks_per_object
            offsets = self._draft.size + lengths.cumsum() - lengths
            self._shard_index[tuple(positions.T)] = np.stack([offsets, lengths], axis=1)
        self._emit(data, last=self._shard_index is None)
        self._draft.append(data)

    def commit(self) -> None:
        """Puts the stored object in place. If no chunk was added it is all fill, so any old one is removed."""
        if self._draft is None:
            self._emit(b"", last=True)
            self._staging.remove(self.key)
            self.stored = ABSENT, 0
        else:
            if self._shard_index is not None:
                encoded_index = shards.encode_index(self._shard_index)
                self._emit(encoded_index, last=True)
                self._draft.append(encoded_index)
            self.stored = self._draft.commit()

    def _emit(self, data: BytesLike, *, last: bool) -> None:
        """Sends a part to the receiver, if there is one.

        This comes before the commit, so that nothing is recorded that a receiver over TCP has not acknowledged.
        """
        if self._emitter:
            offset = self._draft.size if self._draft else 0
            if offset == 0:
                self._transfer = secrets.randbits(64)
            self._emitter.send(self._number, self._transfer, offset, data, last=last)

    def reset(self) -> None:
        """Drops whatever was added and not committed."""
        draft, self._draft = self._draft, None
        if draft is not None:
            draft.close()


class _ThreadState(threading.local):
    """What each thread that commits batches keeps."""

    def __init__(self) -> None:
        self.stagings: list[FolderStaging] = []


@dataclass(frozen=True)
class Sink:
    """Where one worker puts the results of one stage."""

    target: Target
    staging: Staging
    ledger: Ledger
    emitter: Sender | None = None
    _thread: _ThreadState = field(default_factory=_ThreadState, init=False, repr=False)

    def writer(self, index: Index) -> ObjectWriter:
        """A writer for the stored object at this index of the grid."""
        return ObjectWriter(self.target, self.staging, index, self.emitter)

    @cached_property
    def _keys(self) -> files.Keys | None:
        return local_keys(self.staging.store, self.target.layout, self.target.folder)

    @property
    def commits_batches(self) -> bool:
        """Whether `commit_batch` applies: each chunk is a local file of its own, and goes nowhere else."""
        return self._keys is not None and not (self.target.layout.shards or self.emitter)

    def commit_batch(self, chunks: Chunks, data: BytesLike | relay.GpuBytes) -> None:
        """Commits the chunks' bytes of `data`, and fills in their records. One that is not served needs a `writer`."""
        assert self._keys
        try:
            stagings = self._thread_stagings(data.relay.threads if isinstance(data, relay.GpuBytes) else 1)
        except (OSError, FencedError):
            return
        staged = [staging.temporary_path() for staging in stagings]
        if isinstance(data, relay.GpuBytes):
            relay.download_files(self._keys, chunks, data, staged)
        else:
            files.commit_files(self._keys, chunks, np.frombuffer(data, np.uint8), staged[0])

    def _thread_stagings(self, count: int) -> list[FolderStaging]:
        """Staging folders for this thread and its helpers, since threads that share one wait for each other's files."""
        assert isinstance(self.staging, FolderStaging)
        stagings = self._thread.stagings
        while len(stagings) < count:
            stagings.append(self.staging.delegate(secrets.token_hex(4)))
        return stagings[:count]

    def publish(self, records: Records) -> None:
        """Makes committed objects durable, and then records them."""
        layout = self.target.layout
        per_folder = layout.grid[-1] if layout.separator == "/" else layout.total
        self.staging.sync(self.target.keys(np.unique(records["number"] // per_folder) * per_folder))
        self.ledger.publish(self.staging, records)
