"""The life cycle of a run: reviews the output, takes its lease, completes the job, and releases the lease.

How a run meets the rarer faults:

- A lost node or a silent worker costs its tiles no retry. A task that holds Python's lock for 20 s looks silent, so
  each such loss extends that limit by half.
- While a whole node is silent, new workers may not start until Ray gives it up, which takes about a minute.
- After a worker crashes, poisons its CUDA context or times out, its tiles are tried one at a time and decoded on the
  CPU. One that does it twice alone is set aside. With --inline, a hung tile's thread is left behind.
- A worker on which three tiles in a row raise, while another's do not, leaves retries to the others and rests for 5 s
  after each further failure.
- The run stops early if six far-apart tiles fail and none has succeeded, or if a task's set-up fails three times with
  no worker running. With --tile-timeout, a set-up that takes longer than both that and two minutes has failed.
- A tile is given to an idle worker too once it has taken over 5 s and three times the usual.
- A worker that does not see the driver's stores, sees another array there, or lacks credentials computes nothing, and
  says why. If no worker can start, the run stops.
- If the lease cannot be renewed for 20 s, the run stops with exit status 75, since another may take over.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from tilewright.cluster.engine.failures import storage_failure
from tilewright.cluster.engine.halo_check import HaloCheck
from tilewright.cluster.engine.leased_run import LeasedRun, RestartJob
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.review import Review
from tilewright.cluster.engine.run_stats import RunStats, StageStats
from tilewright.cluster.engine.settings import EngineSettings, tiling_for
from tilewright.cluster.engine.stage_loop import StageLoop
from tilewright.cluster.engine.streaming import end_stream
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import SuspendControl
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, UnreadableError
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.target import TEMPORARY
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.consent import with_consents_applied
from tilewright.storage.checkpoint.dependencies import DependencyNotes
from tilewright.storage.checkpoint.marks import is_unfinished
from tilewright.storage.checkpoint.partials import PARTIALS
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.stores.retry import UnsupportedStore
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Job
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.usercode.packed_task import code_uses_of
from tilewright.tasks.worker.source_comparison import find_unchanged_suspects


class Engine:
    """Runs one job on a pool. `stats` says what was done, however the run ends."""

    def __init__(
        self, job: Job, pool: Pool, settings: EngineSettings, control: SuspendControl, progress: Progress
    ) -> None:
        self._job = job
        self._pool = pool
        self._settings = settings
        self._control = control
        self._progress = progress
        self.stats = RunStats([StageStats(stage.name, stage.target.layout.total) for stage in job.stages])

    def run(self, status: RunStatus) -> None:
        """Runs the job, and returns only if the output is complete.

        `status` has what the caller knows of the run, such as its command line.
        """
        output = self._job.output
        interrupt = self._control.check

        # Nothing is written until the review and the halo check have passed.
        stored_record = output.inspect()
        packed_stages = [PackedStage.of(stage) for stage in self._job.stages]
        try:
            last_holder = output.wait_for_last_holder(interrupt)
            if stored_record is None:
                self._pool.prepare()
            review = self._review(stored_record, last_holder)
        except OSError as error:
            raise storage_failure(self._job, error) from error
        if self._settings.check or (self._settings.check is None and review.tasks_are_untried):
            self._check_halos(review, packed_stages[0])

        try:
            output.prepare(interrupt)  # Writes the group around the array, if any, under the group's own lease.
            held_lease = lease.Lease(output.store, status, interrupt, waited_for=last_holder)
        except OSError as error:
            if stored_record and self._is_already_complete(review):
                end_stream(self._job, stored_record, self._settings, self.stats, interrupt)
                return
            if output.store.remote or isinstance(error, UnsupportedStore):
                raise RefusedError(f"Cannot write to {output.store}: {error.strerror}.") from None
            raise storage_failure(self._job, error) from error
        run = LeasedRun(self._job, held_lease, review, self._pool, self._control, self.stats)
        self._run_and_release(run, packed_stages, last_holder)

    def _review(self, stored_record: JobRecord | None, last_holder: lease.Holder | None) -> Review:
        """Reviews the output. If that is refused while another run holds it, raises for that run instead."""
        output = self._job.output
        try:
            return Review(self._job, stored_record, self._pool, self._control.check)
        except RefusedError:
            # What the review saw may be the work of a run begun meanwhile.
            if lease.latest_holder(output.store) != last_holder:
                output.wait_for_last_holder(self._control.check)
            raise

    def _check_halos(self, review: Review, packed_stage: PackedStage) -> None:
        """Checks the halos of the user's tasks, as if all were in one pass."""
        stage = self._job.halo_check_stage or self._job.stages[0]
        if stage is not self._job.stages[0]:
            packed_stage = PackedStage.of(stage)
        listing = review.auditor.listing(stage.inputs[SOURCE])
        HaloCheck(self._pool, self._settings, self._control).run(stage, packed_stage, listing, self._job.output.store)

    def _is_already_complete(self, review: Review) -> bool:
        """Whether an output that cannot be written does not need to be. Suspects are compared in this process."""
        output = self._job.output
        with contextlib.suppress(OSError, RefusedError):
            if review.changes or not review.resumes or (output.group and not output.group.is_up_to_date()):
                return False
            for number, (audit, _) in review.audits.items():
                stage = self._job.stages[number]
                ledger = review.auditor.ledger(number)
                tiling = tiling_for(stage, self._settings, gpu=False)
                audit.done[find_unchanged_suspects(stage, tiling, ledger, audit.suspects, self._control.check)] = True
                self.stats.stages[number].update_from_audit(audit)
            marked_complete = not is_unfinished(read_metadata(output.store))
            return marked_complete and all(stage.done.all() for stage in self.stats.stages)
        return False

    def _run_and_release(
        self, run: LeasedRun, packed_stages: Sequence[PackedStage], last_holder: lease.Holder | None
    ) -> None:
        """Completes the job, and releases the lease with the state in which the run ended."""
        state = "failed"
        try:
            try:
                run.open_output(last_holder)
                self._complete_stages(run, packed_stages)
                self._finish_job(run)
            except OSError as error:
                raise storage_failure(self._job, error) from error
            except UnreadableError as error:
                raise FailedError(f"{error} Then run the same command again; finished chunks are kept.") from None
            state = "complete"
        except SuspendedError:
            state = "suspended"
            raise
        except BaseException as error:
            run.reporter.report_error(error)
            raise
        finally:
            run.release(state)

    def _complete_stages(self, run: LeasedRun, packed_stages: Sequence[PackedStage]) -> None:
        """Audits and computes until every stage is done. New code under --overwrite makes that start again, once."""
        loop = StageLoop(self._job, packed_stages, run, self._pool, self._settings, self._control, self._progress)
        try:
            loop.run_until_done()
            self._check_dependencies(run)
        except RestartJob:
            run.open_output(run.lease.previous, afresh=True)
            loop.run_until_done()
            self._check_dependencies(run)

    def _check_dependencies(self, run: LeasedRun) -> None:
        """Raises if workers saw different files or libraries, unless that has consent. Then compacts their notes."""
        if code_uses_of(self._job.stages):
            notes = DependencyNotes(self._job.output.store, run.record.job_id)
            if conflicts := notes.read().conflicts(run.record):  # Two workers saw two values at the same moment.
                run.accept_dependencies(conflicts)
            notes.compact(run.lease.staging)

    def _finish_job(self, run: LeasedRun) -> None:
        """Tidies the checkpoint, writes what follows the stages, and last of all marks the output complete."""
        job = self._job
        staging = run.lease.staging
        staging.remove_folder(PARTIALS)
        if any(stage.target.is_temporary for stage in job.stages):
            staging.remove_folder(TEMPORARY)
        if job.finish:
            job.finish(staging, run.housekeep_and_check)
        end_stream(job, run.record, self._settings, self.stats, run.check_cancelled)
        run.save_record(replace(with_consents_applied(run.record, "new-code"), completed=True))
        job.output.mark(staging, run.record, complete=True)
