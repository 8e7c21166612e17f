"""Claims a folder as a job's output, and keeps its metadata true."""

import contextlib
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.core.errors import NewerFormatError, RefusedError, UnreadableError, if_sound
from tilewright.storage.arrays.documents import group_attributes, sound_document
from tilewright.storage.arrays.metadata import Metadata, documents, read_metadata
from tilewright.storage.checkpoint.code_changes import Siblings, code_change
from tilewright.storage.checkpoint.consent import Accepted, Change, explain
from tilewright.storage.checkpoint.lease import LEASES, Holder, require_vacant, wait_for_vacancy
from tilewright.storage.checkpoint.marks import INTENT, JOB, has_record, listed_arrays, read_record
from tilewright.storage.checkpoint.record import FORMAT_VERSION, JobRecord
from tilewright.storage.conventions.attributes import ATTRIBUTE, placing
from tilewright.storage.outputs import consolidated
from tilewright.storage.outputs.enclosing_group import EnclosingGroup
from tilewright.storage.outputs.overwrite_guard import Replacement, cannot_keep, in_the_way, occupants, survey
from tilewright.storage.outputs.provenance import require_no_link, require_unrelated
from tilewright.storage.outputs.unfinished_fill import with_missing_fill, with_true_fill
from tilewright.storage.stores.staging import CHECKPOINT, STAGING, Staging
from tilewright.storage.stores.store import ARRAY_FILES, BESIDE, METADATA_FILES, Store


def require_known_format(store: Store) -> None:
    """Refuses the group of a newer Tilewright. It has no version of its own, but its first array does."""
    if listed := listed_arrays(store):
        has_record(store.child(listed[0]))


def clear_checkpoint(staging: Staging, intent: str) -> None:
    """Spares the run that does it, and the file from which a rerun would finish the replacement."""
    staging.clear(CHECKPOINT, keep=[posixpath.basename(key) for key in (LEASES, STAGING, intent)])


class Occupancy(NamedTuple):
    """What a folder holds. With neither of these, it is free."""

    record: JobRecord | None = None  # If it is this job's.
    problem: str | None = None  # What is in the way, in words.


