"""Claims a folder as a job's output, and keeps its metadata true."""

import contextlib
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.core.errors import NewerFormatError, RefusedError, UnreadableError, none_if_invalid
from tilewright.core.grid import Mask, Shape, fits_within
from tilewright.storage.arrays.documents import group_attributes, read_document_or_empty
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.checkpoint.code_changes import RunOutputs, code_change
from tilewright.storage.checkpoint.consent import AcceptOption, DetectedChange, format_refusal
from tilewright.storage.checkpoint.growth import GrownLedger, carry_over
from tilewright.storage.checkpoint.lease import LEASES, Holder, fence_last_holder, wait_for_vacancy
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.marks import INTENT, JOB, has_record, listed_arrays, read_record
from tilewright.storage.checkpoint.record import FORMAT_VERSION, JobRecord
from tilewright.storage.checkpoint.regions import REGION
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, spatial_attributes
from tilewright.storage.conventions.images.label_image import LABEL_IMAGE
from tilewright.storage.outputs import consolidated, label_listing
from tilewright.storage.outputs.enclosing_group import EnclosingGroup
from tilewright.storage.outputs.overwriting.overwrite_guard import (
    Replacement,
    cannot_keep_error,
    needs_overwrite_error,
    occupants,
    plan_replacement,
)
from tilewright.storage.outputs.overwriting.provenance import require_no_link, require_unrelated
from tilewright.storage.outputs.unfinished_fill import with_missing_fill, with_true_fill
from tilewright.storage.stores.staging import CHECKPOINT, MEETING_PLACE, STAGING, Staging
from tilewright.storage.stores.store import ARRAY_FILES, METADATA_FILES, SIBLING_PREFIX, Store

_MAX_LISTED = 6  # Differences that one message spells out.


def require_known_format(store: Store) -> None:
    """Refuses the group of a newer Tilewright. It has no version of its own, but its first array does."""
    if listed := listed_arrays(store):
        has_record(store.child(listed[0]))  # Reading a newer record raises NewerFormatError.


def clear_checkpoint(staging: Staging, intent: str) -> None:
    """Empties a checkpoint, but for the running leases and the file `intent`, from which a rerun would finish."""
    staging.clear(CHECKPOINT, keep=[posixpath.basename(key) for key in (LEASES, STAGING, MEETING_PLACE, intent)])


def _has_zarr_metadata(store: Store) -> bool:
    """Whether a folder is a group or an array of any kind, even one that Tilewright cannot read."""
    if read_document_or_empty(store, ".zgroup"):
        return True
    return any("zarr_format" in read_document_or_empty(store, key) for key in ARRAY_FILES)


def _is_like(stored: Layout, planned: Layout, grows: bool) -> bool:
    """Whether an array's chunks read as a job has planned. If it `grows`, it may be shorter as yet."""
    if grows and fits_within(stored.shape, planned.shape):
        stored = replace(stored, shape=planned.shape)
    return stored.reads_like(planned)


class Occupancy(NamedTuple):
    """What a folder holds, as far as one job is concerned. With neither field set, it is free."""

    record: JobRecord | None = None  # The stored record, if the folder is this job's.
    problem: str | None = None  # What is in the way, in words.


