"""The array that a receiver writes. It is a job's output like any other, so `status` and `verify` know it."""

import contextlib
import math
import resource
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.core.digest import Hashes
from tilewright.core.errors import FailedError, FencedError, RefusedError
from tilewright.core.grid import Mask, unravel
from tilewright.storage.arrays.metadata import EMPTY, Metadata
from tilewright.storage.arrays.source import scan
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.audit import Audit, Expectation
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.ledger import Ledger, Record, rewriting_notes
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.disk import Data
from tilewright.storage.stores.staging import Draft, Staging, checksum
from tilewright.storage.stores.store import ABSENT, Store
from tilewright.storage.stream.reassembly import Assembler
from tilewright.storage.stream.wire import Frame, list_digest

STAGE = "receive"
_EARLY_BYTES = 128 << 20  # Of frames that wait for those before them.


def _most_open() -> int:
    """Unfinished objects. Each has a file open, and connections need descriptors too."""
    return max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 768, 1 << 14), 16)


def _output(store: Store, job: bytes, metadata: Metadata, overwrite: bool) -> Output:
    stage = {"name": STAGE, "folder": "", "layout": metadata.layout.describe()}
    record = JobRecord(job.hex(), {}, {"steps": {STAGE: {"parameters": {"job": job.hex()}}}}, [stage])
    return Output(store, metadata, record, overwrite)


def require_usable(store: Store, overwrite: bool) -> None:
    """Before any job is known. One that was received before may come again."""
    store.require_writable()
    if overwrite or not ((record := read_record(store)) and list(record.identity["steps"]) == [STAGE]):
        _output(store, bytes(16), EMPTY, overwrite).inspect()


class _Arriving:
    """A stored object, which has a file only once it has a byte."""

    def __init__(self, staging: Staging, key: str) -> None:
        self._staging, self._key = staging, key
        self.draft: Draft | None = None

    def append(self, data: Data) -> None:
        if len(data):
            self.draft = self.draft or self._staging.draft(self._key)
            self.draft.append(data)

    def close(self) -> None:
        if self.draft:
            self.draft.close()


