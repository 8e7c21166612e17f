"""One pass over a stage: the shell between the scheduler and a pool of workers."""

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
from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.cluster.pools.pool import NodeDraining, Pool, WorkerDied, WorkerEvent
from tilewright.core.control import Control
from tilewright.core.digest import Integers
from tilewright.core.errors import FailedError, FencedError
from tilewright.core.grid import Box, Mask, numbers_within
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.ledger import rewriting_notes
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.worker import messages as m

log = job_logger(__name__)

_SETUP_FAILURES = 3
_SETUP_SECONDS = 120.0  # Allowed even under a shorter tile timeout: a model may take long to load.
_POLL_SECONDS = 0.1
_WAITING_SECONDS = 15.0  # Workers take a few seconds to start, which needs no remark.
_REVIEW_SECONDS = 1.0
_RATE_REVIEWS = 10
_COMPACT_SECONDS = 60.0
_CLOSING_SECONDS = 2.0  # Of the grace period, kept for releasing the lease and stopping Ray.


class SetupError(FailedError):
    pass


def setup_error(fault: m.Fault) -> SetupError:
    return SetupError(f"The workers cannot start. {fault.summary}\n{fault.traceback}".strip())


def setup_limit(settings: EngineSettings) -> float:
    """The seconds that a task's set-up may take."""
    return math.inf if settings.tile_timeout is None else max(settings.tile_timeout, _SETUP_SECONDS)