@dataclass(frozen=True)
class Output:
    """The array that one job writes, and the rules for claiming its folder.

    A run calls `inspect` and `prepare`, takes the lease, calls `open`, and then calls `mark` as the state changes.
    """

    store: Store
    metadata: Metadata  # As planned, with the true fill value.
    record: JobRecord  # As planned. A job that resumes has the stored record, with another id.
    overwrite: bool
    group: EnclosingGroup | None = None  # The group that the job writes around this array, if any.
    levels: Mapping[str, Metadata] = field(default_factory=dict)  # The pyramid levels beside this array, by name.
    sources: Sequence[Store] = ()  # All that the job reads.
    accepted: AcceptOption = field(default_factory=AcceptOption)
    run_outputs: RunOutputs = field(default_factory=RunOutputs)
    in_format_1: Callable[[], JobRecord] | None = None  # Gives `record` as format 1 had it, if that may differ.
    # For a stored record whose sources have grown since, and a stage's number: the stored objects that this affects.
    outdated: Callable[[JobRecord, int], Mask] | None = None

    def inspect(self) -> JobRecord | None:
        """Returns the record to resume, or None to begin afresh. Refuses what may not be replaced; writes nothing."""
        if self.group:  # The group inspects all its arrays together.
            self.group.inspect()
            return self.compare().record
        self.store.require_writable()
        record, problem = self.compare()
        if problem:
            replacement = self._plan_replacement()
            if not self.overwrite:
                raise needs_overwrite_error(problem, replacement)
            require_no_link([source["path"] for source in self.record.sources.values()], self.store)
        return record

    def _plan_replacement(self) -> Replacement:
        """What this array would replace. Refuses whatever `--overwrite` may not delete."""
        require_known_format(self.store)
        require_unrelated(self.sources, self.store)
        replacement = plan_replacement(self.store, listed_arrays(self.store))
        if replacement.kept:
            raise cannot_keep_error(
                self.store, replacement.kept[0], "the new output is a bare array, with no place for it"
            )
        return replacement

    def replacement(self) -> Replacement:
        """The full paths of what a run would delete, and of the added arrays that it would keep. Writes nothing."""
        if self.group:  # Only its first array reports, for the whole group.
            store = self.group.store
            replacement = self.group.inspect() if self.group.is_first(self.store) else None
        else:
            store = self.store
            replacement = self._plan_replacement() if self.compare().problem else None
        if replacement is None:
            return Replacement([], [])
        deleted, kept = replacement
        return Replacement([store.path(path) for path in deleted], [store.path(path) for path in kept])

    @property
    def can_restart(self) -> bool:
        """Whether new code makes this array start afresh by itself, once its job has been recognised.

        A command that asks to keep the finished chunks never loses them, even if its consent is used up.
        """
        return self.overwrite and self._stands_alone and not self.accepted.mentions("new-code")

    @property
    def _stands_alone(self) -> bool:
        """Whether this is the only array of its output, pyramid levels aside."""
        return self.group is None or self.group.size == 1

    def explain(self, changes: Sequence[DetectedChange], record: JobRecord) -> str:
        """The message that refuses changes with no consent."""
        advice = "--overwrite alone starts afresh." if self._stands_alone else "To start afresh, delete the output."
        return format_refusal(self.store, changes, record, advice)

    def group_lock(self) -> contextlib.AbstractContextManager[object]:
        """A context in which this run's other arrays cannot write the group around this one."""
        return self.group.lock if self.group else contextlib.nullcontext()

    def wait_for_last_holder(self, interrupt: Callable[[], None]) -> Holder | None:
        """Returns the run that held the array last, once that has ended. Raises HeldError if it is live."""
        with self.group_lock():  # Writing a group takes an array's lease.
            return wait_for_vacancy(self.store, interrupt)

    def comparable_record(self, stored: JobRecord) -> JobRecord:
        """This job's record, in the form in which it can be compared with a stored one."""
        if self.in_format_1 and stored.format_version == 1:
            return self.in_format_1()
        return self.record

    def code_change(self, stored: JobRecord) -> DetectedChange | None:
        """How the tasks of this job, and their files, differ from those that made the output."""
        return code_change(self.store, stored, self.comparable_record(stored), self.run_outputs)

    def compare(self, *, code: bool = True) -> Occupancy:
        """Finds whether the folder is free, is this job's, or holds something else. Writes nothing.

        With `code`, new code makes it another job's, unless that has consent.
        """
        store = self.store
        try:
            stored = read_record(store)
        except (NewerFormatError, UnreadableError):
            raise
        except RefusedError as error:  # The record is damaged.
            return Occupancy(problem=str(error))
        if stored is None:
            if not occupants(store):
                return Occupancy(problem=self._level_problem())
            if TILEWRIGHT_ATTRIBUTE in (group_attributes(store, optional=True) or {}):
                return Occupancy(problem=f"{store} holds a different job, whose output is a group.")
            return Occupancy(problem=f"{store} already exists, and is not the output of a Tilewright job.")
        differences = stored.differences(self.comparable_record(stored))
        grows = stored.has_grown_to(self.record)
        if not differences and self._layout_was_changed(grows=grows):
            differences = ["its Zarr metadata was changed by another program"]
        if differences:
            text = f"{store} holds a different job: {'; '.join(differences[:_MAX_LISTED])}."
            if len(differences) == 1 and differences[0].startswith(f"{REGION} was"):
                text += " A region may only be widened: to continue that job, leave --region out."
            return Occupancy(problem=text)

        change = self.code_change(stored) if code else None
        if change and not self.accepted.covers(change, stored):
            refusal = format_refusal(store, [change], stored)
            if self.accepted.mentions("new-code"):  # It asks to keep the chunks, so not even --overwrite may go on.
                raise RefusedError(refusal)
            return Occupancy(problem=refusal)

        if problem := self._level_problem(grows=grows):
            return Occupancy(problem=problem)
        return Occupancy(record=stored)

    def is_to_be_widened(self) -> bool:
        """Whether the folder is this job's, but has a smaller region as yet."""
        stored = self.compare().record if REGION in self.record.identity else None
        return stored is not None and stored.widens_to(self.record)

    def _level_problem(self, *, grows: bool = False) -> str | None:
        """The problem, in words, if something that this job did not write is where a pyramid level would go."""
        for name, level in self.levels.items():
            store = self.store.child(SIBLING_PREFIX + name)
            if stored := self._stored_with_true_fill(SIBLING_PREFIX + name):
                is_own = TILEWRIGHT_ATTRIBUTE in stored.attributes and _is_like(stored.layout, level.layout, grows)
                is_foreign = not is_own
            else:  # It may still be a group, or an array of text or dates.
                is_foreign = _has_zarr_metadata(store)
            if is_foreign or has_record(store):
                return f"{store} is an array that this job did not write."
        return None

    def _layout_was_changed(self, *, grows: bool) -> bool:
        """Whether another program has changed the array's Zarr metadata, so that its chunks read differently."""
        stored = self._stored_with_true_fill()
        if stored is None or _is_like(stored.layout, self.metadata.layout, grows):
            return False
        return not self.store.get(INTENT)  # With an intent, it is the metadata of what this job is replacing.

    def _stored_with_true_fill(self, folder: str = "") -> Metadata | None:
        """The stored metadata of the array or one of its levels, with its true fill value."""
        stored = self._stored_metadata(folder)
        planned = self._planned[folder]
        return with_true_fill(stored, planned.layout, planned) if stored else None

    def _stored_metadata(self, folder: str) -> Metadata | None:
        """The metadata of the array or one of its levels just as it is stored. None if it is absent or damaged."""
        return none_if_invalid(lambda: read_metadata(self.store.child(folder)))

    @property
    def _planned(self) -> dict[str, Metadata]:
        """The planned metadata of the array and its levels, by their folders."""
        return {"": self.metadata} | {SIBLING_PREFIX + name: level for name, level in self.levels.items()}

    def prepare(self, interrupt: Callable[[], None]) -> None:
        """Does what must come before the array's lease.

        It writes the group around the array, or makes sure that no run is writing in a group that the array replaces.
        """
        if self.group:
            self.group.prepare(interrupt)
        elif self.overwrite:
            for path in listed_arrays(self.store) or ():
                fence_last_holder(self.store.child(path), interrupt)

    def open(self, staging: Staging, *, afresh: bool = False) -> JobRecord:
        """Makes the folder this job's, under its lease. A rerun finishes whatever a crash interrupted.

        With `afresh`, what this job has stored is deleted too.
        """
        if self.group:
            self.group.require_unchanged()
            # The group has replaced all that it may, so whatever is here now came later.
            record = replace(self, group=None, overwrite=False).inspect()
        else:
            record = self.inspect()
        if record is None or afresh:
            record = self.record
            staging.put(INTENT, record.encode())
        if self.store.get(INTENT):  # This run's, or that of one which was interrupted.
            if record.format_version < FORMAT_VERSION:  # It has stored nothing yet, so there is nothing to migrate.
                record = replace(self.record, job_id=record.job_id)
            self._clear(staging)
            staging.put(JOB, record.encode())
            staging.remove(INTENT)
            staging.sync([INTENT])
        if record.has_grown_to(self.record):
            self.mark(staging, record, complete=False)  # With the new shape.
            views = [self._grown_ledger(record, number) for number in range(len(self.record.stages))]
            record = carry_over(staging, record, self.record, views)
        stored = self._stored_with_true_fill()
        # With a wider region it is incomplete, and must say so before its record has that region.
        if stored is None or TILEWRIGHT_ATTRIBUTE not in stored.attributes or record.widens_to(self.record):
            self.mark(staging, record, complete=False)
        return record

    def ledger(self, record: JobRecord, number: int, grid: Shape) -> Ledger:
        """The ledger of one of this job's stages, which has this grid, under a record that may predate a growth."""
        if record.has_grown_to(self.record):
            return self._grown_ledger(record, number)
        return Ledger(self.store, record.job_id, number, grid)

    def _grown_ledger(self, stored: JobRecord, number: int) -> GrownLedger:
        assert self.outdated
        return GrownLedger.of(self.store, stored, self.record, number, self.outdated(stored, number))

    def _clear(self, staging: Staging) -> None:
        """Deletes all that the folder holds, but for this run's lease and intent."""
        inner_arrays = listed_arrays(self.store) or []  # If the folder holds a job's group.
        consolidated.mark_incomplete(staging, [self.store, *map(self.store.child, inner_arrays)])
        # First what makes it an array: no reader may meet one with chunks missing, or without its attributes.
        keys = [consolidated.ZARR2_LISTING, *(f"{path}/{name}" for path in inner_arrays for name in ARRAY_FILES)]
        for key in [*keys, *ARRAY_FILES]:
            staging.remove(key)
        staging.sync([*keys, *METADATA_FILES])
        staging.clear("", keep=[CHECKPOINT])
        clear_checkpoint(staging, INTENT)

    def mark(self, staging: Staging, record: JobRecord, *, complete: bool) -> None:
        """Sets the state in each array's attributes, and the fill value that goes with it.

        This array says "complete" only while its levels do, and consolidated metadata only while the array does.
        An image lists its labels only then too.
        """
        # The run's name changes the ETag, on which an older run's "complete" may still be waiting.
        incomplete = {"state": "incomplete", "job_id": record.job_id, "run": staging.name}
        mark = {"state": "complete", "job_id": record.job_id} if complete else incomplete
        to_write: dict[str, Metadata] = {}  # By folder, with this array before its levels.
        for folder in self._planned:
            if metadata := self._metadata_with_mark(folder, mark):
                to_write[folder] = metadata

        is_label_image = LABEL_IMAGE in record.identity
        if is_label_image and to_write and not complete:
            label_listing.update(staging, withdraw=True)

        # Consolidated metadata comes first, and still says "incomplete". It gets the true fill value this early too,
        # so that a listing left by a crash gives a complete array's values.
        announced = {}
        for folder, metadata in to_write.items():
            as_incomplete = replace(metadata, attributes=metadata.attributes | {TILEWRIGHT_ATTRIBUTE: incomplete})
            announced[self.store.child(folder)] = encode_metadata(as_incomplete)
        if announced:
            consolidated.announce(staging, announced)

        writes = [
            (posixpath.join(folder, key), data)
            for folder, metadata in to_write.items()
            for key, data in encode_metadata(metadata).items()
        ]
        # Zarr 2 has the state and the fill value in two files. In this order, "complete" always has the true fill.
        if complete:
            writes.reverse()
        for key, data in writes:
            staging.put(key, data)
        consolidated.refresh(staging)
        if is_label_image and (to_write or complete):
            label_listing.update(staging)

    def _metadata_with_mark(self, folder: str, mark: dict[str, str]) -> Metadata | None:
        """The metadata that gives the array or one of its levels this mark, or None if it has that already.

        Whatever a user has added to the attributes stays. Those that place the data in space follow the source.
        """
        planned = self._planned[folder]
        stored = self._stored_metadata(folder)
        layout = planned.layout if mark["state"] == "complete" else with_missing_fill(planned).layout
        own_attributes = {**spatial_attributes(planned), TILEWRIGHT_ATTRIBUTE: mark}
        base = planned
        if stored and _is_like(with_true_fill(stored, planned.layout, planned).layout, planned.layout, grows=True):
            has_own_attributes = own_attributes.items() <= stored.attributes.items()
            if has_own_attributes and (stored.layout.fill, stored.layout.shape) == (layout.fill, layout.shape):
                return None
            stored_mark = stored.attributes.get(TILEWRIGHT_ATTRIBUTE)
            # A write by the job that this one replaced can arrive late.
            is_other_jobs = isinstance(stored_mark, dict) and stored_mark.get("job_id") != mark["job_id"]
            if not is_other_jobs:
                base = stored
        return Metadata(layout, base.names or planned.names, base.attributes | own_attributes)
