"""Runs the jobs of many arrays on one pool. Each has its own checkpoint, and one that fails stops no other."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright._terminal.progress import Display
from tilewright.cluster.driver import outcome as _outcome
from tilewright.cluster.driver.summary import closing_lines
from tilewright.cluster.engine.engine import Engine
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import SetupError
from tilewright.cluster.pools.pool import Pool
from tilewright.cluster.pools.sharing import Lender, Loan
from tilewright.core.control import Control
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError, refusing_unreadable
from tilewright.core.formatting import format_some
from tilewright.core.grid import Shape
from tilewright.core.result import OutputResult, Result
from tilewright.tasks.compute.job import Job

_AHEAD = 2  # Jobs beyond the number of workers, so that opening and closing outputs keeps no worker waiting.
_SAME_SETUP_ERRORS = 3


@dataclass
class PlannedJob:
    """One array of a run. It has a job, unless it was refused."""

    path: str
    job: Job | None = None
    tile: Shape | None = None
    error: TilewrightError | None = None
    outcome: OutputResult | None = None


class Batch:
    def __init__(
        self, items: Sequence[PlannedJob], pool: Pool, options: EngineSettings, control: Control, display: Display
    ) -> None:
        self._items, self._options, self._control, self._display = items, options, control, display
        self._jobs = [(item, item.job) for item in items if item.job and not item.error]
        self._lender = Lender(pool, len(self._jobs))
        self._lock = threading.Lock()
        self._running = 0
        self._setup_errors: Counter[str] = Counter()
        self._crash: BaseException | None = None
        self.stats = RunStats()

    def run(self, notes: dict[str, Any], began: float) -> Result:
        """Returns only if every output is complete."""
        notes = {**notes, "batch": [time.time_ns(), len(self._items)]}  # So that `status` misses none of them.
        total = sum(stage.target.layout.total for _, job in self._jobs for stage in job.stages)
        size = sum(job.stages[0].input_bytes for _, job in self._jobs)
        self._display.begin(f"{len(self._items):,} arrays", 0, max(total, 1), size / max(total, 1), "chunk")
        try:
            for item, job in self._jobs:
                self._wait_for(lambda: self._running < self._lender.size + _AHEAD)
                if self._control.reason or self._crash or self._hopeless:
                    break
                self._start(item, job, notes)
        except BaseException:
            self._control.suspend("an error")
            raise
        finally:
            self._wait_for(lambda: not self._running)
            self._display.close()
        if self._crash:
            raise self._crash
        return self._conclude(notes["command"], time.monotonic() - began)

    @property
    def _hopeless(self) -> bool:
        with self._lock:
            return max(self._setup_errors.values(), default=0) >= _SAME_SETUP_ERRORS

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while True:
            since = time.monotonic()
            with self._lender.changed:
                if condition():
                    return
                self._lender.changed.wait(0.2)
            self.stats.working += time.monotonic() - since if self._lender.at_work else 0

    def _start(self, item: PlannedJob, job: Job, notes: dict[str, Any]) -> None:
        with self._lender.changed:  # The job needs this to end, so it is counted first, and only if it has started.
            arguments = item, job, self._lender.open(), notes
            threading.Thread(target=self._work, args=arguments, name="job", daemon=True).start()
            self._running += 1

    def _work(self, item: PlannedJob, job: Job, loan: Loan, notes: dict[str, Any]) -> None:
        """The body of a job's thread. An unexpected error suspends the other jobs, and `run` raises it."""
        try:
            with contextlib.closing(loan):
                self._run_job(item, job, loan, notes)
        except BaseException as error:
            self._crash = self._crash or error
            self._control.suspend("an error")
        finally:
            with self._lender.changed:
                self._running -= 1
                self._lender.changed.notify_all()

    def _run_job(self, item: PlannedJob, job: Job, loan: Loan, notes: dict[str, Any]) -> None:
        """Runs one array's job, and notes its outcome."""
        stats = RunStats()
        watcher = _Watcher(self._display, self._lock, item.path, lambda: stats)
        try:
            with refusing_unreadable():
                engine = Engine(job, loan, replace(self._options, tile=item.tile), self._control, watcher)
                stats = engine.stats
                engine.run(notes)
        except TilewrightError as error:
            item.error = error
            if not (self._control.reason and isinstance(error, SuspendedError)):
                watcher.say(str(error).partition("\n")[0])
        state, message = (item.error.state, str(item.error)) if item.error else ("complete", None)
        item.outcome = _outcome.output_of(stats, item.path, state, notes["command"], message)
        with self._lock:
            watcher.settle()
            self.stats.absorb(stats)
            if isinstance(item.error, SetupError):
                self._setup_errors[str(item.error)] += 1

    def _conclude(self, command: str | None, seconds: float) -> Result:
        outputs = [item.outcome or unbegun(item, command) for item in self._items]
        states = Counter(output.state for output in outputs)
        problems = [output for output in outputs if output.error is not None]
        error: TilewrightError | None = None
        if self._control.reason and states["complete"] + states["failed"] + states["refused"] < len(outputs):
            error = SuspendedError(f"Suspended by {self._control.reason}. Run the same command to continue.")
        elif problems:
            held = not (states["failed"] or states["refused"])
            kind = SuspendedError if held else RefusedError if states["refused"] == len(outputs) else FailedError
            error = kind(problem_text(problems, len(outputs) - states["complete"], len(outputs)))
        del self.stats.most_workers[self._lender.most :]  # Replacements are no further devices.
        state = error.state if error else "complete"
        result = _outcome.result_of(self.stats, outputs, state, seconds, str(error) if error else None)
        self._display.say("\n".join(closing_lines(result, self.stats, "chunk")))
        if error:
            error.result = result
            raise error
        return result


def require_some(items: Sequence[PlannedJob]) -> None:
    """Refuses a run whose arrays are all refused."""
    errors = [item.error for item in items if item.error]
    if len(errors) == len(items):
        if len({str(error) for error in errors}) == 1:
            raise errors[0]
        raise RefusedError(problem_text([unbegun(item, None) for item in items], len(items), len(items)))


def unbegun(item: PlannedJob, command: str | None) -> OutputResult:
    state, message = (item.error.state, str(item.error)) if item.error else ("suspended", None)
    return OutputResult(item.path, state, [], command=command, error=message)


def problem_text(problems: Sequence[OutputResult], unfinished: int, total: int) -> str:
    """Each different problem once, with the first output that it befell."""
    paths: dict[str, list[str]] = {}
    for output in problems:
        paths.setdefault(str(output.error), []).append(output.path)
    lines = [f"{unfinished:,} of {total:,} outputs are not complete."]
    for error, each in list(paths.items())[:20]:
        where = format_some(each, len(each), 1)
        lines.append(error if error.startswith(f"{where} ") else f"{where}: {error}")
    return "\n".join(lines + ["--json lists the rest."] * (len(paths) > 20))


class _Watcher:
    """Adds one job's progress to the whole run's."""

    def __init__(self, display: Display, lock: threading.Lock, path: str, stats: Callable[[], RunStats]) -> None:
        self._display, self._lock, self._path, self._stats = display, lock, path, stats
        self._done = 0

    def say(self, text: str) -> None:
        self._display.say(f"{self._path}: {text}")

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        with self._lock:
            self.settle()

    def advance(self, objects: int) -> None:
        with self._lock:
            self._done += objects
            self._display.advance(objects)

    def settle(self) -> None:
        """Counts what was done without computing."""
        done = sum(int(stage.done.sum()) for stage in self._stats().stages)
        self._display.skip(done - self._done)
        self._done = done
