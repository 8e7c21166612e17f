"""The done rule: an object is done if a record matches both its sources and the object now stored."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tilewright.core.control import Interrupt
from tilewright.core.digest import Hashes, mix, source_hashes
from tilewright.core.grid import Mask, unravel
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.source import versions
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.ledger import BLANK, OUTSIDE, RECORD, REWRITING, Ledger, Records, rewriting_notes
from tilewright.storage.conventions.attributes import CATEGORICAL
from tilewright.storage.stores.staging import CHECKPOINT, Staging, checksum


class Expectation(NamedTuple):
    """What a record of each object would say of its sources, were the object computed now."""

    digests: Hashes
    ctimes: Hashes | None = None  # None if they do not count.
    outside: Mask | None = None  # The objects that are not selected.
    blanks: bool = False  # Whether an object whose sources are all absent is all fill.
    exact: bool = False  # Whether the digests are of checksums, so that another one means another source.


class Audit:
    """The state of each object of a stage, as masks over their numbers. Only `commit` writes.

    Without an expectation the sources are not looked at, and every object's checksum is.
    If the result is `erasable`, a recorded object that is absent was erased on purpose.
    """

    def __init__(
        self,
        target: Target,
        ledger: Ledger,
        expectation: Expectation | None,
        interrupt: Interrupt,
        *,
        erasable: bool = False,
    ) -> None:
        self._target, self._ledger, self._interrupt = target, ledger, interrupt
        self._array = target.source(ledger.store)
        self._names, self._omitted_before = ledger.names(), ledger.omissions()
        self._entry_count = 0
        self._restamped = False
        present = np.zeros(ledger.total, np.uint64)  # A hash of each stored object's size and stamp.
        for table in versions(self._array, interrupt):
            present[table["number"]] = _version_hashes(table)
        self.stored: Mask = present != 0

        def no_objects() -> Mask:
            return np.zeros(ledger.total, bool)

        self.done, self.recorded = no_objects(), no_objects()
        self.edited = no_objects()  # Changed by another program, into something that can be read.
        self._rewriting = no_objects()
        self._intact = no_objects()  # Stored as some record says.
        self._same_stamp = no_objects()  # With the size and stamp of some record.
        self._same_digest = no_objects()  # With a record of its sources' present sizes and stamps.
        self.records: list[Records] = []  # One for each done object that needs one.
        self._suspects: list[Records] = []
        self._edits: list[Records] = []

        self._omitted = _omissions(expectation) if expectation else self._omitted_before.copy()
        self.outside: Mask = self._omitted[OUTSIDE].copy()
        self._needless: Mask = np.logical_or(*self._omitted)
        self._match_records(present, expectation)
        if not target.folder.startswith(CHECKPOINT):  # Nobody edits a job's intermediate results.
            self._find_edits(erasable)
        self.edited_versions = mix(np.flatnonzero(self.edited), present[self.edited])  # Of these very edits.
        self.unwanted: Mask = self._needless & self.stored  # It is outside or blank, and must be removed.
        self.done |= self._needless & ~self.stored
        self._omitted &= ~self.unwanted | self.edited

        # The records of objects that are intact, but whose sources have new stamps. Their content will decide.
        suspects = np.concatenate([np.zeros(0, RECORD), *self._suspects])
        self.suspects = _first_of_each(suspects, self.done | self._rewriting)

    @property
    def settled(self) -> Mask:
        """Found only now to be blank."""
        return self._omitted[BLANK] & ~self._omitted_before[BLANK] & ~self.recorded  # type: ignore[no-any-return]

    @property
    def outdated(self) -> Mask:
        """Recorded, but from source objects of other sizes or stamps than those now there."""
        return self.recorded & ~self._same_digest

    @property
    def stale(self) -> Mask:
        """Intact, but made from another source."""
        return self._intact & ~self.done & ~self._needless

    @property
    def missing(self) -> Mask:
        return self._broken & ~self.stored

    @property
    def damaged(self) -> Mask:
        return self._broken & self.stored

    @property
    def _broken(self) -> Mask:
        return self.recorded & ~self._intact & ~self._needless & ~self.edited

    def commit(self, staging: Staging) -> None:
        """Leaves the ledger with what still holds. An object loses its record here before the job rewrites it."""
        if not np.array_equal(self._omitted, self._omitted_before):
            self._ledger.omit(staging, self._omitted)
        # A note outlasts the records that it explains, should deleting them be interrupted.
        notes = rewriting_notes(np.flatnonzero(self._rewriting & ~self.done))
        kept = [*self.records, self.suspects, *self._edits, notes]
        if self._restamped or sum(map(len, kept)) != self._entry_count:
            self._ledger.replace(staging, self._names, kept)
        else:
            self._ledger.compact(staging, self._names)

    def _match_records(self, present: Hashes, expectation: Expectation | None) -> None:
        """Compares each record with the stored object: by size and stamp, or else by checksum."""
        doubtful = []
        for entries in self._ledger.entries(self._names):
            self._interrupt()
            self._entry_count += len(entries)
            is_note = entries["size"] == REWRITING
            self._rewriting[entries["number"][is_note]] = True
            records = entries[~is_note]
            numbers = records["number"]
            self.recorded[numbers] = True
            self._same_digest[numbers[_have_digest(records, expectation)]] = True
            same = present[numbers] == _version_hashes(records)
            self._same_stamp[numbers[same]] = True
            trusted = same if expectation else same & ~self.stored[numbers]
            self._take_intact(records[trusted], expectation)
            doubtful.append(records[~trusted & self.stored[numbers] & (records["size"] >= 0)])
        for records in doubtful:
            self._take_intact(self._rehashed(records[~self.done[records["number"]]]), expectation)

    def _take_intact(self, records: Records, expectation: Expectation | None) -> None:
        """Sorts records that match the stored object by whether they match the sources too."""
        self._intact[records["number"]] = True
        records = records[~self._needless[records["number"]]]
        current = same_digest = _have_digest(records, expectation)
        if expectation and expectation.ctimes is not None:
            current = same_digest & (records["ctimes"] == expectation.ctimes[records["number"]])
        self.records.append(_first_of_each(records[current], self.done))
        if expectation and not expectation.exact:
            comparable = same_digest | (records["content"] != 0)  # A record of format 1 has only its digest to go by.
            self._suspects.append(records[~current & comparable])

    def _rehashed(self, records: Records) -> Records:
        """The records whose object has their checksum, with that object's present stamp."""

        def matches(row: int) -> bool:
            now = checksum(self._ledger.store, self._target.key(unravel(records["number"][row], self._ledger.grid)))
            if now is None or (now[0].size, now[1]) != (records["size"][row], records["checksum"][row]):
                return False
            if records["stamp"][row] != now[0].stamp:
                records["stamp"][row], self._restamped = now[0].stamp, True
            return True

        return records[self._each(matches, len(records))]

    def _find_edits(self, erasable: bool) -> None:
        """Tells what another program did on purpose from damage, and from the job's own unrecorded work."""
        vouched_for = self.recorded | np.logical_or(*self._omitted_before)
        changed = vouched_for & ~self._intact & ~self._rewriting
        rewritten = np.flatnonzero(changed & self.stored & ~self._same_stamp)
        grid = self._ledger.grid
        self.edited[rewritten] = self._each(lambda i: self._array.decodes(unravel(rewritten[i], grid)), len(rewritten))
        if erasable:
            self.edited |= changed & self.recorded & ~self.stored
        if self.edited.any():  # Their records are the evidence, so they stay.
            self._edits = [records[self.edited[records["number"]]] for records in self._ledger.read(self._names)]

    def _each(self, test: Callable[[int], bool], count: int) -> Mask:
        """Applies a test that reads an object to each number below `count`, several at a time."""

        def interruptible(number: int) -> bool:
            self._interrupt()
            return test(number)

        results = np.zeros(count, bool)
        with ThreadPoolExecutor(32 if self._ledger.store.remote else 8) as threads:
            for start in range(0, count, 1 << 14):  # A future takes far more memory than a result.
                part = range(start, min(start + (1 << 14), count))
                results[part] = list(threads.map(interruptible, part))
        return results


