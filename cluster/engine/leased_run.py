"""A run's hold on its output: the lease, the job's record, and the consents given in it."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.cluster.engine.review import Review
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.status_reporter import StatusReporter
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import PAUSE_REASON, SuspendControl
from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.code_changes import dependency_change
from tilewright.storage.checkpoint.consent import DetectedChange, with_consents_applied
from tilewright.storage.checkpoint.dependencies import WRITTEN, Dependencies, DependencyNotes
from tilewright.storage.checkpoint.lease import Holder, Lease
from tilewright.storage.checkpoint.marks import JOB
from tilewright.storage.checkpoint.partials import PARTIALS
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.tasks.compute.job import Job

log = job_logger(__name__)


class RestartJob(Exception):
    """A worker has found new code under --overwrite, so the finished chunks must go."""


class LeasedRun:
    """A run that holds its output's lease. It keeps the job's record, and notices a pause or a takeover."""

    def __init__(
        self, job: Job, lease: Lease, review: Review, pool: Pool, control: SuspendControl, stats: RunStats
    ) -> None:
        self.lease = lease
        self.review = review  # `open_output` replaces it if the output has changed since.
        self.stats = stats
        self.reporter = StatusReporter(lease, stats)
        self._job = job
        self._pool = pool
        self._control = control

    @property
    def record(self) -> JobRecord:
        """The job's record, as it is stored now."""
        return self.review.auditor.record

    @property
    def _has_computed(self) -> bool:
        return self.stats.totals["tiles"] > 0

    def open_output(self, last_holder: Holder | None, *, afresh: bool = False) -> None:
        """Makes the output this job's, and acts on the consents. The review was made after `last_holder` ended."""
        staging = self.lease.staging
        opened = self._job.output.open(staging, afresh=afresh or self.review.afresh)
        is_other_job = opened.job_id != self.record.job_id
        another_run_intervened = self.review.resumes and self.lease.previous != last_holder
        if is_other_job or another_run_intervened or self.record.has_grown_to(opened):
            self.review = Review(self._job, opened, self._pool, self.housekeep_and_check)
        self.review.auditor.interrupt = self.housekeep_and_check
        self.reporter.start_history(opened.job_id)
        self._use_record(self.review.apply(staging, opened))
        if not (last_holder and last_holder.released):  # Its workers may have gone on until the lease fenced them.
            self.review.audits.clear()
        self.stats.absent_objects, self.stats.source_objects = self.review.missing_sources.count()

    def release(self, state: str) -> None:
        """Leaves the run's final status in the lease file, and releases the lease."""
        try:
            self.reporter.report_final()
        finally:
            self.lease.release(state)
        if self.lease.pause_requested:  # The run may have more arrays to do.
            self._control.suspend(PAUSE_REASON)

    def save_record(self, record: JobRecord) -> None:
        """Makes this the job's record, and stores it if it differs."""
        if record != self.record:
            self.lease.staging.put(JOB, record.encode())
        self._use_record(record)

    def _use_record(self, record: JobRecord) -> None:
        """Adopts a record that is already stored."""
        self.review.auditor.record = record
        self.stats.code_changes = record.code_changes
        self.stats.earlier_meaning = record.earlier_meaning

    def ignore_ctimes(self, reason: str) -> None:
        """Records, for later runs too, that a new ctime is no sign of a changed source."""
        log.warning(f"The source's ctimes no longer count for this job, as {reason}.")
        self.save_record(replace(self.record, ignores_ctime=True))

    def accept_dependencies(self, conflicts: Mapping[str, list[str]]) -> None:
        """Records the consent to changed dependencies that only a worker could see. Raises if there is none."""
        output = self._job.output
        record = self.record
        # A file that the run's own tasks write is no dependency.
        if written_by_tasks := output.run_outputs.written_dependencies(afresh=True).intersection(conflicts):
            written = Dependencies({name: {WRITTEN} for name in written_by_tasks})
            DependencyNotes(output.store, record.job_id).publish(self.lease.staging, written)
        conflicts = {name: values for name, values in conflicts.items() if name not in written_by_tasks}
        if not conflicts:
            return
        change = dependency_change(conflicts)
        # Until the first tile is computed, a consent to new code also covers what workers find as they set up.
        consent_is_pending = any(consent.kind == "new-code" and consent.pending for consent in record.consents)
        if not (consent_is_pending or output.accepted.covers(change, record)):
            is_resumed = record.job_id != output.record.job_id  # A job that this run began has its planned id.
            if output.can_restart and is_resumed and not self._has_computed:
                raise RestartJob
            raise self.refusal(change)
        self.lease.staging.remove_folder(PARTIALS)
        self.save_record(output.accepted.with_pending_consents([change], record))

    def refusal(self, change: DetectedChange) -> RefusedError | FailedError:
        """The error for a change without consent that came to light after the run began."""
        text = self._job.output.explain([change], self.record)
        return FailedError(f"The run has stopped. {text}") if self._has_computed else RefusedError(text)

    def housekeep(self) -> None:
        """Checks the lease, and brings the status and the consents up to date. It is cheap to call often.

        After a request to pause it asks the run to suspend, but does not raise.
        """
        self._check_lease()
        self.reporter.sample_history()
        if self._has_computed and any(consent.pending for consent in self.record.consents):
            # Whatever changes from now on is a later change.
            self.save_record(with_consents_applied(self.record, "new-code"))
        self.reporter.report_if_changed()

    def housekeep_and_check(self) -> None:
        """Does the housekeeping, and raises if the run must stop. Slow work, such as an audit, calls it often."""
        self.housekeep()
        self._control.check()

    def check_cancelled(self) -> None:
        """Raises if the run must stop. It writes nothing, so any thread may call it."""
        self._check_lease()
        self._control.check()

    def _check_lease(self) -> None:
        """Raises if another run has taken the output over, and passes on a request to pause."""
        if self.lease.lost:
            raise self.lease.lost
        if self.lease.pause_requested:
            self._control.suspend(PAUSE_REASON)
