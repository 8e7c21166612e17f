"""Decides which stored objects of a stage are done, by comparing the ledger with the output and the sources.

The done rule has three parts:

- A record is *intact* if the stored object is as the record says: it has the record's size and stamp, or else its size
  and checksum. A record of an all-fill result is intact if the stored object is absent.
- A record is *current* if it has the sources' present digest, and their present ctimes where those count.
- A stored object is *done* if one and the same record is both intact and current. One that needs no record, since it
  is outside the selection or blank, is done if it is absent.

A temporary array is deleted when its job is complete. So there a record of an absent object is intact too, until a
later stage needs that object: see `require`.

No part depends on the order of the records, so any number of writers may add them.

For an intact object that is not done, a worker reads the source. If the content is the record's, it publishes that
record with the new digest and ctimes, and otherwise a note of rewriting.

An object that is not intact was *edited* if it has a record or needs none, has no note of rewriting, matches no
record's size and stamp, and decodes. So that its own work never looks like that, a job drops an object's records before
it rewrites it, and publishes a note before it gives one unit to two workers.

An audit leaves one record for each done object that needs one. It makes its new batches durable, and then deletes just
those that it read, as the periodic compaction does.
"""

from typing import NamedTuple

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Hashes
from tilewright.core.grid import Mask, unravel
from tilewright.storage.arrays.listing.objects import scan_in_batches
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.checksums import read_checksums, read_in_parallel
from tilewright.storage.checkpoint.ledger import BLANK, OUTSIDE, RECORD, REWRITING, Ledger, Records, rewriting_notes
from tilewright.storage.conventions.attributes import CATEGORICAL_ATTRIBUTE
from tilewright.storage.native.hashes import hash_rows, source_hashes
from tilewright.storage.stores.staging import CHECKPOINT, Staging


class Expectation(NamedTuple):
    """What the record of each stored object would say of its sources, if it were computed now."""

    digests: Hashes  # Of the sizes and stamps of the source objects within reach. 0 if those are all absent.
    ctimes: Hashes | None = None  # The same with ctimes for stamps. None if ctimes do not count.
    outside: Mask | None = None  # The stored objects that the region or mask leaves out.
    preserves_fill: bool = False  # Whether a stored object whose sources are all absent is known to be all fill.
    digests_are_checksums: bool = False  # If so, another digest means other content.


