"""One pass over a stage: turns the workers' reports into the scheduler's events, and its instructions into commands."""

import bisect
import contextlib
import math
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tilewright.cluster.engine import scheduler as s
from tilewright.cluster.engine.auditor import StageAudit
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.run_stats import Failure, RunStats, StageStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.waiting import WAITING_SECONDS, waiting_message
from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.cluster.pools.pool import Pool, WorkerDied, WorkerEvent, WorkerLeaving, WorkerTaken
from tilewright.core.control import SuspendControl
from tilewright.core.digest import Integers
from tilewright.core.errors import FailedError, FencedError
from tilewright.core.grid import Box, numbers_in_mask
from tilewright.core.logs import job_logger
from tilewright.core.result import error_pattern
from tilewright.storage.checkpoint.ledger import rewriting_notes
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.worker import messages as m

log = job_logger(__name__)

_SETUP_FAILURES = 3  # So many in a row, with no worker ready, end the run.
_SETUP_SECONDS = 120.0  # Allowed even under a shorter tile timeout: a model may take long to load.
_POLL_SECONDS = 0.1
_MAX_STEP_SECONDS = 2.0  # The most that one poll advances the pass's clock.
_UPDATE_SECONDS = 1.0  # Between two updates of the pool's size and of the metrics.
_RATE_UPDATES = 10  # The published rate is the mean over so many updates.
_COMPACT_SECONDS = 60.0
_CLOSING_SECONDS = 2.0  # The part of the grace period that is kept for releasing the lease and stopping Ray.
_LOGGED_ERRORS = 5


class SetupError(FailedError):
    """The workers fail before their first tile, as when a task's constructor raises."""


def setup_limit(settings: EngineSettings) -> float:
    """The seconds that a task's set-up may take."""
    return math.inf if settings.tile_timeout is None else max(settings.tile_timeout, _SETUP_SECONDS)


