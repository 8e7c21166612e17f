"""Runs a job to its end: claims the output, then audits and computes until an audit finds nothing to do."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.cluster.dispatch import Pass, setup_error
from tilewright.cluster.history import History
from tilewright.cluster.pool import Died, Pool
from tilewright.cluster.tally import Control, Observer, Options, StageTally, Tally
from tilewright.storage.audit import Audit, Expectation, Interrupt, Mask, audit, present_hashes
from tilewright.storage.errors import FailedError, RefusedError, SuspendedError, UnreadableError
from tilewright.storage.grid import Box, unravel
from tilewright.storage.lease import Lease
from tilewright.storage.ledger import Ledger
from tilewright.storage.metadata import read_metadata
from tilewright.storage.output import is_unfinished
from tilewright.storage.partials import PARTIALS
from tilewright.storage.record import JobRecord
from tilewright.storage.retry import unwritable
from tilewright.storage.source import Source, seems_sparse
from tilewright.storage.staging import Staging
from tilewright.storage.stream.emit import Emitter, Stream
from tilewright.tasks import messages as m
from tilewright.tasks.chain import Chain
from tilewright.tasks.device import DEFAULT_MEMORY
from tilewright.tasks.job import Job, Stage
from tilewright.tasks.shipping import pack
from tilewright.tasks.tiling import Tiling, plan_tiling
from tilewright.tasks.visibility import describe_sources

_PASSES = 5  # Over one stage. More mean that something else keeps writing.
_PAUSE = "`tilewright pause`"
_NOTED_FAILURES, _NOTED_TRACEBACKS = 1000, 20


def tiling_for(stage: Stage, options: Options, *, gpu: bool) -> Tiling:
    return plan_tiling(stage, options.tile, options.memory or DEFAULT_MEMORY[gpu], gpu=gpu)


def audit_stage(job: Job, record: JobRecord, number: int, staging: Staging | None, interrupt: Interrupt) -> Audit:
    """The earlier stages must have been audited first."""
    stage, store = job.stages[number], job.output.store
    ledgers = [Ledger(store, record.job_id, i, each.target.layout.total) for i, each in enumerate(job.stages)]
    makers = {store.child(each.target.folder): ledger for each, ledger in zip(job.stages, ledgers, strict=True)}

    def digests() -> Any:
        """Each object's, were it computed now."""
        layout, expected = stage.target.layout, None
        for position, (name, source) in enumerate(stage.inputs.items()):
            hashes = present_hashes(position, source, makers[source.store] if source.made else None, interrupt)
            sums = stage.sums(name, hashes, stage.object_spans(name, Box.whole(layout.shape)), layout.grid).reshape(-1)
            expected = sums if expected is None else expected + sums
        _require_same_sources(stage.inputs.values())  # Before any record is dropped for a source that is briefly away.
        return expected

    outside = stage.selection.outside(stage.target.layout, interrupt) if stage.selection else None
    if stage.selection and stage.selection.mask:
        _require_same_sources([stage.selection.mask])
    sparse = functools.partial(seems_sparse, next(iter(stage.inputs.values())))
    expectation = Expectation(digests, outside, stage.keeps_blanks, sparse)
    return audit(stage.target, ledgers[number], staging, expectation, interrupt)


def _require_same_sources(sources: Iterable[Source]) -> None:
    """Chunks' stamps do not show a source that was resized, removed or reopened by its own job."""
    for source in sources:
        if not source.made:
            try:
                now = read_metadata(source.store)
            except RefusedError as error:
                raise FailedError(f"The source went away during the run. {error}") from None
            if is_unfinished(now) or not now.layout.reads_like(source.layout):
                raise FailedError(f"{source.store} was rewritten during the run. Run again once it is finished.")


