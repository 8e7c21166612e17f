"""Audits a job's stages in turn, and does what each audit calls for, until all are done."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tilewright.cluster.engine.auditor import StageAudit
from tilewright.cluster.engine.failures import comparison_failure, tiles_failure
from tilewright.cluster.engine.leased_run import LeasedRun
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.review import edit_change
from tilewright.cluster.engine.run_stats import RunStats, StageStats
from tilewright.cluster.engine.settings import EngineSettings, tiling_for
from tilewright.cluster.engine.stage_runner import StageRunner
from tilewright.cluster.engine.streaming import job_stream
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import SuspendControl
from tilewright.core.errors import FailedError
from tilewright.core.grid import Mask
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.audit import Audit
from tilewright.tasks.compute.job import Job, Stage, sources_of
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.visibility import publish_source_samples, sample_sources

log = job_logger(__name__)

_MAX_PASSES = 5  # Of one kind over one stage. More mean that something else keeps writing.
_FRUITLESS_COMPARISONS = 2  # After so many, ctimes that keep moving are taken to mean nothing.
_REMOVAL_BATCH = 1024  # Stored objects removed between two checks for a suspension.


class StageLoop:
    """The loop of audits and passes. A pass computes, removes, or compares sources by their content.

    A stage is known by its `number`, its place among the job's stages.
    """

    def __init__(
        self,
        job: Job,
        packed_stages: Sequence[PackedStage],
        run: LeasedRun,
        pool: Pool,
        settings: EngineSettings,
        control: SuspendControl,
        progress: Progress,
    ) -> None:
        self._job = job
        self._packed_stages = packed_stages
        self._run = run
        self._staging = run.lease.staging
        self._stats = run.stats
        self._pool = pool
        self._settings = settings
        self._control = control
        self._progress = progress

    def run_until_done(self) -> None:
        """Returns once an audit of every stage, with no work in between, has found nothing to do."""
        stage_count = len(self._job.stages)
        passes: Counter[tuple[int, bool]] = Counter()  # By stage, and by whether they compared.
        number = 0
        clean_audits = 0  # Since the last pass.
        while clean_audits < stage_count:
            audited = self._audit(number)
            if audited.audit.done.all():
                number = (number + 1) % stage_count
                clean_audits += 1
                continue

            comparing = len(audited.audit.suspects) > 0
            # What has come to be needed since the last pass may need temporary chunks that were deleted.
            if passes[number, comparing] and (earlier := self._first_temporary_to_make(number)) is not None:
                number, clean_audits = earlier, 0
                continue
            if passes[number, comparing] == _MAX_PASSES:
                raise FailedError(
                    f"The result was out of date again after each of {_MAX_PASSES} passes: another program keeps "
                    "changing the source or the output, or a node has its own copy of the source. "
                    "Run again once that has stopped."
                )
            if comparing and passes[number, comparing] >= _FRUITLESS_COMPARISONS and _only_ctimes_moved(audited):
                self._run.ignore_ctimes("they change though no file does")
                failure = None
            else:
                failure = self._act_on(number, audited, comparing=comparing)
            passes[number, comparing] += 1
            clean_audits = 0
            self._run.review.audits.clear()
            self._run.review.auditor.forget_sources()

            if failure:
                # Its tiles may have failed only because an earlier stage's result no longer fits the source.
                earlier = self._first_unfinished_before(number)
                if earlier is None:
                    raise failure
                self._stats.failures.clear()
                number = earlier

    def _first_unfinished_before(self, number: int) -> int | None:
        """Audits the stages before this one, and returns the first that is not done."""
        for earlier in range(number):
            if not self._audit(earlier).audit.done.all():
                return earlier
        return None

    def _first_temporary_to_make(self, number: int) -> int | None:
        """If a stage follows passes, the first of the stages before it that is not done."""
        follows_passes = any(stage.target.is_temporary for stage in self._job.stages[:number])
        return self._first_unfinished_before(number) if follows_passes else None

    def _audit(self, number: int) -> StageAudit:
        """Audits a stage, and drops the records that no longer hold. It stops at a change that needs consent."""
        review = self._run.review
        stage = self._job.stages[number]
        audited = review.audits.pop(number, None) or review.auditor.audit(number)
        audit = audited.audit
        source_names = sources_of([stage])
        if change := review.missing_sources.change(source_names) or edit_change(self._job, {number: audit}):
            raise self._run.refusal(change)
        review.missing_sources.save(self._staging, source_names)
        audit.commit(self._staging)
        self._stats.stages[number].update_from_audit(audit)
        _log_recomputations(stage, audit)
        return audited

    def _act_on(self, number: int, audited: StageAudit, *, comparing: bool) -> FailedError | None:
        """Does the next thing that an audit calls for. Returns the error to raise if tiles failed."""
        # The output stays marked complete if only the source's ctimes have moved, as a change of permissions does that.
        if not comparing or audited.audit.source_stamps_changed.any():
            self._job.output.mark(self._staging, self._run.record, complete=False)
        if comparing:
            return self._compare(number, audited)
        if audited.audit.unwanted.any():
            self._remove(number, audited.audit.unwanted)
            return None
        return self._compute(number, audited)

    def _remove(self, number: int, unwanted: Mask) -> None:
        """Deletes the stored objects that a stage's result should no longer have."""
        target = self._job.stages[number].target
        numbers = np.flatnonzero(unwanted)
        log.info(
            f"Removing {len(numbers):,} of the {target.layout.noun}s, as their source is now absent or not selected."
        )
        for start in range(0, len(numbers), _REMOVAL_BATCH):
            self._run.housekeep_and_check()
            self._staging.remove_all(target.keys(numbers[start : start + _REMOVAL_BATCH]))

    def _compare(self, number: int, audited: StageAudit) -> FailedError | None:
        """Has workers read the sources whose times have changed. Returns the error to raise if they could not."""
        stage = self._job.stages[number]
        layout = stage.target.layout
        suspects = audited.audit.suspects["number"]
        log.info(f"Comparing the sources of {len(suspects):,} finished {layout.noun}s by their content.")
        # The pass has counts of its own, since it computes nothing. Only the suspects are left to do in them.
        stats = RunStats()
        stage_stats = StageStats(stage.name, layout.total)
        stage_stats.done[:] = True
        stage_stats.done[suspects] = False
        self._progress.begin("compare", 0, len(suspects), stage.input_bytes / layout.total, layout.noun)
        self._run_pass(number, audited, stage_stats, stats, comparing=True)
        return comparison_failure(stats.failures[0]) if stats.failures else None

    def _compute(self, number: int, audited: StageAudit) -> FailedError | None:
        """Has workers compute what a stage lacks. Returns the error to raise if tiles failed."""
        stage = self._job.stages[number]
        stage_stats = self._stats.stages[number]
        layout = stage.target.layout
        done = int(stage_stats.done.sum()) - stage_stats.outside
        total = layout.total - stage_stats.outside
        self._progress.begin(stage.name, done, total, stage.input_bytes / layout.total, layout.noun)
        runner = self._run_pass(number, audited, stage_stats, self._stats, comparing=False)
        if not self._stats.failures:
            return None
        any_done = bool(stage_stats.done.any())
        return tiles_failure(
            self._stats.failures, runner.tiling.total, gave_up=runner.scheduler.gave_up, any_done=any_done
        )

    def _run_pass(
        self, number: int, audited: StageAudit, stage_stats: StageStats, stats: RunStats, *, comparing: bool
    ) -> StageRunner:
        """Runs the workers over a stage once, and acts on what they report of ctimes and dependencies."""
        stage = self._job.stages[number]
        begin = self._begin_command(number, comparing=comparing)
        samples = sample_sources(stage)
        publish_source_samples(samples, self._staging)
        object_bytes = self._source_bytes_per_object(stage)
        runner = StageRunner(
            begin, stage_stats, object_bytes, self._pool, self._settings, stats, self._progress, audited
        )
        runner.run(self._control, self._run.housekeep)

        # If the driver's own samples have changed too, the source was edited, and the nodes do not disagree.
        if runner.ctimes_differ and not self._run.record.ignores_ctime and sample_sources(stage) == samples:
            self._run.ignore_ctimes("nodes disagree on them")
        if not runner.scheduler.finished:
            self._control.check()
        if runner.halted:
            stats.failures.clear()  # They may have failed for that very change.
            if runner.halted.conflicts:  # Otherwise a source chunk or shard is gone, as the next audit will find.
                self._run.accept_dependencies(runner.halted.conflicts)
        return runner

    def _begin_command(self, number: int, *, comparing: bool) -> m.Begin:
        """The command that starts a worker on a stage. Only the stage that makes the result is streamed."""
        stage = self._job.stages[number]
        settings = self._settings
        record = self._run.record
        return m.Begin(
            stage=self._packed_stages[number],
            tiling=tiling_for(stage, settings, gpu=self._pool.gpu),
            record=record,
            ledger=self._run.review.auditor.ledger(number),
            staging=self._staging,
            memory=settings.memory,
            codec_device=settings.codec_device,
            tracing=settings.tracing,
            stream=None if stage.target.folder else job_stream(self._job, record, settings),
            comparing=comparing,
        )

    def _source_bytes_per_object(self, stage: Stage) -> float:
        """The throughput that one stored object counts for, scaled so that all the stages add up to the source."""
        stages = self._job.stages
        scale = stages[0].input_bytes / sum(other.input_bytes for other in stages)
        return scale * stage.input_bytes / stage.target.layout.total


def _log_recomputations(stage: Stage, audit: Audit) -> None:
    """Says which finished chunks will be computed again, and why."""
    if not audit.recorded.any():
        return
    layout = stage.target.layout
    stale = audit.intact_but_not_current
    stale[audit.suspects["number"]] = False  # Their content has yet to decide.
    reasons = {"their source changed": stale, "they are missing": audit.missing, "they are damaged": audit.damaged}
    for reason, mask in reasons.items():
        if count := int(mask.sum()):
            if mask is stale and stage.target.folder:  # Keys of intermediate results would tell a user nothing.
                log.info(f"Recomputing {count:,} of the {layout.noun}s of {stage.name!r}, as their input changed.")
                continue
            examples = stage.target.example_keys(np.flatnonzero(mask))
            log.info(f"Recomputing {count:,} of the {layout.noun}s, as {reason}: {examples}")


def _only_ctimes_moved(audited: StageAudit) -> bool:
    """Whether every record that has a ctime is in doubt, and for no other reason."""
    audit, ctimes = audited
    if ctimes is None or audit.source_stamps_changed.any():
        return False
    done_with_ctime = audit.done & (ctimes != 0)
    return not done_with_ctime.any()