class Audit:
    """The state of each stored object of a stage, as masks over their numbers.

    Constructing one does all the reading. Only `commit` writes.

    With no expectation, as for `verify`, the sources are ignored and every stored object's checksum is checked.
    If the result is `erasable`, a stored object that is recorded but absent was erased on purpose.
    """

    def __init__(
        self,
        target: Target,
        ledger: Ledger,
        expectation: Expectation | None,
        interrupt: InterruptCheck,
        *,
        erasable: bool = False,
    ) -> None:
        self._target = target
        self._ledger = ledger
        self._interrupt = interrupt
        self._array = target.source(ledger.store)
        self._batch_names = ledger.batch_names()
        self._omitted_before = ledger.omissions()
        self._entry_count = 0  # Of the records and notes in those batches.
        self._restamped = False  # Whether a record was given its stored object's new stamp.

        stored_versions = np.zeros(ledger.total, np.uint64)  # A hash of each size and stamp, and 0 for what is absent.
        for listing in scan_in_batches(self._array, interrupt):
            stored_versions[listing["number"]] = _version_hashes(listing)
        self.stored: Mask = stored_versions != 0

        def empty_mask() -> Mask:
            return np.zeros(ledger.total, bool)

        self.done = empty_mask()
        self.recorded = empty_mask()  # Has a record, whether or not that still holds.
        self.edited = empty_mask()  # Changed by another program, into something that can be read.
        self._rewriting = empty_mask()  # Has a note that the job itself may rewrite it.
        self._intact = empty_mask()  # Stored as some record says.
        self._same_stamp = empty_mask()  # Has the size and stamp of some record.
        self._same_digest = empty_mask()  # Has a record of its sources' present sizes and stamps.
        self.records: list[Records] = []  # One record for each done object that needs one.
        self._suspect_records: list[Records] = []
        self._edited_records: list[Records] = []

        self._omitted = _omissions(expectation) if expectation else self._omitted_before.copy()
        self.outside: Mask = self._omitted[OUTSIDE].copy()
        self._needs_no_record: Mask = self._omitted[OUTSIDE] | self._omitted[BLANK]

        self._match_records(stored_versions, expectation)
        if not target.folder.startswith(CHECKPOINT):  # Nobody edits a job's intermediate results.
            self._find_edits(erasable)
        # A hash for each edit, so that a consent covers these very edits and no later ones.
        self.edited_versions = hash_rows(np.flatnonzero(self.edited), stored_versions[self.edited])

        # What needs no record is done if it is absent, and must be removed if it is not.
        self.done |= self._needs_no_record & ~self.stored
        self.unwanted: Mask = self._needs_no_record & self.stored
        # An unwanted object is listed as omitted only once it has been removed. But an edited one stays listed, since
        # that is what shows it to be an edit.
        self._omitted &= ~self.unwanted | self.edited

        # The records that are intact, but whose sources have new stamps or ctimes. The sources' content will decide.
        suspects = np.concatenate([np.zeros(0, RECORD), *self._suspect_records])
        self.suspects = _take_one_record_each(suspects, taken=self.done | self._rewriting)

    @property
    def newly_blank(self) -> Mask:
        """The unrecorded stored objects that this audit is the first to find blank."""
        newly_omitted: Mask = self._omitted[BLANK] & ~self._omitted_before[BLANK]
        return newly_omitted & ~self.recorded

    @property
    def source_stamps_changed(self) -> Mask:
        """The stored objects that are recorded, but from sources with other sizes or stamps than those now there."""
        return self.recorded & ~self._same_digest

    @property
    def intact_but_not_current(self) -> Mask:
        """The stored objects that are intact, but whose record is not current."""
        return self._intact & ~self.done & ~self._needs_no_record

    @property
    def missing(self) -> Mask:
        """The stored objects that are recorded as written, but are absent."""
        return self._broken & ~self.stored

    @property
    def damaged(self) -> Mask:
        """The stored objects that are there, but match none of their records and are not edits."""
        return self._broken & self.stored

    @property
    def _broken(self) -> Mask:
        """The stored objects that are missing or damaged."""
        matches_no_record = self.recorded & ~self._intact
        return matches_no_record & ~self._needs_no_record & ~self.edited

    @property
    def deleted(self) -> Mask:
        """The objects of a temporary array that are done by their records alone."""
        written = np.zeros(len(self.done), bool)
        for records in (*self.records, self.suspects):
            written[records["number"][records["size"] >= 0]] = True
        return written & ~self.stored

    def require(self, deleted: Mask) -> None:
        """Makes these of the `deleted` objects count as never computed."""
        for mask in (self.done, self.recorded, self._intact):
            mask &= ~deleted
        self.records = [records[~deleted[records["number"]]] for records in self.records]
        self.suspects = self.suspects[~deleted[self.suspects["number"]]]

    def commit(self, staging: Staging) -> None:
        """Rewrites the ledger with just the entries that still hold.

        A stored object loses its record here before the job rewrites it, so the job's work never looks like an edit.
        """
        if not np.array_equal(self._omitted, self._omitted_before):
            self._ledger.write_omissions(staging, self._omitted)
        # A note outlasts the records that it explains, should deleting them be interrupted.
        notes = rewriting_notes(np.flatnonzero(self._rewriting & ~self.done))
        kept = [*self.records, self.suspects, *self._edited_records, notes]
        if self._restamped or sum(map(len, kept)) != self._entry_count:
            self._ledger.replace(staging, self._batch_names, kept)
        else:
            self._ledger.compact(staging, self._batch_names)

    def _match_records(self, stored_versions: Hashes, expectation: Expectation | None) -> None:
        """Finds the intact records: by size and stamp where that will do, and otherwise by checksum."""
        to_checksum = []
        for entries in self._ledger.entries(self._batch_names):
            self._interrupt()
            self._entry_count += len(entries)
            is_note = entries["size"] == REWRITING
            self._rewriting[entries["number"][is_note]] = True

            records = entries.compress(~is_note)
            numbers = records["number"]
            self.recorded[numbers] = True
            self._same_digest[numbers[_have_expected_digest(records, expectation)]] = True
            same_stamp = stored_versions[numbers] == _version_hashes(records)
            self._same_stamp[numbers[same_stamp]] = True

            is_stored = self.stored[numbers]
            # A run takes the size and stamp as proof. `verify` does so only where there is nothing to read.
            known_intact = same_stamp if expectation else same_stamp & ~is_stored
            if self._target.is_temporary:
                known_intact = known_intact | ~is_stored
            self._add_intact(records.compress(known_intact), expectation)
            has_checksum = records["size"] >= 0
            to_checksum.append(records[~known_intact & is_stored & has_checksum])

        # These come last, so that nothing is read which another record has shown to be done.
        for records in to_checksum:
            undecided = records[~self.done[records["number"]]]
            self._add_intact(self._with_matching_checksum(undecided), expectation)

    def _add_intact(self, records: Records, expectation: Expectation | None) -> None:
        """Takes in intact records. A current one makes its stored object done, and another may become a suspect."""
        self._intact[records["number"]] = True
        records = records.compress(~self._needs_no_record[records["number"]])

        same_digest = _have_expected_digest(records, expectation)
        current = same_digest & _have_expected_ctimes(records, expectation)
        self.records.append(_take_one_record_each(records.compress(current), taken=self.done))  # Marks them done.

        if expectation and not expectation.digests_are_checksums:
            comparable = same_digest | (records["content"] != 0)  # A record of format 1 has only its digest to go by.
            self._suspect_records.append(records[~current & comparable])

    def _with_matching_checksum(self, records: Records) -> Records:
        """Reads each record's stored object, and returns the records that match it, with its present stamp."""
        stored = read_checksums(self._ledger.store, self._target, records, self._interrupt)
        matches = (stored["size"] == records["size"]) & (stored["checksum"] == records["checksum"])
        matching: Records = records[matches]
        self._restamped |= bool((matching["stamp"] != stored["stamp"][matches]).any())
        matching["stamp"] = stored["stamp"][matches]
        return matching

    def _find_edits(self, erasable: bool) -> None:
        """Tells what another program did on purpose from damage, and from the job's own unrecorded work."""
        # The ledger says what these should hold. Any other may be a result whose record was never written.
        changed = self._omitted_before.any(axis=0)
        changed |= self.recorded
        changed[self._intact] = changed[self._rewriting] = False
        if not changed.any():
            return
        # Bytes that do not decode are damage. So are other bytes under the same stamp, which only `verify` sees.
        rewritten = np.flatnonzero(changed & self.stored & ~self._same_stamp)

        def decodes(position: int) -> bool:
            return self._array.decodes(unravel(rewritten[position], self._ledger.grid))

        self.edited[rewritten] = read_in_parallel(self._ledger.store, decodes, len(rewritten), self._interrupt)
        if erasable:
            self.edited |= changed & self.recorded & ~self.stored
        if self.edited.any():  # Their records are the evidence, so they stay.
            tables = self._ledger.read(self._batch_names)
            self._edited_records = [records[self.edited[records["number"]]] for records in tables]