class Replica:
    """For any threads. An object's checksum is 0 while it is absent."""

    def __init__(
        self, store: Store, job: bytes, metadata: Metadata, overwrite: bool, lease: Callable[[Output], Lease]
    ) -> None:
        self.job, self.layout, self._output = job, metadata.layout, _output(store, job, metadata, overwrite)
        self._output.inspect()
        self.lease = lease(self._output)
        self._staging, total = self.lease.staging, self.layout.total
        self._ledger = Ledger(store, job.hex(), 0, self.layout.grid)
        self._checksums, self._wanted = np.zeros(total, np.uint64), np.zeros(total, np.uint64)
        self._listed, self._known, self.arrived = (np.zeros(total, bool) for _ in range(3))
        self.object_bytes = math.prod(self.layout.per_object) * self.layout.chunk_bytes
        self._most_bytes = 2 * self.object_bytes + 1024 * math.prod(self.layout.per_object)  # Codecs may expand.
        self._assembler = Assembler(
            lambda frame: _Arriving(self._staging, self.key(frame.chunk)), _most_open(), _EARLY_BYTES
        )
        self._locks = [threading.Lock() for _ in range(64)]  # So that a checksum is that of the file which won.
        self._records: list[Record] = []
        self._recording = threading.Lock()
        self.complete = False

    def open(self, interrupt: Callable[[], None]) -> None:
        try:
            self._output.mark(self._staging, self._output.open(self._staging), complete=False)
        except RefusedError as error:  # Not to be taken for a frame's fault.
            raise FailedError(str(error)) from None
        self._take_stock(interrupt)

    def _take_stock(self, interrupt: Callable[[], None]) -> None:
        """Of the files that are there now, whoever left or changed them."""
        self.record()
        no_sources = Expectation(np.zeros(self.layout.total, np.uint64))
        audit = Audit(Target(self.layout), self._ledger, no_sources, interrupt)
        if audit.edited.any():  # A replica is whatever its sender holds.
            self._ledger.publish(self._staging, rewriting_notes(np.flatnonzero(audit.edited)))
            audit = Audit(Target(self.layout), self._ledger, no_sources, interrupt)
        audit.commit(self._staging)
        self._known = audit.done
        self._checksums = self._ledger.checksums()
        for number, _ in scan(self._output.store, self.layout, interrupt):
            if not self._known[number] and (found := checksum(self._output.store, self.key(number))):
                self._note(Record(number, found[0].size, found[0].stamp, found[1]))

    def key(self, number: int) -> str:
        return self.layout.key(unravel(number, self.layout.grid))

    def add(self, frame: Frame) -> bool:
        """False if an earlier part of its object is lacking. The last part returns once the object is durable."""
        if frame.chunk >= self.layout.total or frame.offset + len(frame.payload) > self._most_bytes:
            raise ValueError("a chunk that the array cannot have")
        in_order, whole = self._assembler.add(frame)
        if whole:
            with contextlib.closing(whole), self._locks[frame.chunk % len(self._locks)]:
                if not self.complete:
                    self._commit(frame.chunk, whole.draft)
                    self.arrived[frame.chunk] = True
        return in_order

    def _commit(self, number: int, draft: Draft | None) -> None:
        if draft is None:
            self._staging.remove(self.key(number))
        version, digest = draft.commit() if draft else (ABSENT, 0)
        self._staging.sync([self.key(number)])
        self._note(Record(number, version.size, version.stamp, digest))

    def _note(self, record: Record) -> None:
        self._checksums[record.number], self._known[record.number] = record.checksum, True
        self._records.append(record)

    def compare(self, first: int, checksums: Hashes) -> Hashes:
        """Notes what the sender holds from that object on, and returns the objects that differ here."""
        if first + len(checksums) > self.layout.total:
            raise ValueError("a list of chunks that the array cannot have")
        part = slice(first, first + len(checksums))
        self._wanted[part], self._listed[part] = checksums, True
        return (first + np.flatnonzero(self._checksums[part] != checksums)).astype(np.uint64)

    def conclude(self, digest: bytes, interrupt: Callable[[], None] = lambda: None) -> bool:
        """Marks the array complete if its checksums, all together, are the sender's."""
        with contextlib.ExitStack() as locks:
            for lock in self._locks:
                locks.enter_context(lock)
            if not self.complete and self._matches(digest):
                self._take_stock(interrupt)
                if self._matches(digest):
                    for number in np.flatnonzero(self._surplus).tolist():
                        self._commit(number, None)
                    self.record()
                    self._ledger.omit(self._staging, np.stack([np.zeros_like(self._known), self._checksums == 0]))
                    self._output.mark(self._staging, self._output.record, complete=True)
                    self.complete = True
        return self.complete

    @property
    def _surplus(self) -> Mask:
        """Stored here, but all fill at the sender."""
        surplus: Mask = self._listed & (self._wanted == 0) & (self._checksums != 0)
        return surplus

    def _matches(self, digest: bytes) -> bool:
        return list_digest(np.where(self._surplus, np.uint64(0), self._checksums)) == digest

    @property
    def missing(self) -> Mask:
        """Those that are not as the sender listed them, and where no list came, those never heard of."""
        return np.where(self._listed, self._checksums != self._wanted, ~self._known) & (not self.complete)

    def record(self) -> None:
        """Brings the ledger up to date."""
        with self._recording:
            if records := self._records[:]:
                del self._records[: len(records)]
                self._ledger.publish(self._staging, records)

    def close(self, state: str, error: str | None) -> None:
        self._assembler.close()
        with contextlib.suppress(OSError, FencedError):  # The next receiver finds the files anyway.
            self.record()
        self.lease.status = replace(self.lease.status, error=error)
        self.lease.release(state)