class StageRunner:
    """Computes, or compares, the objects of a stage that are not done. No worker can write once `run` has returned."""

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
        self._ctimes, self._suspects = audited.ctimes, audited.audit.suspects
        self.halted: m.Halted | None = None  # Why a worker ended the pass early.
        self.ctimes_differ = False  # A worker's node sees other ctimes than the driver's.
        self._begin, self._stage, self._object_bytes = begin, stage, object_bytes
        self._pool, self._settings, self._stats, self._progress = pool, settings, stats, progress
        self.tiling = begin.tiling
        self._done = stage.done.reshape(self.tiling.layout.grid)
        self._computed = stage.computed.reshape(self._done.shape)
        self._units = self.tiling.pending(stage.done)  # The scheduler deals in places in this list.
        self.scheduler = s.Scheduler(len(self._units), settings.tile_timeout)
        self._stagings: dict[int, Staging] = {}
        self._first_heard: dict[int, float] = {}
        self._ready: set[int] = set()
        self._finishing: set[int] = set()
        self._noted: set[int] = set()  # Units whose rewriting the ledger announces.
        self._suspending = False
        self._setup_failures = 0
        self._now = 0.0
        self._clock = time.monotonic()
        self._needed = self.scheduler.remaining + 1  # Workers, as of the last review.
        self._added: Counter[str] = Counter()  # Since the last review.
        self._objects_done = int(stage.done.sum()) - stage.outside
        self._history = deque([(0.0, stats.processed)], maxlen=_RATE_REVIEWS + 1)

    def run(self, control: Control, heed: Callable[[], None]) -> None:
        """`heed` is called often. It may raise, or ask `control` to suspend."""
        with _compacting(self._begin):
            try:
                self._work(control, heed)
                if not (self.scheduler.finished or self.halted):
                    self._suspend(control)
            finally:
                for worker in list(self._stagings):
                    self._pool.send(worker, m.Finish())
                    self._dismiss(worker, evict=bool(self.scheduler.flight(worker)))
                self._pool.release(0, idle=())
                self._publish()

    def _work(self, control: Control, heed: Callable[[], None]) -> None:
        ticked, reviewed, staffed, told = 0.0, 0.0, 0.0, False
        while not self.scheduler.finished:
            heed()
            if control.reason or self.halted:
                return
            if self._now - reviewed >= _REVIEW_SECONDS:
                reviewed = self._now
                self._release_surplus()
                self._publish()
            workers = self._pool.workers(min(self.scheduler.remaining, self._needed))
            for worker in workers:
                if worker not in self._stagings:
                    self._stagings[worker] = staging = self._begin.staging.delegate(secrets.token_hex(6))
                    self._pool.send(worker, replace(self._begin, staging=staging))
                    ticked = -math.inf
            if self._now - ticked >= _POLL_SECONDS:
                ticked = self._now
                self._handle(s.Tick(len(workers)))
            self._poll()
            if self._ready or self._pool.is_taken():
                staffed, told = self._now, False
            elif not told and self._now - staffed > _WAITING_SECONDS:
                kind = "GPU" if self._pool.gpu else "CPU"
                log.warning(f"No worker is ready. Waiting for a free {kind}, or for the task's set-up.")
                told = True

    def _release_surplus(self) -> None:
        """Keeps the busy workers, one for each unit that waits, and one more to stand in for a straggler."""
        flights = {worker: self.scheduler.flight(worker) for worker in self._stagings}
        waiting = max(self.scheduler.remaining - len(set().union(*flights.values())), 0)
        before, self._needed = self._needed, sum(map(bool, flights.values())) + waiting + 1
        idle = [worker for worker, flight in flights.items() if not flight and worker not in self._finishing]
        for worker in self._pool.release(max(before, self._needed), sorted(idle, key=self._ready.__contains__)):
            if worker in self._stagings:
                self._dismiss(worker, evict=False)

    def _publish(self) -> None:
        self._history.append((self._now, self._stats.processed))
        since, processed = self._history[0]
        rate = (self._stats.processed - processed) / max(self._now - since, _REVIEW_SECONDS)
        levels = {
            "objects": self._stage.total - self._stage.outside,
            "done_objects": self._objects_done,
            "failed_objects": self._stats.failed(self._stage),
            "workers": len(self._ready),
            "source_bytes_per_second": rate if self._ready else 0,
        }
        added, self._added = self._added, Counter()
        self._pool.publish(MetricsSample(str(self._begin.staging.store), self._stage.name, added, levels))

    def _suspend(self, control: Control) -> None:
        log.info(f"Suspending ({control.reason}): committing what is computed.")
        self._suspending = True
        for worker in list(self._ready):
            self._drain(worker)
        grace = self._settings.grace
        deadline = control.since + max(grace - _CLOSING_SECONDS, grace / 2)
        while self._finishing and time.monotonic() < deadline and not control.urgent:
            self._poll()

    def _poll(self) -> None:
        news = self._pool.poll(_POLL_SECONDS)
        # Time for which the driver itself was frozen counts against no worker.
        passed, self._clock = min(time.monotonic() - self._clock, 2.0), time.monotonic()
        self._now += passed
        self._stats.working += passed if self._ready else 0
        for worker, item in news:
            if worker in self._stagings:
                self._hear(worker, item)
        self._progress.advance(0)

    def _hear(self, worker: int, news: WorkerEvent) -> None:
        if isinstance(news, WorkerDied):
            self._lose(worker, news.fault, news.cause)
        elif isinstance(news, NodeDraining):
            log.info(f"The node of worker {worker} is draining. Its tiles go to the others.")
            self._drain(worker)
        else:
            if worker not in self._ready and self._set_up_too_long(worker):
                return
            stats = self._stats
            stats.totals.update(news.totals)
            self._added.update(news.totals)
            stats.spans += news.spans
            stats.memory |= {kind: max(held, stats.memory.get(kind, 0)) for kind, held in news.memory.items()}
            if news.totals.get("tiles"):
                self._handle(s.Progressed(worker))
            for report in news.reports:
                if worker in self._stagings:
                    self._read(worker, report)

    def _set_up_too_long(self, worker: int) -> bool:
        waited = self._now - self._first_heard.setdefault(worker, self._now)
        if waited <= setup_limit(self._settings):
            return False
        fault = m.Fault(f"The task's set-up took over {waited:.0f} s, and --tile-timeout applies to it too.")
        self._lose(worker, fault, fault.summary)
        return True

    def _read(self, worker: int, report: m.Report) -> None:
        if isinstance(report, m.Ready):
            self._join(worker, report)
        elif isinstance(report, m.Done | m.Dropped | m.Failed):
            place = bisect.bisect_left(self._units, report.unit)
            fault = report.fault if isinstance(report, m.Failed) else None
            if isinstance(report, m.Failed) and report.written:
                self._note_rewriting(place)
            self._handle(s.Finished(worker, place) if isinstance(report, m.Done) else s.Returned(worker, place, fault))
        elif isinstance(report, m.Notice):
            log.info(report.text)
        elif isinstance(report, m.Halted):
            self.halted = report
            self._dismiss(worker, evict=True)
        elif isinstance(report, m.CtimesDiffer):
            self.ctimes_differ = True
        elif isinstance(report, m.Broken):
            self._begin.staging.check()
            if report.fatal:
                raise FailedError(report.fault.summary)
            self._lose(worker, report.fault, report.fault.summary)
        elif isinstance(report, m.Stopped):
            self._dismiss(worker, evict=not self._suspending)

    def _join(self, worker: int, ready: m.Ready) -> None:
        stats = self._stats
        self._ready.add(worker)
        self._setup_failures = 0
        before = stats.workers.get(worker, ready)  # Of a job's stages, the first reads the source.
        stats.workers[worker] = replace(
            ready, decode=before.decode or ready.decode, encode=ready.encode or before.encode
        )
        if len(self._ready) > len(stats.most_workers):
            stats.most_workers = [stats.workers[each].device for each in self._ready]
        if not self._suspending and worker not in self._finishing:
            self._handle(s.Joined(worker, ready.window))

    def _drain(self, worker: int) -> None:
        if worker not in self._finishing:
            self._finishing.add(worker)
            self._handle(s.Draining(worker))
            self._pool.send(worker, m.Finish())

    def _lose(self, worker: int, fault: m.Fault | None, cause: str) -> None:
        starting = worker not in self._ready
        self._added["workers lost"] += 1
        self._dismiss(worker, evict=True, fault=None if self._suspending else fault)
        if starting and fault:
            self._setup_failures += 1
            if self._setup_failures >= _SETUP_FAILURES and not self._ready:
                raise setup_error(fault)
        if not self._suspending and (self._ready or not starting):
            log.warning(f"Lost worker {worker}: {cause.rstrip('.')}. Its tiles will be computed again.")

    def _dismiss(self, worker: int, *, evict: bool, fault: m.Fault | None = None) -> None:
        """Fences a worker, then credits it with whatever it recorded but did not live to report."""
        staging, ledger = self._stagings.pop(worker), self._begin.ledger
        self._ready.discard(worker)
        self._finishing.discard(worker)
        self._handle(s.Draining(worker))
        if evict:
            self._pool.evict(worker)
        with contextlib.suppress(FencedError):
            self._begin.staging.revoke(staging)
        if flight := self.scheduler.flight(worker):
            recorded = np.concatenate([[-1], *(records["number"] for records in ledger.read(ledger.names(staging)))])
            for place in flight:
                if np.isin(self._wanted(place), recorded).all():
                    self._handle(s.Finished(worker, place))
        self._handle(s.Lost(worker, fault))

    def _objects(self, place: int) -> Box:
        return self.tiling.objects(int(self._units[place]))

    def _wanted(self, place: int) -> Integers:
        """The numbers of a unit's objects that are not done."""
        objects = self._objects(place)
        return numbers_within(objects, ~self._done[objects.slices()], self._done.shape)

    def _note_rewriting(self, place: int) -> None:
        """Before a unit that may have a record is written again, lest a kill leave that looking like an edit."""
        if not self._begin.comparing and place not in self._noted:
            self._noted.add(place)
            self._begin.ledger.publish(self._begin.staging, rewriting_notes(self._wanted(place)))

    def _work_order(self, order: s.Assign, objects: Box, wanted: Mask) -> m.Work:
        work = m.Work(int(self._units[order.unit]), None if wanted.all() else wanted, order.decode_on_cpu)
        if self._begin.comparing:
            numbers = self._wanted(order.unit)
            suspects = self._suspects[np.searchsorted(self._suspects["number"], numbers)]
            suspects["ctimes"] = 0 if self._ctimes is None else self._ctimes[numbers]
            return replace(work, suspects=suspects)
        if self._ctimes is None:
            return work
        return replace(work, ctimes=self._ctimes.reshape(self._done.shape)[objects.slices()][wanted].tolist())

    def _handle(self, event: s.Event) -> None:
        for order in self.scheduler.handle(event, self._now):
            if isinstance(order, s.Evict):
                self._lose(order.worker, order.fault, order.fault.summary)
                continue
            unit, objects = int(self._units[order.unit]), self._objects(order.unit)
            wanted = ~self._done[objects.slices()]
            if isinstance(order, s.Assign):
                self._pool.send(order.worker, self._work_order(order, objects, wanted))
            elif isinstance(order, s.Warn):
                self._note_rewriting(order.unit)
                if staging := self._stagings.get(order.rival):  # An earlier order may have evicted it.
                    self._pool.send(order.worker, m.Duplicate(unit, staging))
            elif isinstance(order, s.Cancel):
                self._pool.send(order.worker, m.Drop(unit))
            elif isinstance(order, s.Complete):
                self._done[objects.slices()] = True
                self._computed[objects.slices()] |= wanted
                count = int(wanted.sum())
                self._objects_done += count
                self._stats.processed += count * self._object_bytes
                self._added.update({"objects computed": count, "source bytes": count * self._object_bytes})
                self._progress.advance(count)
            else:
                box = self.tiling.cells(objects)
                self._stats.failures.append(Failure(self._stage.name, box, int(wanted.sum()), order.fault))
                if len(self._stats.failures) <= 5:
                    log.warning(f"Tile {box} is set aside: {order.fault.summary}")


@contextlib.contextmanager
def _compacting(begin: m.Begin) -> Iterator[None]:
    """Keeps the ledger to few files. Recent batches stay, since they tell what a lost worker had recorded."""
    ended = threading.Event()

    def compact() -> None:
        older: list[str] = []
        while not ended.wait(_COMPACT_SECONDS):
            with contextlib.suppress(OSError, FencedError):
                begin.ledger.compact(begin.staging, older)
                older = begin.ledger.names()

    thread = threading.Thread(target=compact, name="compact", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
