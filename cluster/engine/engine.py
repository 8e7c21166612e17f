"""Runs a job to its end: claims the output, then audits and computes until an audit finds nothing to do."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.cluster.engine.auditor import StageAudit
from tilewright.cluster.engine.halo_check import HaloCheck
from tilewright.cluster.engine.history import History
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.review import Review, edit_change
from tilewright.cluster.engine.run_stats import RunStats, StageStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import StageRunner
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import Control, Interrupt
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, UnreadableError
from tilewright.core.grid import Mask
from tilewright.core.logs import job_logger
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.audit import Audit
from tilewright.storage.checkpoint.code_changes import dependency_change
from tilewright.storage.checkpoint.consent import Change, acted_on
from tilewright.storage.checkpoint.dependencies import WRITTEN, Dependencies, DependencyNotes
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.marks import JOB, is_unfinished
from tilewright.storage.checkpoint.partials import PARTIALS
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.stores.retry import unwritable
from tilewright.storage.stream.emit import Emitter, Stream
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.device import DEFAULT_MEMORY
from tilewright.tasks.compute.job import Job, Stage, sources_of
from tilewright.tasks.compute.tiling import Tiling, plan_tiling
from tilewright.tasks.usercode.packed_task import uses_of
from tilewright.tasks.usercode.shipping import pack
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.source_comparison import same_content
from tilewright.tasks.worker.visibility import describe_sources, sample_sources

log = job_logger(__name__)

_PASSES = 5  # Of one kind over one stage. More mean that something else keeps writing.
_FRUITLESS_COMPARISONS = 2  # After so many, ctimes that keep moving are taken to mean nothing.
_PAUSE = "`tilewright pause`"
_NOTED_FAILURES, _NOTED_TRACEBACKS = 1000, 20


def tiling_for(stage: Stage, settings: EngineSettings, *, gpu: bool) -> Tiling:
    return plan_tiling(stage, settings.tile, settings.memory or DEFAULT_MEMORY[gpu], gpu=gpu)


class _StartAfresh(Exception):
    """A worker has found new code under --overwrite, so the finished chunks must go."""


class Engine:
    """`run` returns only if the output is complete. `stats` is true however it ends."""

    def __init__(self, job: Job, pool: Pool, settings: EngineSettings, control: Control, progress: Progress) -> None:
        self._job, self._pool, self._settings, self._control, self._progress = (job, pool, settings, control, progress)
        self.stats = RunStats([StageStats(stage.name, stage.target.layout.total) for stage in job.stages])
        self._noted = 0, 0
        self._history: History | None = None

    def run(self, status: RunStatus) -> None:
        """`status` has what the caller knows of the run, such as its command line."""
        output, check = self._job.output, self._control.check
        found = output.inspect()
        self._packed = [pack(stage) for stage in self._job.stages]
        try:
            last = output.last_holder(check)
            if found is None:
                self._pool.prepare()
            self._review = self._reviewed(found, last)
        except OSError as error:
            raise self._explained(error) from error
        if self._settings.check or (self._settings.check is None and self._review.is_untried):
            self._check_halos()
        try:
            output.prepare(check)
            self._lease = lease.Lease(output.store, status, check, outwaited=last)
        except OSError as error:
            if found and self._is_complete():
                return self._end_stream(found, check)
            if output.store.remote:
                raise RefusedError(f"Cannot write to {output.store}: {error.strerror}.") from None
            raise self._explained(error) from error
        state = "failed"
        try:
            try:
                self._open(last)
                self._complete()
            except OSError as error:
                raise self._explained(error) from error
            except UnreadableError as error:
                raise FailedError(f"{error} Then run the same command again; finished chunks are kept.") from None
            state = "complete"
        except SuspendedError:
            state = "suspended"
            raise
        except BaseException as error:
            self._lease.status = replace(self._lease.status, error=str(error).partition("\n")[0])
            raise
        finally:
            try:
                self._note()
                if self._history:
                    self._history.sample(last=True)
            finally:
                self._lease.release(state)
            if self._lease.pause_requested:  # The run may have more arrays to do.
                self._control.suspend(_PAUSE)

    def _reviewed(self, found: JobRecord | None, last: lease.Holder | None) -> Review:
        try:
            return Review(self._job, found, self._pool, self._control.check)
        except RefusedError:
            if lease.holder(self._job.output.store) != last:  # What it saw may be the work of a run begun meanwhile.
                self._job.output.last_holder(self._control.check)
            raise

    def _check_halos(self) -> None:
        """Only the first stage can have a user's task."""
        stage, check = self._job.stages[0], HaloCheck(self._pool, self._settings, self._control)
        check.run(stage, self._packed[0], self._review.auditor.listing(stage.inputs[SOURCE]), self._job.output.store)

    def _explained(self, error: OSError) -> FailedError:
        sources = (source.store for stage in self._job.stages for source in stage.inputs.values())
        reading = error.filename and any(source.holds(str(error.filename)) for source in sources)
        other = f"A storage error stopped the run: {error}. Run the same command again; finished chunks are kept."
        return FailedError(other if reading else unwritable(error, self._job.output.store.root) or other)

    def _is_complete(self) -> bool:
        """For an output that cannot be written, and may not need to be."""
        review, output = self._review, self._job.output
        with contextlib.suppress(OSError, RefusedError):
            if review.changes or not review.resumes or (output.group and not output.group.is_settled()):
                return False
            for number, (audit, _) in review.audits.items():
                stage, ledger = self._job.stages[number], review.auditor.ledger(number)
                tiling = tiling_for(stage, self._settings, gpu=False)
                audit.done[same_content(stage, tiling, ledger, audit.suspects, self._control.check)] = True
                self.stats.stages[number].note(audit)
            marked = not is_unfinished(read_metadata(output.store))
            return marked and all(stage.done.all() for stage in self.stats.stages)
        return False

    def _open(self, last: lease.Holder | None, *, afresh: bool = False) -> None:
        """Makes the output this job's. `last` is the holder that the review was made under."""
        output, staging, review = self._job.output, self._lease.staging, self._review
        opened = output.open(staging, afresh=afresh or review.afresh)
        if opened.job_id != review.auditor.record.job_id or (review.resumes and self._lease.previous != last):
            self._review = review = Review(self._job, opened, self._pool, self._interrupt)
        review.auditor.interrupt = self._interrupt
        self._history = History(self._lease, opened.job_id, self.stats)
        self._save(review.apply(staging, opened), stored=True)
        if not (last and last.released):  # Its workers may have gone on until the lease fenced them.
            review.audits.clear()
        self.stats.absent, self.stats.source_objects = review.absences.count()

    @property
    def _record(self) -> JobRecord:
        return self._review.auditor.record

    def _save(self, record: JobRecord, *, stored: bool = False) -> None:
        """Makes this the job's record."""
        if not stored and record != self._record:
            self._lease.staging.put(JOB, record.encode())
        self._review.auditor.record, self.stats.code_changes = record, record.code_changes

    def _complete(self) -> None:
        job, staging = self._job, self._lease.staging
        try:
            self._work_until_done()
        except _StartAfresh:
            self._open(self._lease.previous, afresh=True)
            self._work_until_done()
        if uses_of(job.stages):
            notes = DependencyNotes(staging.store, self._record.job_id)
            if conflicts := notes.read().conflicts(self._record):  # Two workers saw two values at the same moment.
                self._accept(conflicts)
            notes.compact(staging)
        staging.remove_folder(PARTIALS)
        if job.finish:
            job.finish(staging)
        self._end_stream(self._record, self._check_lease)
        self._save(replace(acted_on(self._record, "new-code"), completed=True))
        job.output.mark(staging, self._record, complete=True)

    def _work_until_done(self) -> None:
        stages, passes = len(self._job.stages), Counter[tuple[int, bool]]()
        number = clean = 0
        while clean < stages:  # "Complete" needs a clean audit of every stage since the last work.
            audited = self._audit(number)
            if (found := audited.audit).done.all():
                number, clean = (number + 1) % stages, clean + 1
                continue
            comparing = len(found.suspects) > 0
            if passes[number, comparing] == _PASSES:
                raise FailedError(
                    f"The result was out of date again after each of {_PASSES} passes: another program keeps "
                    "changing the source or the output, or a node has its own copy of the source. "
                    "Run again once that has stopped."
                )
            if comparing and passes[number, True] >= _FRUITLESS_COMPARISONS and _only_ctimes_moved(audited):
                self._ignore_ctimes("they change though no file does")
                failure = None
            else:
                failure = self._work(number, audited, comparing=comparing)
            passes[number, comparing] += 1
            clean = 0
            self._review.audits.clear()
            self._review.auditor.forget_sources()
            if failure:
                # Its tiles may have failed only because an earlier stage's result no longer fits the source.
                if (behind := next((n for n in range(number) if not self._audit(n).audit.done.all()), None)) is None:
                    raise failure
                self.stats.failures.clear()
                number = behind

    def _work(self, number: int, audited: StageAudit, *, comparing: bool) -> FailedError | None:
        """Does the next thing that an audit calls for. Returns the error to raise if tiles failed."""
        # A new ctime alone is no sign of an edit: a change of permissions gives one too.
        if not comparing or audited.audit.outdated.any():
            self._job.output.mark(self._lease.staging, self._record, complete=False)
        if comparing:
            return self._compare(number, audited)
        if audited.audit.unwanted.any():
            self._remove(number, audited.audit.unwanted)
            return None
        return self._compute(number, audited)

    def _accept(self, conflicts: Mapping[str, list[str]]) -> None:
        """For changed dependencies that only a worker could see. Raises unless they have consent."""
        output, record = self._job.output, self._record
        if own := output.siblings.written(afresh=True).intersection(conflicts):
            written = Dependencies({name: {WRITTEN} for name in own})
            DependencyNotes(output.store, record.job_id).publish(self._lease.staging, written)
            return
        change = dependency_change(conflicts)
        is_open = any(consent.kind == "new-code" and consent.pending for consent in record.consents)
        if not (is_open or output.accepted.covers(change, record)):
            if output.can_restart and record.job_id != output.record.job_id and not self._has_computed:
                raise _StartAfresh
            raise self._refusal(change)
        self._lease.staging.remove_folder(PARTIALS)
        self._save(output.accepted.noted([change], record))

    @property
    def _has_computed(self) -> bool:
        return self.stats.totals["tiles"] > 0

    def _refusal(self, change: Change) -> RefusedError | FailedError:
        """For a change that came to light after the run began."""
        text = self._job.output.explain([change], self._record)
        return FailedError(f"The run has stopped. {text}") if self._has_computed else RefusedError(text)

    def _ignore_ctimes(self, reason: str) -> None:
        log.warning(f"The source's ctimes no longer count for this job, as {reason}.")
        self._save(replace(self._record, ignores_ctime=True))

    def _stream(self, record: JobRecord) -> Stream | None:
        return self._settings.stream and self._settings.stream.of(record.job_id, self._job.output.metadata)

    def _end_stream(self, record: JobRecord, interrupt: Interrupt) -> None:
        if stream := self._stream(record):
            store, layout = self._job.output.store, self._job.output.metadata.layout
            number = next(n for n, stage in enumerate(self._job.stages) if not stage.target.folder)
            checksums = Ledger(store, record.job_id, number, layout.grid).checksums()
            earlier = int(np.count_nonzero(checksums[~self.stats.stages[number].computed]))
            if earlier and not stream.address.reliable:
                log.info(
                    f"{earlier:,} {layout.noun}s were finished before this run, and only tcp:// sends those again."
                )
            try:
                with contextlib.closing(Emitter(stream, interrupt)) as emitter:
                    emitter.conclude(store, layout, checksums)
            except OSError as error:
                raise self._explained(error) from error

    def _heed_lease(self) -> None:
        if self._lease.lost:
            raise self._lease.lost
        if self._lease.pause_requested:
            self._control.suspend(_PAUSE)

    def _check_lease(self) -> None:
        """For any thread."""
        self._heed_lease()
        self._control.check()

    def _heed(self) -> None:
        self._heed_lease()
        if self._history:
            self._history.sample()
        if self._has_computed and any(consent.pending for consent in self._record.consents):
            self._save(acted_on(self._record, "new-code"))  # Whatever changes from now on is a later change.
        if self._noted != (len(self.stats.failures), len(self.stats.most_workers)):
            self._note()

    def _interrupt(self) -> None:
        self._heed()
        self._control.check()

    def _note(self) -> None:
        failures = self.stats.failures
        self._noted = len(failures), len(self.stats.most_workers)
        listed = [
            failure.describe() if i < _NOTED_TRACEBACKS else replace(failure.describe(), traceback="")
            for i, failure in enumerate(failures[:_NOTED_FAILURES])
        ]
        failed = {stage.name: self.stats.failed(stage) for stage in self.stats.stages}
        self._lease.status = replace(
            self._lease.status, failures=listed, failed=failed, devices=self.stats.most_workers
        )

    def _audit(self, number: int) -> StageAudit:
        """Audits a stage, and drops the records that no longer hold. It stops at a change that needs consent."""
        review, stage, staging = self._review, self._job.stages[number], self._lease.staging
        audited = review.audits.pop(number, None) or review.auditor.audit(number)
        found, names = audited.audit, sources_of([stage])
        if change := review.absences.change(names) or edit_change(self._job, {number: found}):
            raise self._refusal(change)
        review.absences.save(staging, names)
        found.commit(staging)
        self.stats.stages[number].note(found)
        self._say_why(stage, found)
        return audited

    def _say_why(self, stage: Stage, found: Audit) -> None:
        layout, stale = stage.target.layout, found.stale
        stale[found.suspects["number"]] = False
        reasons = {"their source changed": stale, "they are missing": found.missing, "they are damaged": found.damaged}
        for reason, mask in reasons.items():
            if count := int(mask.sum()):
                examples = stage.target.examples(np.flatnonzero(mask))
                log.info(f"Recomputing {count:,} of the {layout.noun}s, as {reason}: {examples}")

    def _remove(self, number: int, unwanted: Mask) -> None:
        target, numbers = self._job.stages[number].target, np.flatnonzero(unwanted)
        log.info(
            f"Removing {len(numbers):,} of the {target.layout.noun}s, as their source is now absent or not selected."
        )
        for at in range(0, len(numbers), 1024):
            self._interrupt()
            self._lease.staging.remove_all(target.keys(numbers[at : at + 1024]))

    def _compare(self, number: int, audited: StageAudit) -> FailedError | None:
        """Has workers read the sources whose times have changed. Returns the error to raise if they could not."""
        stage, suspects = self._job.stages[number], audited.audit.suspects["number"]
        layout = stage.target.layout
        log.info(f"Comparing the sources of {len(suspects):,} finished {layout.noun}s by their content.")
        compared, stats = StageStats(stage.name, layout.total), RunStats()
        compared.done[:] = True
        compared.done[suspects] = False
        self._progress.begin("compare", 0, len(suspects), stage.input_bytes / layout.total, layout.noun)
        self._run_pass(number, audited, compared, stats, comparing=True)
        if stats.failures:
            cause = stats.failures[0].fault.summary.rstrip(".")
            return FailedError(
                f"Cannot read the source: {cause}. Run the same command again; finished chunks are kept."
            )
        return None

    def _run_pass(
        self, number: int, audited: StageAudit, stage_stats: StageStats, stats: RunStats, *, comparing: bool
    ) -> StageRunner:
        stage, settings, staging = self._job.stages[number], self._settings, self._lease.staging
        tiling, ledger = tiling_for(stage, settings, gpu=self._pool.gpu), self._review.auditor.ledger(number)
        limits = settings.memory, settings.codec_device, settings.tracing
        stream = None if stage.target.folder else self._stream(self._record)
        begin = m.Begin(self._packed[number], tiling, self._record, ledger, staging, *limits, stream, comparing)
        describe_sources(samples := sample_sources(stage), staging)
        share = self._job.stages[0].input_bytes / sum(each.input_bytes for each in self._job.stages)
        object_bytes = share * stage.input_bytes / stage.target.layout.total
        work = StageRunner(begin, stage_stats, object_bytes, self._pool, settings, stats, self._progress, audited)
        work.run(self._control, self._heed)
        if work.ctimes_differ and not self._record.ignores_ctime and sample_sources(stage) == samples:
            self._ignore_ctimes("nodes disagree on them")
        if not work.scheduler.finished:
            self._control.check()
        if work.halted:
            stats.failures.clear()  # They may have failed for that very change.
            if work.halted.conflicts:  # Otherwise a source object is gone, as the next audit will find.
                self._accept(work.halted.conflicts)
        return work

    def _compute(self, number: int, audited: StageAudit) -> FailedError | None:
        """Returns the error to raise if tiles failed."""
        stage, stats = self._job.stages[number], self.stats.stages[number]
        layout = stage.target.layout
        done, total = int(stats.done.sum()) - stats.outside, layout.total - stats.outside
        self._progress.begin(stage.name, done, total, stage.input_bytes / layout.total, layout.noun)
        work = self._run_pass(number, audited, stats, self.stats, comparing=False)
        if failures := self.stats.failures:
            what = (
                "Every tile tried has failed, so the run stopped early"
                if work.scheduler.gave_up
                else (
                    f"{len(failures):,} of {work.tiling.total:,} tiles failed"
                    + ", and the rest are done" * bool(stats.done.any())
                )
            )
            first = failures[0]
            return FailedError(
                f"{what}. Mend the cause and run again to compute only what is missing. "
                "After a change of the code, --accept new-code keeps the finished chunks. "
                "Other parameters need --overwrite.\n"
                f"Tile {first.box}: {first.fault.summary}\n{first.fault.traceback}".strip()
            )
        return None


def _only_ctimes_moved(audited: StageAudit) -> bool:
    """Whether every record that has a ctime is in doubt, and for no other reason."""
    found, ctimes = audited
    return ctimes is not None and not found.outdated.any() and not (found.done & (ctimes != 0)).any()