class Engine:
    """`run` returns only if the output is complete. `tally` is true however it ends."""

    def __init__(self, job: Job, pool: Pool, options: Options, control: Control, observer: Observer) -> None:
        self._job, self._pool, self._options, self._control, self._observer = (job, pool, options, control, observer)
        self.tally = Tally([StageTally(stage.name, stage.target.layout.total) for stage in job.stages])
        self._noted = 0, 0
        self._history: History | None = None

    def run(self, notes: dict[str, Any]) -> None:
        """`notes` are kept with the lease, for `status`."""
        job, output = self._job, self._job.output
        resumed = output.inspect()
        self._packed = [pack(stage) for stage in job.stages]
        if resumed is None:
            self._pool.prepare()
        if self._options.check:
            self._check()
        try:
            output.prepare(self._control.check, self._observer.say)
            self._lease = Lease(output.store, notes, self._control.check, self._observer.say)
        except OSError as error:
            if resumed and self._is_complete(resumed):
                return self._end_stream(resumed, self._control.check)
            if output.store.remote:
                raise RefusedError(f"Cannot write to {output.store}: {error.strerror}.") from None
            raise self._explained(error) from error
        state = "failed"
        try:
            try:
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
            self._lease.note(error=str(error).partition("\n")[0])
            raise
        finally:
            self._note()
            if self._history:
                self._history.sample(last=True)
            self._lease.release(state)
            if self._lease.pause_requested:  # The run may have more arrays to do.
                self._control.suspend(_PAUSE)

    def _explained(self, error: OSError) -> FailedError:
        sources = (source.store for stage in self._job.stages for source in stage.inputs.values())
        reading = error.filename and any(source.holds(str(error.filename)) for source in sources)
        other = f"A storage error stopped the run: {error}. Run the same command again; finished chunks are kept."
        return FailedError(other if reading else unwritable(error, self._job.output.store.root) or other)

    def _is_complete(self, record: JobRecord) -> bool:
        """For an output that cannot be written, and may not need to be."""
        with contextlib.suppress(OSError, RefusedError):
            if (group := self._job.output.group) and not group.is_settled():
                return False
            for number, stage in enumerate(self.tally.stages):
                stage.note(audit_stage(self._job, record, number, None, self._control.check))
            marked = not is_unfinished(read_metadata(self._job.output.store))
            return marked and all(stage.done.all() for stage in self.tally.stages)
        return False

    def _complete(self) -> None:
        job, staging = self._job, self._lease.staging
        self._record = job.output.open(staging)
        self._history = History(self._lease, self._record.job_id, self.tally)
        passes = [0] * len(job.stages)
        number = clean = 0
        while clean < len(job.stages):  # "Complete" needs a clean audit of every stage since the last work.
            if (found := self._audit(number)).done.all():
                number, clean = (number + 1) % len(job.stages), clean + 1
                continue
            job.output.mark(staging, self._record, complete=False)
            if passes[number] == _PASSES:
                raise FailedError(
                    f"The result was out of date again after each of {_PASSES} passes: another program keeps "
                    "changing the source or the output, or a node has its own copy of the source. "
                    "Run again once that has stopped."
                )
            passes[number] += 1
            clean = 0
            if found.unwanted.any():
                self._remove(number, found.unwanted)
            elif failure := self._compute(number):
                # Its tiles may have failed only because an earlier stage's result no longer fits the source.
                if (behind := next((n for n in range(number) if not self._audit(n).done.all()), None)) is None:
                    raise failure
                self.tally.failures.clear()
                number = behind
        staging.remove_folder(PARTIALS)
        if job.finish:
            job.finish(staging)
        self._end_stream(self._record, self._check_lease)
        job.output.mark(staging, self._record, complete=True)

    def _stream(self, record: JobRecord) -> Stream | None:
        return self._options.stream and self._options.stream.of(record.job_id, self._job.output.metadata)

    def _end_stream(self, record: JobRecord, interrupt: Interrupt) -> None:
        if stream := self._stream(record):
            store, layout = self._job.output.store, self._job.output.metadata.layout
            number = next(n for n, stage in enumerate(self._job.stages) if not stage.target.folder)
            checksums, say = Ledger(store, record.job_id, number, layout.total).checksums(), self._observer.say
            earlier = int(np.count_nonzero(checksums[~self.tally.stages[number].computed]))
            if earlier and not stream.address.reliable:
                say(f"{earlier:,} {layout.noun}s were finished before this run, and only tcp:// sends those again.")
            try:
                with contextlib.closing(Emitter(stream, interrupt)) as emitter:
                    emitter.conclude(store, layout, checksums, say)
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
        if self._noted != (len(self.tally.failures), len(self.tally.most_workers)):
            self._note()

    def _interrupt(self) -> None:
        self._heed()
        self._control.check()

    def _note(self) -> None:
        failures = self.tally.failures
        self._noted = len(failures), len(self.tally.most_workers)
        listed = [
            {**failure.describe(), **({} if i < _NOTED_TRACEBACKS else {"traceback": ""})}
            for i, failure in enumerate(failures[:_NOTED_FAILURES])
        ]
        failed = {stage.name: self.tally.failed(stage) for stage in self.tally.stages}
        self._lease.note(failures=listed, failed=failed, devices=self.tally.most_workers)

    def _audit(self, number: int) -> Audit:
        target = self._job.stages[number].target
        found = audit_stage(self._job, self._record, number, self._lease.staging, self._interrupt)
        self.tally.stages[number].note(found)
        reasons = {
            "their source changed": found.stale,
            "they are missing": found.missing,
            "they are damaged": found.damaged,
        }
        for reason, mask in reasons.items():
            if count := int(mask.sum()):
                keys = [target.key(unravel(i, target.layout.grid)) for i in np.flatnonzero(mask)[:3]]
                examples = ", ".join(keys) + (", ..." if count > 3 else "")
                self._observer.say(f"Recomputing {count:,} of the {target.layout.noun}s, as {reason}: {examples}")
        return found

    def _remove(self, number: int, unwanted: Mask) -> None:
        target, numbers = self._job.stages[number].target, np.flatnonzero(unwanted)
        self._observer.say(
            f"Removing {len(numbers):,} of the {target.layout.noun}s, as their source is now absent or not selected."
        )
        for at in range(0, len(numbers), 1024):
            self._interrupt()
            self._lease.staging.remove_all(
                [target.key(unravel(n, target.layout.grid)) for n in numbers[at : at + 1024]]
            )

    def _compute(self, number: int) -> FailedError | None:
        """Returns the error to raise if tiles failed."""
        stage, tally, options = self._job.stages[number], self.tally.stages[number], self._options
        layout, staging = stage.target.layout, self._lease.staging
        ledger = Ledger(staging.store, self._record.job_id, number, layout.total)
        tiling = tiling_for(stage, options, gpu=self._pool.gpu)
        settings = options.memory, options.codec_device, options.tracing
        stream = None if stage.target.folder else self._stream(self._record)
        begin = m.Begin(self._packed[number], tiling, ledger, staging, *settings, stream)
        describe_sources(stage, staging)
        object_bytes = stage.input_bytes / layout.total
        share = self._job.stages[0].input_bytes / sum(each.input_bytes for each in self._job.stages)
        done, total = int(tally.done.sum()) - tally.outside, layout.total - tally.outside
        self._observer.begin(stage.name, done, total, object_bytes, layout.noun)
        work = Pass(begin, tally, object_bytes * share, self._pool, options, self.tally, self._observer)
        work.run(self._control, self._heed)
        if not work.scheduler.finished:
            self._control.check()
        if failures := self.tally.failures:
            what = (
                "Every tile tried has failed, so the run stopped early"
                if work.scheduler.gave_up
                else (
                    f"{len(failures):,} of {tiling.total:,} tiles failed"
                    + ", and the rest are done" * bool(tally.done.any())
                )
            )
            first = failures[0]
            return FailedError(
                f"{what}. Mend the cause and run again to compute only what is missing. "
                "Changed code or parameters need --overwrite.\n"
                f"Tile {first.box}: {first.fault.summary}\n{first.fault.traceback}".strip()
            )
        return None

    def _check(self) -> None:
        """Runs on a worker, before anything is written. Only the first stage can have a user's task."""
        stage = self._job.stages[0]
        if stage.target.layout.total and isinstance(stage.computation, Chain):
            checked = self._ask(m.Check(self._packed[0]))
            if checked.problem:
                raise RefusedError(checked.problem)
            self._observer.say(
                "Check passed: a sample gives the same result under different tilings."
                if checked.conclusive
                else "The check shows little: the result is the same in every cell of its sample."
            )

    def _ask(self, check: m.Check) -> m.Checked:
        asked = None
        while True:
            self._control.check()
            if asked is None and (workers := self._pool.workers(1)):
                self._pool.send(asked := workers[0], check)
            for worker, news in self._pool.poll(0.1):
                if worker == asked and isinstance(news, Died):
                    if news.fault:
                        raise setup_error(news.fault)
                    asked = None
                elif worker == asked and isinstance(news, m.Reply):
                    for report in news.reports:
                        if isinstance(report, m.Checked):
                            return report
                        if isinstance(report, m.Broken):
                            self._pool.evict(worker)
                            fault = report.fault
                            raise FailedError(f"The check failed. {fault.summary}\n{fault.traceback}".strip())
