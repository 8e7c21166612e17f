"""Looks at what has happened to a job since its last run, and refuses what has no consent."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xxhash

from tilewright.cluster.engine.auditor import Auditor, StageAudit
from tilewright.cluster.engine.missing_sources import MissingSources
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import InterruptCheck
from tilewright.core.errors import RefusedError
from tilewright.storage.checkpoint.audit import Audit
from tilewright.storage.checkpoint.code_changes import dependency_change
from tilewright.storage.checkpoint.consent import DetectedChange, change_digest, with_consents_applied
from tilewright.storage.checkpoint.dependencies import Dependencies, DependencyNotes
from tilewright.storage.checkpoint.ledger import rewriting_notes
from tilewright.storage.checkpoint.marks import INTENT, JOB, is_marked_complete
from tilewright.storage.checkpoint.partials import PARTIALS
from tilewright.storage.checkpoint.record import FORMAT_VERSION, JobRecord
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.compute.job import Job
from tilewright.tasks.usercode.code_survey import library_versions
from tilewright.tasks.usercode.packed_task import code_uses_of


class Review:
    """The changes since a job's last run, with the audits that found them. Making one refuses those without consent.

    It writes nothing, so a refusal leaves the output as it was. `apply` then acts on the consents.
    """

    resumes: bool  # Whether the output holds work of this job to go on from.
    afresh: bool  # The output is this job's, but --overwrite is to replace it.
    changes: list[DetectedChange]  # All of them have consent.
    auditor: Auditor
    audits: dict[int, StageAudit]  # By stage. The run uses each once, and drops those that may be out of date.
    missing_sources: MissingSources

    def __init__(self, job: Job, stored_record: JobRecord | None, pool: Pool, interrupt: InterruptCheck) -> None:
        """`stored_record` is the record of this job in the output, if it has one."""
        self._job = job
        self._interrupt = interrupt
        output = job.output
        if stored_record is None and job.replaces:  # Its edits and vanished sources need consent, as below.
            Review(job.replaces, None, pool, interrupt)
        with output.group_lock():
            # --overwrite is about to replace this job's output because its code has changed. Edits of that output, and
            # chunks whose source is gone, could not be made again, so they need consent even then.
            if stored_record is None and (replaced := output.compare(code=False).record):
                self._find_changes(replaced, is_stored=True)
                self._require_consent()
        self._find_changes(stored_record or output.record, is_stored=stored_record is not None)
        record = self.auditor.record
        self.afresh = False
        self._code_change = output.code_change(record) if stored_record else None
        if self._code_change:
            self.changes.append(self._code_change)
        if library_change := self._library_change(record, pool):
            self.afresh = output.can_restart and not output.accepted.covers(library_change, record)
            if not self.afresh:
                self.changes.append(library_change)
        self._require_consent()

    def _find_changes(self, record: JobRecord, *, is_stored: bool) -> None:
        """Audits the job of a record, and finds what is absent of its sources and what was edited of its result."""
        job = self._job
        output = job.output
        self.resumes = is_stored and not output.store.get(INTENT)
        if self.resumes and is_marked_complete(output.store, record):  # Format 1 did not note it.
            record = replace(record, completed=True)
        self.auditor = Auditor(job, record, self._interrupt)
        self.audits = {}
        if self.resumes:
            self.audits = {number: self.auditor.audit(number) for number in range(len(job.stages))}
        audits = {number: audited.audit for number, audited in self.audits.items()}
        self.missing_sources = MissingSources(job, self.auditor)
        self.missing_sources.add_expected(list(audits.values()))
        copied = output.group.vanished_chunks() if output.group and self.resumes else []
        changes = [self.missing_sources.change(copied=copied), edit_change(job, audits)]
        if job.file and self.resumes:
            changes.append(job.file.edit())
        self.changes = [change for change in changes if change]

    def _require_consent(self) -> None:
        """Refuses the run if --accept does not cover every change."""
        output = self._job.output
        record = self.auditor.record
        if refused := [change for change in self.changes if not output.accepted.covers(change, record)]:
            raise RefusedError(output.explain(refused, record))

    @property
    def tasks_are_untried(self) -> bool:
        """Whether the tasks have yet to store anything in their present form."""
        begun = any(audited.audit.recorded.any() for audited in self.audits.values())
        begun = begun or (self.resumes and bool(self._job.output.store.names(PARTIALS)))
        return not begun or self.afresh or (self._code_change is not None and not self._is_finished)

    @property
    def _is_finished(self) -> bool:
        """Whether nothing is left to compute, unless a source turns out to have other content."""
        audits = [audited.audit for audited in self.audits.values()]
        return bool(audits) and all(_left_to_compute(audit) == 0 for audit in audits)

    def _library_change(self, record: JobRecord, pool: Pool) -> DetectedChange | None:
        """The change in the versions of the libraries that the tasks use, as this machine has them.

        Workers on other machines have libraries of their own, and compare those themselves.
        """
        names = {name for uses in code_uses_of(self._job.stages) for name in uses.libraries_on(gpu=pool.gpu)}
        if not (names and pool.local_workers) or self._is_finished:
            return None
        output = self._job.output
        noted = DependencyNotes(output.store, record.job_id).read()
        if output.group:  # Its arrays are one result.
            noted.update(output.group.dependencies())
        versions = library_versions(name for name in names if noted.has_library(name))
        dependencies = Dependencies({name: {version, *noted.values[name]} for name, version in versions.items()})
        conflicts = dependencies.conflicts(record)
        return dependency_change(conflicts) if conflicts else None

    def apply(self, staging: Staging, opened: JobRecord) -> JobRecord:
        """Migrates the record, notes the consents in it, and acts on them. Returns the record as it is now stored.

        A rerun finishes what a kill interrupts.
        """
        output = self._job.output
        record = replace(opened, completed=self.auditor.record.completed, earlier_meaning=output.record.earlier_meaning)
        if record.format_version < FORMAT_VERSION:
            # The old identity covered these files, and the new one will not.
            named_files = Dependencies()
            named_files.add_file_checksums(output.comparable_record(record).named_files)
            if named_files.values:
                DependencyNotes(output.store, record.job_id).publish(staging, named_files)
        is_wider = record.widens_to(output.record)
        if record.format_version < FORMAT_VERSION or is_wider or record.code_differences(output.record):
            record = replace(record, identity=output.record.identity, named_files=output.record.named_files)
        record = replace(output.accepted.with_pending_consents(self.changes, record), format_version=FORMAT_VERSION)
        kinds = {change.kind for change in self.changes}
        if "new-code" in kinds:
            staging.remove_folder(PARTIALS)  # The old code's states would make chunks that neither version gives.
        if record != opened:
            staging.put(JOB, record.encode())

        # The consents are stored as pending before they are acted on, and as used up only afterwards.
        if "missing-source" in kinds:
            self.missing_sources.accept()
        self.missing_sources.save(staging)
        for number, (audit, _) in self.audits.items():
            if audit.edited.any():
                self.auditor.ledger(number).publish(staging, rewriting_notes(np.flatnonzero(audit.edited)))
        if self._job.file and "lost-edits" in kinds:
            self._job.file.give_up_edit(staging)
        final_record = with_consents_applied(record, "missing-source", "lost-edits")
        if final_record != record:
            staging.put(JOB, final_record.encode())
        if "lost-edits" in kinds or opened.format_version < FORMAT_VERSION:
            self.audits.clear()
        self.auditor.record = final_record
        return final_record


def _left_to_compute(audit: Audit) -> int:
    """How many stored objects are neither done, nor to be removed, nor waiting to be compared by content."""
    return len(audit.done) - int((audit.done | audit.unwanted).sum()) - len(audit.suspects)


def edit_change(job: Job, audits: Mapping[int, Audit]) -> DetectedChange | None:
    """The change to consent to, if another program has edited chunks of these stages."""
    descriptions = []
    digests = []
    for number, audit in audits.items():
        if audit.edited.any():
            target = job.stages[number].target
            numbers = np.flatnonzero(audit.edited)
            verb = "rewritten" if audit.stored[numbers].all() else "rewritten or erased"
            what = f"{len(numbers):,} of the {target.layout.noun}s ({target.example_keys(numbers)})"
            descriptions.append(f"another program has {verb} {what}")
            digests.append((number, xxhash.xxh3_128_hexdigest(audit.edited_versions.tobytes())))
    if not descriptions:
        return None
    return DetectedChange("lost-edits", "; ".join(descriptions), "Going on would undo that.", change_digest(digests))
