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
from tilewright.storage.arrays.listing.objects import scan
from tilewright.storage.arrays.metadata import EMPTY_METADATA, Metadata
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.audit import Audit, Expectation
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.ledger import Ledger, Record, rewriting_notes
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.staging import Draft, Staging, read_checksum
from tilewright.storage.stores.store import ABSENT, Store
from tilewright.storage.stream.reassembly import Reassembler
from tilewright.storage.stream.wire import Frame, list_digest

RECEIVE_STAGE = "receive"  # The name of the one step and the one stage in a replica's job record.
_MAX_EARLY_BYTES = 128 << 20  # The memory for frames that wait for those before them.
_RESERVED_DESCRIPTORS = 768  # File descriptors that are left for connections and all else.
_COMMIT_LOCKS = 64


def _max_open_transfers() -> int:
    """How many stored objects may be unfinished at once. Each has a file open."""
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(min(descriptor_limit - _RESERVED_DESCRIPTORS, 1 << 14), 16)


def _replica_output(store: Store, job: bytes, metadata: Metadata, overwrite: bool) -> Output:
    """The output of a job that has no source, and whose one step is to receive the sender's job."""
    stage = {"name": RECEIVE_STAGE, "folder": "", "layout": metadata.layout.describe()}
    identity = {"steps": {RECEIVE_STAGE: {"parameters": {"job": job.hex()}}}}
    return Output(store, metadata, JobRecord(job.hex(), {}, identity, [stage]), overwrite)


def require_receivable(store: Store, overwrite: bool) -> None:
    """Refuses a store that no job could be received into, before any job is known.

    A store that holds a replica passes, since its job may come again.
    """
    store.require_writable()
    if not overwrite:
        record = read_record(store)
        if record and list(record.identity["steps"]) == [RECEIVE_STAGE]:
            return
    _replica_output(store, bytes(16), EMPTY_METADATA, overwrite).inspect()


class _IncomingFile:
    """A stored object that is arriving. It has a file only once it has a byte."""

    def __init__(self, staging: Staging, key: str) -> None:
        self._staging = staging
        self._key = key
        self.draft: Draft | None = None

    def append(self, data: BytesLike) -> None:
        if not len(data):
            return
        if self.draft is None:
            self.draft = self._staging.draft(self._key)
        self.draft.append(data)

    def close(self) -> None:
        if self.draft:
            self.draft.close()