def deletions_are_edits(result: Metadata, was_complete: bool) -> bool:
    """Erasing the last object from a chunk of labels makes zarr-python delete that chunk."""
    return was_complete and result.attributes.get(CATEGORICAL) is True


def _omissions(expectation: Expectation) -> Mask:
    """The objects that need no record, in the rows OUTSIDE and BLANK."""
    omitted = np.zeros((2, len(expectation.digests)), bool)
    if expectation.outside is not None:
        omitted[OUTSIDE] = expectation.outside
    if expectation.blanks:
        omitted[BLANK] = (expectation.digests == 0) & ~omitted[OUTSIDE]
    return omitted


def _have_digest(records: Records, expectation: Expectation | None) -> Mask:
    if expectation is None:
        return np.ones(len(records), bool)
    matching: Mask = records["digest"] == expectation.digests[records["number"]]
    return matching


def _version_hashes(table: Records) -> Hashes:
    """A hash of each size and stamp, and 0 for an absent object."""
    return source_hashes(0, 0, table["size"], table["stamp"])


def _first_of_each(records: Records, taken: Mask) -> Records:
    """One record for each object that was not yet taken, and now is."""
    numbers, first = np.unique(records["number"], return_index=True)
    fresh: Records = records[first[~taken[numbers]]]
    taken[numbers] = True
    return fresh