class StageRunner:
    """Computes, or compares, the stored objects of a stage that are not done.

    The scheduler sees only the pending units, so what it calls a unit is here an `index` into the list of those.
    Workers get the tiling's own numbers.
    """

    def __init__(
        self,
        begin: m.Begin,
        stage: StageStats,
        object_bytes: float,
        pool: Pool,
        settings: EngineSettings,
        stats: RunStats,
        progress: Progress,
        audited: StageAudit,
    ) -> None:
        self._begin = begin
        self._stage = stage
        self._object_bytes = object_bytes  # The source bytes that one stored object counts for.
        self._pool = pool
        self._settings = settings
        self._stats = stats
        self._progress = progress
        self._ctimes = audited.ctimes
        self._suspects = audited.audit.suspects

        # What the pass has found, for the caller.
        self.halted: m.Halted | None = None  # Why a worker ended the pass early.
        self.ctimes_differ = False  # A worker's node sees other ctimes than the driver's.

        # The work. The two masks are views of the stage's, in the shape of its grid.
        self.tiling = begin.tiling
        self._done = stage.done.reshape(self.tiling.layout.grid)
        self._computed = stage.computed.reshape(self._done.shape)
        self._pending_units = self.tiling.pending(stage.done)
        self.scheduler = s.Scheduler(len(self._pending_units), settings.tile_timeout)
        self._announced: set[int] = set()  # The indices of the units whose rewriting the ledger announces.

        # The workers.
        self._stagings: dict[int, Staging] = {}  # Each worker in the pass writes through its own, until it is fenced.
        self._first_reply_at: dict[int, float] = {}
        self._ready: set[int] = set()  # Workers that are set up.
        self._draining: set[int] = set()  # Workers that were told to finish, and have not stopped yet.
        self._workers_needed = self.scheduler.remaining + 1  # As of the last update.
        self._setup_failures = 0
        self._suspending = False

        # The errors of the tiles that were set aside.
        self._error_patterns: set[str] = set()
        self._held_warnings: list[str] = []

        # The pass's clock, in seconds from its start.
        self._now = 0.0
        self._last_poll = time.monotonic()

        # The metrics.
        self._increments: Counter[str] = Counter()  # Since the last update.
        self._objects_done = int(stage.done.sum()) - stage.outside
        # Pairs of seconds, and the bytes processed by then.
        self._rate_samples = deque([(0.0, stats.processed_bytes)], maxlen=_RATE_UPDATES + 1)

    def run(self, control: SuspendControl, housekeep: Callable[[], None]) -> None:
        """Runs the pass until it is finished, halted or suspended. No worker can write once this has returned.

        `housekeep` is called often. It may raise, or ask `control` to suspend.
        """
        with _compacting(self._begin):
            try:
                self._dispatch(control, housekeep)
                if not (self.scheduler.finished or self.halted):
                    self._suspend(control)
            finally:
                for worker in list(self._stagings):
                    self._pool.send(worker, m.Finish())
                    self._remove_worker(worker, evict=bool(self.scheduler.in_flight(worker)))
                self._pool.release(0, idle=())
                self._publish_metrics()

    def _dispatch(self, control: SuspendControl, housekeep: Callable[[], None]) -> None:
        """The main loop: starts new workers on the stage, lets the scheduler's time pass, and polls."""
        last_tick = 0.0
        last_update = 0.0
        waiting_since = 0.0
        warned_of_wait = False
        while not self.scheduler.finished:
            housekeep()
            if control.reason or self.halted:
                return
            if self._now - last_update >= _UPDATE_SECONDS:
                last_update = self._now
                self._release_surplus()
                self._publish_metrics()
            workers = self._pool.workers(min(self.scheduler.remaining, self._workers_needed))
            for worker in workers:
                if worker not in self._stagings:
                    self._add_worker(worker)
                    last_tick = -math.inf  # The scheduler must expect it before it hands out more.
            if self._now - last_tick >= _POLL_SECONDS:
                last_tick = self._now
                self._schedule(s.Tick(len(workers)))
            self._poll()
            if self._ready or self._pool.is_busy_elsewhere():
                waiting_since = self._now
                warned_of_wait = False
            elif not warned_of_wait and self._now - waiting_since > WAITING_SECONDS:
                has_answered = any(worker in self._first_reply_at for worker in self._stagings)
                log.warning(waiting_message(self._pool, has_answered=has_answered))
                warned_of_wait = True

    def _add_worker(self, worker: int) -> None:
        """Starts a worker on the stage, with a staging folder of its own."""
        staging = self._begin.staging.delegate(secrets.token_hex(6))
        self._stagings[worker] = staging
        self._pool.send(worker, replace(self._begin, staging=staging))

    def _release_surplus(self) -> None:
        """Gives up idle workers. Keeps the busy ones, one for each unit that waits, and a spare for a straggler."""
        in_flight = {worker: self.scheduler.in_flight(worker) for worker in self._stagings}
        busy_workers = sum(1 for units in in_flight.values() if units)
        assigned_units = set().union(*in_flight.values())
        waiting_units = max(self.scheduler.remaining - len(assigned_units), 0)
        needed_before = self._workers_needed
        self._workers_needed = busy_workers + waiting_units + 1

        idle = [worker for worker, units in in_flight.items() if not units and worker not in self._draining]
        idle.sort(key=lambda worker: worker in self._ready)  # Those that are not set up yet go first.
        # A worker goes only once two updates in a row have found it surplus.
        for worker in self._pool.release(max(needed_before, self._workers_needed), idle):
            if worker in self._stagings:
                self._remove_worker(worker, evict=False)

    def _publish_metrics(self) -> None:
        self._rate_samples.append((self._now, self._stats.processed_bytes))
        then, bytes_then = self._rate_samples[0]
        rate = (self._stats.processed_bytes - bytes_then) / max(self._now - then, _UPDATE_SECONDS)
        gauges = {
            "objects": self._stage.total - self._stage.outside,
            "done_objects": self._objects_done,
            "failed_objects": self._stats.failed_objects(self._stage),
            "workers": len(self._ready),
            "source_bytes_per_second": rate if self._ready else 0,
        }
        sample = MetricsSample(str(self._begin.staging.store), self._stage.name, self._increments, gauges)
        self._increments = Counter()
        self._pool.publish(sample)

    def _suspend(self, control: SuspendControl) -> None:
        """Has the workers commit what they have computed, and waits for that while the grace period allows."""
        log.info(f"Suspending ({control.reason}): committing what is computed.")
        self._suspending = True
        for worker in list(self._ready):
            self._drain(worker)
        grace = self._settings.grace
        deadline = control.since + max(grace - _CLOSING_SECONDS, grace / 2)
        while self._draining and time.monotonic() < deadline and not control.urgent:
            self._poll()

    def _poll(self) -> None:
        """Trades messages with the workers once, and advances the pass's clock."""
        events = self._pool.poll(_POLL_SECONDS)
        # Time for which the driver itself was frozen counts against no worker.
        elapsed = min(time.monotonic() - self._last_poll, _MAX_STEP_SECONDS)
        self._last_poll = time.monotonic()
        self._now += elapsed
        if self._ready:
            self._stats.working_seconds += elapsed
        for worker, event in events:
            if worker in self._stagings:
                self._on_event(worker, event)
        self._progress.advance(0)

    def _on_event(self, worker: int, event: WorkerEvent) -> None:
        if isinstance(event, WorkerTaken):
            self._remove_worker(worker, evict=False)
        elif isinstance(event, WorkerDied):
            self._lose_worker(worker, event.fault, event.cause)
        elif isinstance(event, WorkerLeaving):
            if worker not in self._draining:
                log.info(f"Worker {worker} is leaving, as {event.cause}. Its tiles go to the others.")
            self._drain(worker)
        elif worker not in self._ready and (fault := self._setup_timeout(worker)):
            self._lose_worker(worker, fault, fault.summary)
        else:
            self._on_reply(worker, event)

    def _setup_timeout(self, worker: int) -> m.Fault | None:
        """The fault of a worker whose set-up has taken too long. The time counts from its first reply."""
        waited = self._now - self._first_reply_at.setdefault(worker, self._now)
        if waited <= setup_limit(self._settings):
            return None
        return m.Fault(f"The task's set-up took over {waited:.0f} s, and --tile-timeout applies to it too.")

    def _on_reply(self, worker: int, reply: m.Reply) -> None:
        self._stats.totals.update(reply.totals)
        self._increments.update(reply.totals)
        self._stats.spans += reply.spans
        self._stats.record_memory(reply.memory)
        if reply.totals.get("tiles"):
            self._schedule(s.Progressed(worker))
        for report in reply.reports:
            if worker in self._stagings:  # An earlier report may have removed it.
                self._on_report(worker, report)

    def _on_report(self, worker: int, report: m.Report) -> None:
        if isinstance(report, m.Ready):
            self._on_ready(worker, report)
        elif isinstance(report, m.Done):
            self._schedule(s.Finished(worker, self._index_of(report.unit)))
        elif isinstance(report, m.Dropped):
            self._schedule(s.Returned(worker, self._index_of(report.unit)))
        elif isinstance(report, m.Failed):
            index = self._index_of(report.unit)
            if report.written:
                self._announce_rewriting(index)
            self._schedule(s.Returned(worker, index, report.fault))
        elif isinstance(report, m.Notice):
            log.info(report.text)
        elif isinstance(report, m.Halted):
            self.halted = report
            self._remove_worker(worker, evict=True)
        elif isinstance(report, m.CtimesDiffer):
            self.ctimes_differ = True
        elif isinstance(report, m.Broken):
            self._begin.staging.check()  # If the run itself was fenced, that is the cause to raise.
            if report.fatal:
                raise FailedError(report.fault.summary)
            self._lose_worker(worker, report.fault, report.fault.summary)
        elif isinstance(report, m.Stopped):
            self._remove_worker(worker, evict=not self._suspending)

    def _on_ready(self, worker: int, ready: m.Ready) -> None:
        stats = self._stats
        self._ready.add(worker)
        self._setup_failures = 0
        # The summary says where the first stage decoded, since that reads the source, and where the last encoded.
        before = stats.workers.get(worker, ready)
        stats.workers[worker] = replace(
            ready, decode=before.decode or ready.decode, encode=ready.encode or before.encode
        )
        if len(self._ready) > len(stats.peak_devices):
            stats.peak_devices = [stats.workers[number].device for number in self._ready]
        if not self._suspending and worker not in self._draining:
            self._schedule(s.Joined(worker, ready.window))

    def _drain(self, worker: int) -> None:
        """Tells a worker to commit what it has computed, and then to stop."""
        if worker not in self._draining:
            self._draining.add(worker)
            self._schedule(s.Draining(worker))
            self._pool.send(worker, m.Finish())

    def _lose_worker(self, worker: int, fault: m.Fault | None, cause: str) -> None:
        """Removes a worker that has died, broken or timed out. Raises SetupError if none is able to start."""
        starting = worker not in self._ready
        self._increments["workers lost"] += 1
        self._remove_worker(worker, evict=True, fault=None if self._suspending else fault)
        if starting and fault:
            self._setup_failures += 1
            if self._setup_failures >= _SETUP_FAILURES and not self._ready:
                raise SetupError(f"The workers cannot start. {fault.summary}\n{fault.traceback}".strip())
        if not self._suspending and (self._ready or not starting):
            log.warning(f"Lost worker {worker}: {cause.rstrip('.')}. Its tiles will be computed again.")

    def _remove_worker(self, worker: int, *, evict: bool, fault: m.Fault | None = None) -> None:
        """Fences a worker, then credits it with whatever it recorded but did not live to report."""
        staging = self._stagings.pop(worker)
        self._ready.discard(worker)
        self._draining.discard(worker)
        self._schedule(s.Draining(worker))
        if evict:
            self._pool.evict(worker)
        with contextlib.suppress(FencedError):
            self._begin.staging.revoke(staging)
        if in_flight := self.scheduler.in_flight(worker):
            ledger = self._begin.ledger
            batches = [records["number"] for records in ledger.read(ledger.batch_names(staging))]
            recorded = np.concatenate([[-1], *batches])  # No stored object is -1, and there may be no batch.
            for index in in_flight:
                if np.isin(self._wanted_numbers(index), recorded).all():
                    self._schedule(s.Finished(worker, index))
        self._schedule(s.Lost(worker, fault))

    def _unit_at(self, index: int) -> int:
        return int(self._pending_units[index])

    def _index_of(self, unit: int) -> int:
        return bisect.bisect_left(self._pending_units, unit)

    def _objects(self, index: int) -> Box:
        """A unit's box in the grid of stored objects."""
        return self.tiling.unit_box(self._unit_at(index))

    def _wanted_numbers(self, index: int) -> Integers:
        """The numbers of a unit's stored objects that are not done."""
        objects = self._objects(index)
        return numbers_in_mask(objects, ~self._done[objects.slices()], self._done.shape)

    def _announce_rewriting(self, index: int) -> None:
        """Notes in the ledger that a unit which may have a record will be written again.

        Without that note, a kill could leave the second copy looking like an edit.
        """
        if not self._begin.comparing and index not in self._announced:
            self._announced.add(index)
            self._begin.ledger.publish(self._begin.staging, rewriting_notes(self._wanted_numbers(index)))

    def _schedule(self, event: s.Event) -> None:
        """Gives the scheduler an event, and carries out its instructions."""
        for instruction in self.scheduler.handle(event, self._now):
            if isinstance(instruction, s.Assign):
                self._pool.send(instruction.worker, self._work_command(instruction))
            elif isinstance(instruction, s.Complete):
                self._complete(instruction.unit)
            elif isinstance(instruction, s.WarnOfDuplicate):
                self._announce_rewriting(instruction.unit)
                # An earlier instruction may have evicted the other worker.
                if staging := self._stagings.get(instruction.other_worker):
                    self._pool.send(instruction.worker, m.Duplicate(self._unit_at(instruction.unit), staging))
            elif isinstance(instruction, s.Cancel):
                self._pool.send(instruction.worker, m.Drop(self._unit_at(instruction.unit)))
            elif isinstance(instruction, s.Evict):
                self._lose_worker(instruction.worker, instruction.fault, instruction.fault.summary)
            else:
                self._set_aside(instruction.unit, instruction.fault)

    def _work_command(self, assignment: s.Assign) -> m.Work:
        """The command for a unit, with the ctimes that its records must have, or the records to compare."""
        index = assignment.unit
        region = self._objects(index).slices()
        wanted = ~self._done[region]
        work = m.Work(self._unit_at(index), None if wanted.all() else wanted, assignment.decode_on_cpu)
        if self._begin.comparing:
            numbers = self._wanted_numbers(index)
            suspects = self._suspects[np.searchsorted(self._suspects["number"], numbers)]
            suspects["ctimes"] = 0 if self._ctimes is None else self._ctimes[numbers]
            return replace(work, suspects=suspects)
        if self._ctimes is None:
            return work
        return replace(work, ctimes=self._ctimes.reshape(self._done.shape)[region][wanted])

    def _complete(self, index: int) -> None:
        """Counts a unit as done."""
        region = self._objects(index).slices()
        newly_done = ~self._done[region]
        self._done[region] = True
        self._computed[region] |= newly_done
        count = int(newly_done.sum())
        self._objects_done += count
        self._stats.processed_bytes += count * self._object_bytes
        self._increments.update({"objects computed": count, "source bytes": count * self._object_bytes})
        self._progress.advance(count)
        self._warn_of_failures()

    def _set_aside(self, index: int, fault: m.Fault) -> None:
        """Counts a unit as failed."""
        objects = self._objects(index)
        undone = ~self._done[objects.slices()]
        box = self.tiling.element_box(objects)
        self._stats.failures.append(Failure(self._stage.name, box, int(undone.sum()), fault))
        pattern = error_pattern(fault.summary)
        if pattern not in self._error_patterns and len(self._error_patterns) < _LOGGED_ERRORS:
            self._error_patterns.add(pattern)
            self._held_warnings.append(f"Tile {box} is set aside: {fault.mention}")
        if self._objects_done:
            self._warn_of_failures()

    def _warn_of_failures(self) -> None:
        """Logs the new errors. That waits for a tile to succeed: if none does, the run soon ends with the same."""
        while self._held_warnings:
            log.warning(self._held_warnings.pop(0))


@contextlib.contextmanager
def _compacting(begin: m.Begin) -> Iterator[None]:
    """Keeps the ledger to few files, on a thread. Recent batches stay: they tell what a lost worker had recorded."""
    ended = threading.Event()

    def compact() -> None:
        older: list[str] = []
        while not ended.wait(_COMPACT_SECONDS):
            with contextlib.suppress(OSError, FencedError):
                begin.ledger.compact(begin.staging, older)
                older = begin.ledger.batch_names()

    thread = threading.Thread(target=compact, name="compact", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