class Replica:
    """A receiver's copy of the sender's array. It is safe to share between threads.

    It is complete once every stored object has the checksum that the sender's has. That of an absent one is 0.
    """

    def __init__(
        self, store: Store, job: bytes, metadata: Metadata, overwrite: bool, claim_output: Callable[[Output], Lease]
    ) -> None:
        """Refuses a store that cannot take this job, and otherwise takes its lease. Call `open` next."""
        self.job = job
        self.layout = metadata.layout
        self.complete = False
        self._output = _replica_output(store, job, metadata, overwrite)
        self._output.inspect()
        self.lease = claim_output(self._output)
        self._staging = self.lease.staging
        self._ledger = Ledger(store, job.hex(), 0, self.layout.grid)

        # These have an element for each stored object.
        total = self.layout.total
        self._checksums = np.zeros(total, np.uint64)  # Its checksum here.
        self._known = np.zeros(total, bool)  # Whether it was received, by this run or an earlier one.
        self._sender_checksums = np.zeros(total, np.uint64)  # Its checksum at the sender, if that was listed.
        self._listed = np.zeros(total, bool)  # Whether a LIST frame has covered it.
        self.arrived = np.zeros(total, bool)  # Whether this run has received it.

        chunks_per_object = math.prod(self.layout.chunks_per_object)
        self.object_bytes = chunks_per_object * self.layout.chunk_bytes  # The size of a stored object's values.
        self._max_stored_bytes = 2 * self.object_bytes + 1024 * chunks_per_object  # Codecs may expand.
        self._reassembler = Reassembler(
            lambda frame: _IncomingFile(self._staging, self.key(frame.chunk)), _max_open_transfers(), _MAX_EARLY_BYTES
        )
        # Two transfers of one stored object take the same lock, so that its checksum is that of the file which won.
        self._commit_locks = [threading.Lock() for _ in range(_COMMIT_LOCKS)]
        self._pending_records: list[Record] = []  # The records that the ledger does not have yet.
        self._ledger_lock = threading.Lock()

    def open(self, check_cancelled: Callable[[], None]) -> None:
        """Creates the array or resumes it, marks it incomplete, and finds out what it holds already."""
        try:
            self._output.mark(self._staging, self._output.open(self._staging), complete=False)
        except RefusedError as error:  # Not to be taken for a frame's fault.
            raise FailedError(str(error)) from None
        self._audit_files(check_cancelled)

    def key(self, number: int) -> str:
        """The key of the stored object with this number."""
        return self.layout.key(unravel(number, self.layout.grid))

    def add_frame(self, frame: Frame) -> bool:
        """Takes a CHUNK frame. Returns False if an earlier part of its stored object is lacking.

        With the part that completes a stored object, it returns once that is durable.
        """
        if frame.chunk >= self.layout.total or frame.offset + len(frame.payload) > self._max_stored_bytes:
            raise ValueError("a chunk that the array cannot have")
        in_order, completed = self._reassembler.add(frame)
        if completed is not None:
            with contextlib.closing(completed), self._commit_locks[frame.chunk % _COMMIT_LOCKS]:
                if not self.complete:
                    self._commit(frame.chunk, completed.draft)
                    self.arrived[frame.chunk] = True
        return in_order

    def compare_checksums(self, first: int, checksums: Hashes) -> Hashes:
        """Notes the sender's checksums from number `first` on. Returns the numbers of those that differ here."""
        if first + len(checksums) > self.layout.total:
            raise ValueError("a list of chunks that the array cannot have")
        part = slice(first, first + len(checksums))
        self._sender_checksums[part] = checksums
        self._listed[part] = True
        return (first + np.flatnonzero(self._checksums[part] != checksums)).astype(np.uint64)

    def try_complete(self, digest: bytes, check_cancelled: Callable[[], None] = lambda: None) -> bool:
        """Marks the array complete if the digest of its checksums is the sender's. Returns whether it is complete."""
        with contextlib.ExitStack() as locks:
            for lock in self._commit_locks:
                locks.enter_context(lock)
            if not self.complete and self._matches(digest):
                self._audit_files(check_cancelled)  # A file may have been damaged since it arrived.
                if self._matches(digest):
                    self._mark_complete()
        return self.complete

    @property
    def missing(self) -> Mask:
        """Which stored objects are not as the sender listed them, or where no list came, were never received."""
        if self.complete:
            return np.zeros(self.layout.total, bool)
        return np.where(self._listed, self._checksums != self._sender_checksums, ~self._known)

    def flush_ledger(self) -> None:
        """Writes the pending records to the ledger."""
        with self._ledger_lock:
            records = self._pending_records[:]
            if records:
                del self._pending_records[: len(records)]  # Other threads may have appended more meanwhile.
                self._ledger.publish(self._staging, records)

    def close(self, state: str, error: str | None) -> None:
        """Drops unfinished stored objects, and releases the lease with the state and error that the run ended in."""
        self._reassembler.close()
        with contextlib.suppress(OSError, FencedError):  # The next receiver finds the files anyway.
            self.flush_ledger()
        self.lease.status = replace(self.lease.status, error=error)
        self.lease.release(state)

    def _audit_files(self, check_cancelled: Callable[[], None]) -> None:
        """Finds the checksums of the files that are there now, whoever left or changed them."""
        self.flush_ledger()
        no_sources = Expectation(np.zeros(self.layout.total, np.uint64))
        audit = Audit(Target(self.layout), self._ledger, no_sources, check_cancelled)
        if audit.edited.any():  # A replica is whatever its sender holds, so edits are not protected.
            self._ledger.publish(self._staging, rewriting_notes(np.flatnonzero(audit.edited)))
            audit = Audit(Target(self.layout), self._ledger, no_sources, check_cancelled)
        audit.commit(self._staging)
        self._known = audit.done
        self._checksums = self._ledger.checksums()
        for number, _ in scan(self._output.store, self.layout, check_cancelled):
            if self._known[number]:
                continue
            if version_and_digest := read_checksum(self._output.store, self.key(number)):
                version, digest = version_and_digest
                self._add_record(Record(number, version.size, version.stamp, digest))

    def _commit(self, number: int, draft: Draft | None) -> None:
        """Puts a stored object in place, durably. With no draft it is all fill, so any file of it is removed."""
        if draft is None:
            self._staging.remove(self.key(number))
            version, digest = ABSENT, 0
        else:
            version, digest = draft.commit()
        self._staging.sync([self.key(number)])
        self._add_record(Record(number, version.size, version.stamp, digest))

    def _add_record(self, record: Record) -> None:
        """Notes a stored object's checksum, and queues its record for the ledger."""
        self._checksums[record.number] = record.checksum
        self._known[record.number] = True
        self._pending_records.append(record)

    def _mark_complete(self) -> None:
        """Removes the files that the sender does not have, brings the checkpoint up to date, and marks the array."""
        for number in np.flatnonzero(self._surplus).tolist():
            self._commit(number, None)
        self.flush_ledger()
        outside_selection = np.zeros_like(self._known)  # A replica has no selection.
        blank = self._checksums == 0
        self._ledger.write_omissions(self._staging, np.stack([outside_selection, blank]))
        self._output.mark(self._staging, self._output.record, complete=True)
        self.complete = True

    @property
    def _surplus(self) -> Mask:
        """Which stored objects have a file here, but are all fill at the sender."""
        absent_at_sender = self._listed & (self._sender_checksums == 0)
        surplus: Mask = absent_at_sender & (self._checksums != 0)
        return surplus

    def _matches(self, digest: bytes) -> bool:
        """Whether the checksums here would have the sender's digest, once surplus files are removed."""
        return list_digest(np.where(self._surplus, np.uint64(0), self._checksums)) == digest
