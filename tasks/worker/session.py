"""A worker's state for one Begin or Check command, shared by the thread that talks to the driver and the others."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.context import Stop
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.pipeline import Pipeline
from tilewright.tasks.worker.source_comparison import Comparison
from tilewright.tasks.worker.visibility import require_visible

# A worker that has not heard from its driver for longer starts no tile: others may have been given its units.
_TRUSTED_SECONDS = 3.0


class Session:
    """One Begin: its unfinished work, which outlives a pipeline that has to shrink, and its reports."""

    def __init__(self, number: int, *, tracing: bool) -> None:
        self.number = number
        self.meter = Meter(tracing=tracing)
        self._changed = threading.Condition()
        self._reports: list[m.Report] = []
        self._steering = threading.Lock()
        self._work: dict[int, m.Work] = {}
        self._pipeline: Pipeline | Comparison | None = None
        self._stop: Stop | None = None  # Of a check.
        self._finishing = False
        self.announced: m.Ready | None = None
        self._heard = time.monotonic()
        self._doubted = False

    def obey(self, command: m.Work | m.Duplicate | m.Drop | m.Finish) -> None:
        with self._steering:
            pipeline = self._pipeline
            if isinstance(command, m.Work):
                self._work[command.unit] = command
                if pipeline:
                    pipeline.submit(command)
            elif isinstance(command, m.Finish):
                self._finishing = True
                if self._stop:
                    self._stop.request()
                if pipeline:
                    pipeline.finish()
            elif pipeline and isinstance(command, m.Duplicate):
                pipeline.add_rival(command)
            elif pipeline:
                pipeline.drop(command.unit)

    def require_visible(self, begin: m.Begin, stage: Stage) -> None:
        if not require_visible(begin, stage):
            self.report(m.CtimesDiffer())

    @contextlib.contextmanager
    def stopping(self, stop: Stop) -> Iterator[None]:
        """Has a Finish raise this flag, for work outside a pipeline."""
        with self._steering:
            self._stop = stop
            if self._finishing:
                stop.request()
        try:
            yield
        finally:
            stop.retire()

    def serve(self, pipeline: Pipeline | Comparison) -> m.Ending:
        with self._steering:
            if self._finishing:
                return "finished"
            self._pipeline = pipeline
            for work in list(self._work.values()):
                pipeline.submit(work)
        if not self.announced:
            self.report(pipeline.ready)
        elif pipeline.ready.encode != self.announced.encode:
            self.report(m.Notice(f"A worker now encodes on the {pipeline.ready.encode}, to suit its memory."))
        self.announced = pipeline.ready
        try:
            return pipeline.run(self.is_current)
        finally:
            with self._steering:
                self._pipeline = None

    def report(self, report: m.Report) -> None:
        with self._changed:
            if isinstance(report, m.Done | m.Failed | m.Dropped):
                self._work.pop(report.unit, None)
            self._reports.append(report)
            self._changed.notify_all()

    def is_current(self) -> bool:
        return time.monotonic() - self._heard < _TRUSTED_SECONDS

    def take(self, wait: float) -> list[m.Report]:
        # The first call after a silence may have been sent before it, so only the next brings the news.
        self._doubted = not (self.is_current() or self._doubted)
        if self._doubted:
            wait = 0
        else:
            self._heard = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._reports, wait)
            reports, self._reports = self._reports, []
        return reports
