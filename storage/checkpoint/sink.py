"""Commits the stored objects of one array."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.core.grid import Index, ravel
from tilewright.storage.arrays import shards
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.ledger import Ledger, Record
from tilewright.storage.stores.disk import Data
from tilewright.storage.stores.staging import Draft, Staging
from tilewright.storage.stores.store import ABSENT, Version


class Sender(Protocol):
    """Passes stored objects on to a receiver, for `--emit`."""

    def send(self, number: int, transfer: int, offset: int, data: Data, *, last: bool) -> None:
        """Sends a part of one stored object."""

    def close(self) -> None: ...


class ObjectWriter:
    """Gathers the encoded chunks of one stored object, and commits them once."""

    def __init__(self, target: Target, staging: Staging, index: Index, emitter: Sender | None) -> None:
        self._layout = target.layout
        self._staging, self._emitter = staging, emitter
        self._transfer = 0
        self._file: Draft | None = None
        self._index = shards.empty_index(self._layout) if self._layout.shards else None
        self.stored: tuple[Version, int] | None = None  # With its checksum, once committed.
        self.key = target.key(index)
        self.number = ravel(index, self._layout.grid)

    def add(self, chunks: Sequence[Index], lengths: Sequence[int], data: Data) -> None:
        """Appends chunks that lie end to end in `data`. Those never added read as the fill value."""
        self._file = self._file or self._staging.draft(self.key)
        if self._index is not None:
            offset = self._file.size
            for chunk, length in zip(chunks, lengths, strict=True):
                self._index[shards.position(self._layout, chunk)] = offset, length
                offset += length
        self._emit(data, last=self._index is None)
        self._file.append(data)

    def commit(self) -> None:
        if self._file is None:
            self._emit(b"", last=True)
            self._staging.remove(self.key)
            self.stored = ABSENT, 0
        else:
            if self._index is not None:
                self._emit(index := shards.encode_index(self._index), last=True)
                self._file.append(index)
            self.stored = self._file.commit()

    def _emit(self, data: Data, *, last: bool) -> None:
        """Before the commit, so that nothing is recorded that a receiver over TCP has not acknowledged."""
        if self._emitter:
            offset = self._file.size if self._file else 0
            self._transfer = self._transfer if offset else secrets.randbits(64)
            self._emitter.send(self.number, self._transfer, offset, data, last=last)

    def reset(self) -> None:
        """Drops whatever was added and not committed."""
        file, self._file = self._file, None
        if file is not None:
            file.close()


@dataclass(frozen=True)
class Sink:
    target: Target
    staging: Staging
    ledger: Ledger
    emitter: Sender | None = None

    def writer(self, index: Index) -> ObjectWriter:
        return ObjectWriter(self.target, self.staging, index, self.emitter)

    def publish(self, committed: Sequence[tuple[ObjectWriter, Sequence[int]]]) -> None:
        """Records committed objects, each with the digests of its source, once their folders are durable."""
        records = []
        for writer, digests in committed:
            assert writer.stored is not None
            version, checksum = writer.stored
            records.append(Record(writer.number, version.size, version.stamp, checksum, *digests))
        self.staging.sync(writer.key for writer, _ in committed)
        self.ledger.publish(self.staging, records)