def deletions_are_edits(result: Metadata, was_complete: bool) -> bool:
    """Whether a chunk that has gone from this result counts as an edit, and not as damage.

    It does in finished labels: erasing the last labelled object from a chunk makes zarr-python delete that chunk.
    """
    return was_complete and result.attributes.get(CATEGORICAL_ATTRIBUTE) is True


def _omissions(expectation: Expectation) -> Mask:
    """The stored objects that need no record, in the rows OUTSIDE and BLANK."""
    omitted = np.zeros((2, len(expectation.digests)), bool)
    if expectation.outside is not None:
        omitted[OUTSIDE] = expectation.outside
    if expectation.preserves_fill:
        sources_absent = expectation.digests == 0
        omitted[BLANK] = sources_absent & ~omitted[OUTSIDE]
    return omitted


def _have_expected_digest(records: Records, expectation: Expectation | None) -> Mask:
    """Which records have their sources' present sizes and stamps. All do if the sources are ignored."""
    if expectation is None:
        return np.ones(len(records), bool)
    matching: Mask = records["digest"] == expectation.digests[records["number"]]
    return matching


def _have_expected_ctimes(records: Records, expectation: Expectation | None) -> Mask:
    """Which records have their sources' present ctimes. All do if ctimes do not count."""
    if expectation is None or expectation.ctimes is None:
        return np.ones(len(records), bool)
    matching: Mask = records["ctimes"] == expectation.ctimes[records["number"]]
    return matching


def _version_hashes(table: Records) -> Hashes:
    """A hash of each row's size and stamp, and 0 for a stored object that is absent."""
    return source_hashes(0, 0, table["size"], table["stamp"])


def _take_one_record_each(records: Records, taken: Mask) -> Records:
    """Returns the first record of each stored object that is not yet in `taken`, and adds those to `taken`."""
    numbers, first_rows = np.unique(records["number"], return_index=True)
    chosen: Records = records.take(first_rows[~taken[numbers]])
    taken[numbers] = True
    return chosen
