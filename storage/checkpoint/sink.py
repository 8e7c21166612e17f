"""Commits the stored objects of one array, and only then records them in the ledger."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.core.grid import Index, ravel
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.ledger import Ledger, Record
from tilewright.storage.stores.disk import BytesLike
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
        self.number = ravel(index, self._layout.grid)

    def add(self, chunks: Sequence[Index], lengths: Sequence[int], data: BytesLike) -> None:
        """Appends chunks that lie end to end in `data`. Those never added read as the fill value."""
        if self._draft is None:
            self._draft = self._staging.draft(self.key)
        if self._shard_index is not None:
            offset = self._draft.size
            for chunk, length in zip(chunks, lengths, strict=True):
                self._shard_index[shards.position(self._layout, chunk)] = offset, length
                offset += length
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
            self._emitter.send(self.number, self._transfer, offset, data, last=last)

    def reset(self) -> None:
        """Drops whatever was added and not committed."""
        draft, self._draft = self._draft, None
        if draft is not None:
            draft.close()


@dataclass(frozen=True)
class Sink:
    """Where one worker puts the results of one stage."""

    target: Target
    staging: Staging
    ledger: Ledger
    emitter: Sender | None = None

    def writer(self, index: Index) -> ObjectWriter:
        """A writer for the stored object at this index of the grid."""
        return ObjectWriter(self.target, self.staging, index, self.emitter)

    def publish(self, committed: Sequence[tuple[ObjectWriter, Sequence[int]]]) -> None:
        """Makes committed objects durable, and then records each with the digests of its source."""
        records = []
        for writer, digests in committed:
            assert writer.stored is not None
            version, checksum = writer.stored
            records.append(Record(writer.number, version.size, version.stamp, checksum, *digests))
        self.staging.sync(writer.key for writer, _ in committed)
        self.ledger.publish(self.staging, records)
