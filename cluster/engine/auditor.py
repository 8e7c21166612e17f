"""Audits the stages of a job against its sources as they are now. It writes nothing."""

from typing import NamedTuple

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Hashes
from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.grid import Box, Mask
from tilewright.core.records import joined
from tilewright.storage.arrays.listing.objects import VERSION_DTYPE, Versions, scan_in_batches
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.audit import Audit, Expectation, deletions_are_edits
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.marks import is_unfinished
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.native.hashes import source_hashes
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Job, Stage


class StageAudit(NamedTuple):
    """The audit of a stage, with the ctimes that it expected."""

    audit: Audit
    ctimes: Hashes | None  # The digests of source ctimes that new records must have. None if ctimes do not count.


class Auditor:
    """Audits a job's stages. It lists each source once, and uses that listing until `forget_sources`."""

    def __init__(self, job: Job, record: JobRecord, interrupt: InterruptCheck) -> None:
        self._job = job
        self.record = record
        self.interrupt = interrupt
        self._listings: dict[Store, Versions] = {}
        # The results of the stages that others read, as of their last audits.
        self._result_listings: dict[Store, Versions] = {}
        self._required: dict[int, Mask] = {}  # By stage, the deleted temporary objects that were found to be needed.

    def ledger(self, number: int) -> Ledger:
        """The ledger of the stage with this number."""
        return self._job.output.ledger(self.record, number, self._job.stages[number].target.layout.grid)

    def forget_sources(self) -> None:
        """Makes the next audit list the sources again."""
        self._listings.clear()

    def listing(self, source: Source) -> Versions:
        """The stored objects of an input. Those of an earlier stage's result come from that stage's audit."""
        if source.is_intermediate:
            return self._result_listings[source.store]
        if source.store not in self._listings:
            listing = joined([np.zeros(0, VERSION_DTYPE), *scan_in_batches(source, self.interrupt)])
            _require_unchanged(source)  # Before anything is concluded from a source that is briefly away.
            self._listings[source.store] = listing
        return self._listings[source.store]

    def present(self, source: Source) -> Mask:
        """A mask of the chunks, or shards, of an input that are stored."""
        mask = np.zeros(source.layout.total, bool)
        mask[self.listing(source)["number"]] = True
        return mask

    def audit(self, number: int) -> StageAudit:
        """Audits the stage with this number. The earlier stages must have been audited first."""
        stage = self._job.stages[number]
        output = self._job.output
        record = self.record
        # Records of format 1 know no ctimes.
        ctimes = None if record.ignores_ctime or record.format_version == 1 else self._digests(stage, "ctime")
        exact = all(source.by_checksum for source in stage.inputs.values())
        expectation = Expectation(
            self._digests(stage, "stamp"), ctimes, self.outside(stage), stage.preserves_fill, exact
        )
        erasable = deletions_are_edits(output.metadata, record.completed)
        audit = Audit(stage.target, self.ledger(number), expectation, self.interrupt, erasable=erasable)
        # A later stage that reads this one's result takes its listing from this audit.
        result_store = output.store.child(stage.target.folder)
        for reader in (source for later in self._job.stages for source in later.inputs.values()):
            if reader.is_intermediate and reader.store == result_store:
                self._result_listings[result_store] = _as_listing(audit, by_checksum=reader.by_checksum)
                break
        if stage.target.is_temporary and audit.deleted.any():
            audit.require(self._deleted_but_needed(number, audit.deleted))
        return StageAudit(audit, ctimes)

    def _deleted_but_needed(self, number: int, deleted: Mask) -> Mask:
        """Those of the deleted objects of a temporary array that its reader needs, for what that has left to do."""
        reader, name = self._reader_of(self._job.stages[number])
        *_, (audit, _) = map(self.audit, range(number + 1, reader + 1))
        needed = deleted & self._job.stages[reader].objects_read(name, ~audit.done & ~audit.unwanted)
        # Another device may make them with other bytes, which outdates their neighbours' readers, and so on.
        if needed.any() and (needed & ~self._required.setdefault(number, needed)).any():
            return deleted
        return needed

    def _reader_of(self, stage: Stage) -> tuple[int, str]:
        """The number of the one stage that reads a stage's temporary array, and its name for that input."""
        result = stage.target.source(self._job.output.store)
        stages = enumerate(self._job.stages)
        return next((number, name) for number, each in stages for name in each.inputs if each.inputs[name] == result)

    def outside(self, stage: Stage) -> Mask | None:
        """The stored objects of a stage that its region or mask leave out, or that nothing reads. None if none."""
        if stage.target.is_temporary:
            number, name = self._reader_of(stage)
            reader = self._job.stages[number]
            unread = self.outside(reader)
            return ~reader.objects_read(name, np.ones(reader.target.layout.total, bool) if unread is None else ~unread)
        if stage.selection is None:
            return None
        outside = stage.selection.outside(stage.target.layout, self.interrupt)
        if stage.selection.mask:
            _require_unchanged(stage.selection.mask)
        return outside

    def _digests(self, stage: Stage, column: str) -> Hashes:
        """For each stored object of a stage, the digest of this column of the listings within its reach."""
        total = np.zeros(stage.target.layout.total, np.uint64)
        for position, (name, source) in enumerate(stage.inputs.items()):
            listing = self.listing(source)
            if len(listing) and (column != "ctime" or listing[column].any()):  # A bucket has no ctimes.
                hashes = np.zeros(source.layout.total, np.uint64)
                hashes[listing["number"]] = source_hashes(position, listing["number"], listing["size"], listing[column])
                total += sums_within_reach(stage, name, hashes)
        return total


def sums_within_reach(stage: Stage, name: str, values: Hashes) -> Hashes:
    """For each stored object of a stage, the sum of `values` over those of the input that it depends on.

    It overwrites `values`.
    """
    layout = stage.target.layout
    if not layout.total:
        return np.zeros(0, np.uint64)
    spans = stage.object_spans(name, Box.whole(layout.shape))
    stage.clear_unused(name, values := values.reshape(stage.inputs[name].layout.grid))
    return stage.digest_terms(name, values, spans, layout.grid).reshape(-1)


def _as_listing(audit: Audit, *, by_checksum: bool) -> Versions:
    """A stage's result in the form of a source's listing, made from the records that its audit kept."""
    records = joined([*audit.records, audit.suspects])
    records = records.compress(records["size"] >= 0)
    listing = np.zeros(len(records), VERSION_DTYPE)
    listing["number"], listing["size"] = records["number"], records["size"]
    listing["stamp"] = records["checksum" if by_checksum else "stamp"]
    return listing


def _require_unchanged(source: Source) -> None:
    """Fails if a source was resized, removed or reopened by its own job. Its chunks' stamps do not show that."""
    try:
        metadata = read_metadata(source.store)
    except RefusedError as error:
        raise FailedError(f"The source went away during the run. {error}") from None
    if is_unfinished(metadata) or not metadata.layout.reads_like(source.layout):
        raise FailedError(f"{source.store} was rewritten during the run. Run again once it is finished.")