@dataclass(frozen=True)
class Output:
    store: Store
    metadata: Metadata
    record: JobRecord
    overwrite: bool
    group: EnclosingGroup | None = None  # That the job writes around this array.
    levels: Mapping[str, Metadata] = field(default_factory=dict)  # Further arrays of the job, beside it, by name.
    sources: Sequence[Store] = ()  # All that the job reads.
    accepted: Accepted = field(default_factory=Accepted)
    siblings: Siblings = field(default_factory=Siblings)
    in_format_1: Callable[[], JobRecord] | None = None  # Gives `record` as format 1 had it, if that may differ.

    def inspect(self) -> JobRecord | None:
        """The record to resume, or None to begin afresh. Refuses what may not be replaced; writes nothing."""
        if self.group:  # It answers for all its arrays.
            self.group.inspect()
            return self.compare().record
        self.store.require_writable()
        record, problem = self.compare()
        if problem:
            replacement = self._survey()
            if not self.overwrite:
                raise in_the_way(problem, replacement)
            require_no_link([source["path"] for source in self.record.sources.values()], self.store)
        return record

    def _survey(self) -> Replacement:
        """What this array would replace. Refuses whatever `--overwrite` may not delete."""
        require_known_format(self.store)
        require_unrelated(self.sources, self.store)
        replacement = survey(self.store, listed_arrays(self.store))
        if replacement.kept:
            raise cannot_keep(self.store, replacement.kept[0], "the new output is a bare array, with no place for it")
        return replacement

    def replacement(self) -> Replacement:
        """The full paths of what a run would delete, and of the added arrays that it would keep. Writes nothing."""
        if self.group:  # Its first array answers for all.
            store, found = self.group.store, self.group.inspect() if self.group.is_first(self.store) else None
        else:
            store, found = self.store, self._survey() if self.compare().problem else None
        deleted, kept = found or ([], [])
        return Replacement([store.path(path) for path in deleted], [store.path(path) for path in kept])

    @property
    def can_restart(self) -> bool:
        """Whether new code makes this array start afresh by itself, once its job has been recognised.

        A command that asks to keep the finished chunks never loses them, even if its consent is used up.
        """
        return self.overwrite and self._stands_alone and not self.accepted.mentions("new-code")

    @property
    def _stands_alone(self) -> bool:
        return self.group is None or self.group.size == 1

    def explain(self, changes: Sequence[Change], record: JobRecord) -> str:
        """The refusal of changes that have no consent."""
        restart = "--overwrite alone starts afresh." if self._stands_alone else "To start afresh, delete the output."
        return explain(self.store, changes, record, restart)

    def undisturbed(self) -> contextlib.AbstractContextManager[object]:
        """Keeps this run's other arrays from writing the group around this one meanwhile."""
        return self.group.lock if self.group else contextlib.nullcontext()

    def last_holder(self, interrupt: Callable[[], None]) -> Holder | None:
        """The run that held the array last, once that has ended. Raises HeldError while it lives."""
        with self.undisturbed():  # Writing a group takes an array's lease.
            return wait_for_vacancy(self.store, interrupt)

    def wanted(self, found: JobRecord) -> JobRecord:
        """This job's record, in the form in which it can be compared with one that was found."""
        return self.in_format_1() if self.in_format_1 and found.format_version == 1 else self.record

    def code_change(self, found: JobRecord) -> Change | None:
        """How the tasks of this job, and their files, differ from those that made the output."""
        return code_change(self.store, found, self.wanted(found), self.siblings)

    def compare(self, *, code: bool = True) -> Occupancy:
        """With `code`, new code makes another job, unless it has consent."""
        store = self.store
        try:
            found = read_record(store)
        except (NewerFormatError, UnreadableError):
            raise
        except RefusedError as error:
            return Occupancy(problem=str(error))
        if found is None:
            if not occupants(store):
                return Occupancy(problem=self._foreign_level())
            if ATTRIBUTE in (group_attributes(store, optional=True) or {}):
                return Occupancy(problem=f"{store} holds a different job, whose output is a group.")
            return Occupancy(problem=f"{store} already exists, and is not the output of a Tilewright job.")
        if changes := found.differences(self.wanted(found)) or self._tampering():
            return Occupancy(problem=f"{store} holds a different job: {'; '.join(changes[:6])}.")
        if code and (change := self.code_change(found)) and not self.accepted.covers(change, found):
            if self.accepted.mentions("new-code"):
                raise RefusedError(explain(store, [change], found))
            return Occupancy(problem=explain(store, [change], found))
        return Occupancy(problem=problem) if (problem := self._foreign_level()) else Occupancy(found)

    def _foreign_level(self) -> str | None:
        for name, level in self.levels.items():
            place = self.store.child(BESIDE + name)
            if present := self._present(BESIDE + name):
                is_foreign = not (ATTRIBUTE in present.attributes and present.layout.reads_like(level.layout))
            else:  # A group, or an array of text or dates.
                is_foreign = bool(sound_document(place, ".zgroup")) or any(
                    "zarr_format" in sound_document(place, key) for key in ARRAY_FILES
                )
            if is_foreign or has_record(place):
                return f"{place} is an array that this job did not write."
        return None

    def _tampering(self) -> list[str]:
        present = self._present()
        if present is None or present.layout.reads_like(self.metadata.layout) or self.store.get(INTENT):
            return []
        return ["its Zarr metadata was changed by another program"]

    def _present(self, folder: str = "") -> Metadata | None:
        """The stored metadata of the array or one of its levels, with its true fill value."""
        stored, planned = self._stored(folder), self._arrays[folder]
        return stored and with_true_fill(stored, planned.layout, planned)

    def _stored(self, folder: str) -> Metadata | None:
        return if_sound(lambda: read_metadata(self.store.child(folder)))

    @property
    def _arrays(self) -> dict[str, Metadata]:
        """The array and its levels, by their folders."""
        return {"": self.metadata} | {BESIDE + name: level for name, level in self.levels.items()}

    def prepare(self, interrupt: Callable[[], None]) -> None:
        """Before the array's lease: writes the group around it, or sees that no run is in a group that it replaces."""
        if self.group:
            self.group.prepare(interrupt)
        elif self.overwrite:
            for path in listed_arrays(self.store) or ():
                require_vacant(self.store.child(path), interrupt)

    def open(self, staging: Staging, *, afresh: bool = False) -> JobRecord:
        """Makes the folder this job's, under its lease. A rerun finishes whatever a crash interrupted.

        With `afresh`, what this job has stored is deleted too.
        """
        if self.group:
            self.group.require_unchanged()
        # A group has replaced all that it may, so whatever is here now came later.
        record = replace(self, group=None, overwrite=False).inspect() if self.group else self.inspect()
        if record is None or afresh:
            record = self.record
            staging.put(INTENT, record.encode())
        if self.store.get(INTENT):
            if record.format_version < FORMAT_VERSION:  # It has stored nothing yet, so there is nothing to migrate.
                record = replace(self.record, job_id=record.job_id)
            self._clear(staging)
            staging.put(JOB, record.encode())
            staging.remove(INTENT)
            staging.sync([INTENT])
        present = self._present()
        if present is None or ATTRIBUTE not in present.attributes:
            self.mark(staging, record, complete=False)
        return record

    def _clear(self, staging: Staging) -> None:
        inner = listed_arrays(self.store) or []
        consolidated.withdraw(staging, [self.store, *map(self.store.child, inner)])
        # First what makes it an array: no reader may meet one with chunks missing, or without its attributes.
        keys = [consolidated.ZARR2_LISTING, *(f"{path}/{name}" for path in inner for name in ARRAY_FILES)]
        for key in [*keys, *ARRAY_FILES]:
            staging.remove(key)
        staging.sync([*keys, *METADATA_FILES])
        staging.clear("", keep=[CHECKPOINT])
        clear_checkpoint(staging, INTENT)

    def mark(self, staging: Staging, record: JobRecord, *, complete: bool) -> None:
        """Sets the state in each array's attributes, and the fill value that goes with it.

        This array says "complete" only while its levels do, and consolidated metadata only while the array does.
        """
        incomplete = {"state": "incomplete", "job_id": record.job_id}
        # The run's name changes the ETag, on which an older run's "complete" may still be waiting.
        incomplete["run"] = staging.name
        mark = {"state": "complete", "job_id": record.job_id} if complete else incomplete
        changes = {folder: marked for folder in self._arrays if (marked := self._marked(folder, mark))}
        # The true fill value is listed ahead too, so that a listing left by a crash gives a complete array's values.
        ahead = {
            self.store.child(folder): documents(replace(each, attributes=each.attributes | {ATTRIBUTE: incomplete}))
            for folder, each in changes.items()
        }
        if ahead:
            consolidated.announce(staging, ahead)
        writes = [
            (posixpath.join(folder, key), data)
            for folder in changes
            for key, data in documents(changes[folder]).items()
        ]
        # Zarr 2 has the state and the fill value in two files. In this order, "complete" always has the true fill.
        for key, data in reversed(writes) if complete else writes:
            staging.put(key, data)
        consolidated.refresh(staging)

    def _marked(self, folder: str, mark: dict[str, str]) -> Metadata | None:
        """The metadata to write for an array, or None if it has that already.

        Keeps whatever a user has added to the attributes. Where the cells are follows the source.
        """
        metadata, stored = self._arrays[folder], self._stored(folder)
        layout = metadata.layout if mark["state"] == "complete" else with_missing_fill(metadata).layout
        base, ours = metadata, {**placing(metadata), ATTRIBUTE: mark}
        if stored and with_true_fill(stored, metadata.layout, metadata).layout.reads_like(metadata.layout):
            if ours.items() <= stored.attributes.items() and stored.layout.fill == layout.fill:
                return None
            found = stored.attributes.get(ATTRIBUTE)
            if not isinstance(found, dict) or found.get("job_id") == mark["job_id"]:  # Else another job wrote it late.
                base = stored
        return Metadata(layout, base.names or metadata.names, base.attributes | ours)
