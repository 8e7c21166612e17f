"""Runs the jobs of many arrays on one pool. Each has its own checkpoint, and one that fails stops no other.

The run counts as refused only if every source is, and stops early if a task's set-up fails alike for three. A task's
class is built once on each worker for all sources of one type and rank.
"""

import contextlib
import contextvars
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.cluster.driver.outcome import output_result, problem_text, run_result
from tilewright.cluster.driver.summary import closing_lines
from tilewright.cluster.engine.engine import Engine
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import SetupError
from tilewright.cluster.pools.pool import Pool
from tilewright.cluster.pools.sharing import PoolView, SharedPool
from tilewright.core.control import SuspendControl, suspension
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError, refusing_unreadable
from tilewright.core.logs import job_logger, naming_output
from tilewright.core.result import Result
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.request import PlannedJob

log = job_logger(__name__)

_AHEAD = 2  # Jobs beyond the number of workers, so that opening and closing outputs keeps no worker waiting.
_SAME_SETUP_ERRORS = 3


class Batch:
    """The jobs of one run. Each runs on a thread of its own, with workers that it borrows from the pool."""

    def __init__(
        self,
        planned_jobs: Sequence[PlannedJob],
        pool: Pool,
        settings: EngineSettings,
        control: SuspendControl,
        progress: Progress,
    ) -> None:
        self._planned, self._settings, self._control, self._progress = planned_jobs, settings, control, progress
        self._jobs = [(planned, planned.job) for planned in planned_jobs if planned.job and not planned.error]
        self._shared_pool = SharedPool(pool, len(self._jobs))
        self._lock = threading.Lock()  # For the stats, the progress and the set-up errors.
        self._running = 0
        self._setup_errors: Counter[str] = Counter()
        self._crash: BaseException | None = None
        self.stats = RunStats()

    def run(self, command: str | None, began: float) -> Result:
        """Runs the jobs. Returns only if every output is complete."""
        status = RunStatus(command=command, batch=(time.time_ns(), len(self._planned)))  # So that `status` misses none.
        total = sum(stage.target.layout.total for _, job in self._jobs for stage in job.stages)
        size = sum(job.stages[0].input_bytes for _, job in self._jobs)
        self._progress.begin(f"{len(self._planned):,} arrays", 0, max(total, 1), size / max(total, 1), "chunk")
        try:
            for planned, job in self._jobs:
                self._wait_for(lambda: self._running < self._shared_pool.worker_count + _AHEAD)
                if self._control.reason or self._crash or self._setup_keeps_failing:
                    break
                self._start(planned, job, status)
        except BaseException:
            self._control.suspend("an error")
            raise
        finally:
            self._wait_for(lambda: not self._running)
            self._progress.end()
        if self._crash:
            raise self._crash
        return self._conclude(command, time.monotonic() - began)

    @property
    def _setup_keeps_failing(self) -> bool:
        """Whether so many jobs could not set up their workers, for one cause, that the rest would fail too."""
        with self._lock:
            return max(self._setup_errors.values(), default=0) >= _SAME_SETUP_ERRORS

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds, and counts the time for which workers are busy meanwhile."""
        while True:
            since = time.monotonic()
            with self._shared_pool.changed:
                if condition():
                    return
                self._shared_pool.changed.wait(0.2)
            if self._shared_pool.is_working:
                self.stats.working_seconds += time.monotonic() - since

    def _start(self, planned: PlannedJob, job: Job, status: RunStatus) -> None:
        """Starts a job's thread."""
        # The job needs this to end, so it is counted first, and only if it has started.
        with self._shared_pool.changed:
            arguments = self._work, planned, job, self._shared_pool.start_job(), status
            threading.Thread(target=contextvars.copy_context().run, args=arguments, name="job", daemon=True).start()
            self._running += 1

    def _work(self, planned: PlannedJob, job: Job, pool_view: PoolView, status: RunStatus) -> None:
        """The body of a job's thread. An unexpected error suspends the other jobs, and `run` raises it."""
        try:
            with contextlib.closing(pool_view), naming_output(planned.path):
                self._run_job(planned, job, pool_view, status)
        except BaseException as error:
            self._crash = self._crash or error
            self._control.suspend("an error")
        finally:
            with self._shared_pool.changed:
                self._running -= 1
                self._shared_pool.changed.notify_all()

    def _run_job(self, planned: PlannedJob, job: Job, pool_view: PoolView, status: RunStatus) -> None:
        """Runs one array's job, and notes its outcome."""
        stats = RunStats()
        progress = _JobProgress(self._progress, self._lock, lambda: stats)
        try:
            with refusing_unreadable():
                engine = Engine(job, pool_view, replace(self._settings, tile=planned.tile), self._control, progress)
                stats = engine.stats
                engine.run(status)
        except TilewrightError as error:
            planned.error = error
            if not (self._control.reason and isinstance(error, SuspendedError)):
                log.warning(str(error).partition("\n")[0])
        state, message = (planned.error.state, str(planned.error)) if planned.error else ("complete", None)
        outcome = output_result(stats, planned.path, state, status.command, message)
        planned.outcome = outcome if planned.error else planned.conclude(outcome)
        with self._lock:
            progress.count_reused()
            self.stats.merge(stats)
            if isinstance(planned.error, SetupError):
                self._setup_errors[str(planned.error)] += 1

    def _conclude(self, command: str | None, seconds: float) -> Result:
        """Logs the summary, and returns the run's result or raises its error."""
        outputs = [planned.result(command) for planned in self._planned]
        states = Counter(output.state for output in outputs)
        problems = [output for output in outputs if output.error is not None]
        error: TilewrightError | None = None
        if self._control.reason and states["complete"] + states["failed"] + states["refused"] < len(outputs):
            error = suspension(self._control.reason)
        elif problems:
            text = problem_text(problems, len(outputs) - states["complete"], len(outputs))
            if states["refused"] == len(outputs):
                error = RefusedError(text)
            elif states["failed"] or states["refused"]:
                error = FailedError(text)
            else:  # Other runs hold the rest.
                error = SuspendedError(text)
        del self.stats.peak_devices[self._shared_pool.peak_worker_count :]  # A replaced worker is not one more device.
        state = error.state if error else "complete"
        result = run_result(self.stats, outputs, state, seconds, str(error) if error else None)
        log.info("\n".join(closing_lines(result, self.stats, "chunks")))
        if error:
            error.result = result
            raise error
        return result


class _JobProgress(Progress):
    """Adds one job's progress to the whole run's."""

    def __init__(self, progress: Progress, lock: threading.Lock, stats: Callable[[], RunStats]) -> None:
        self._progress, self._lock, self._stats = progress, lock, stats
        self._done = 0

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        with self._lock:
            self.count_reused()

    def advance(self, objects: int) -> None:
        with self._lock:
            self._done += objects
            self._progress.advance(objects)

    def count_reused(self) -> None:
        """Counts what was done without computing."""
        done = sum(int(stage.done.sum()) for stage in self._stats().stages)
        self._progress.skip(done - self._done)
        self._done = done
