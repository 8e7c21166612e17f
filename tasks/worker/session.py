"""A worker's state for one stage, shared by the thread that talks to the driver and the threads that do the work."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.compute.context import StopSignal
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.pipeline import Pipeline
from tilewright.tasks.worker.source_comparison import ComparisonPipeline
from tilewright.tasks.worker.visibility import require_visible

# A worker that has not heard from its driver for longer starts no tile: others may have been given its units.
_MAX_SILENCE_SECONDS = 3.0


class Session:
    """The state of one Begin or CheckHalos: its unfinished units, and the reports that wait for the driver.

    It outlives a pipeline that has to shrink, and gives the next one the units that are left.
    """

    def __init__(self, number: int, *, tracing: bool) -> None:
        self.number = number
        self.meter = Meter(tracing=tracing)
        self._reported = threading.Condition()  # Guards `_reports`.
        self._reports: list[m.Report] = []
        self._command_lock = threading.Lock()  # So that no command is lost while a pipeline starts or ends.
        self._unfinished: dict[int, m.Work] = {}  # By unit.
        self._pipeline: Pipeline | ComparisonPipeline | None = None
        self._check_stop: StopSignal | None = None  # The stop flag of a halo check. A pipeline has its own.
        self._finishing = False
        self.announced: m.Ready | None = None  # That of the latest pipeline. Only the first is reported.
        self._last_contact = time.monotonic()
        self._contact_in_doubt = False

    def handle(self, command: m.Work | m.Duplicate | m.Drop | m.Finish) -> None:
        """Passes a command to the pipeline. Work and Finish are also kept for one that starts later."""
        with self._command_lock:
            pipeline = self._pipeline
            if isinstance(command, m.Work):
                self._unfinished[command.unit] = command
                if pipeline:
                    pipeline.submit(command)
            elif isinstance(command, m.Finish):
                self._finishing = True
                if self._check_stop:
                    self._check_stop.request()
                if pipeline:
                    pipeline.finish()
            elif pipeline and isinstance(command, m.Duplicate):
                pipeline.add_duplicate(command)
            elif pipeline:
                pipeline.drop(command.unit)

    def require_visible(self, begin: m.Begin, stage: Stage) -> None:
        """Raises unless this node sees the driver's stores, and reports it if their ctimes differ."""
        if not require_visible(begin, stage):
            self.report(m.CtimesDiffer())

    @contextlib.contextmanager
    def stop_on_finish(self, stop: StopSignal) -> Iterator[None]:
        """Makes a Finish command raise this flag, for work outside a pipeline."""
        with self._command_lock:
            self._check_stop = stop
            if self._finishing:
                stop.request()
        try:
            yield
        finally:
            stop.close()

    def run_pipeline(self, pipeline: Pipeline | ComparisonPipeline) -> m.Ending:
        """Gives a pipeline the unfinished units, and runs it on this thread until it ends."""
        with self._command_lock:
            if self._finishing:
                return "finished"
            self._pipeline = pipeline
            for work in list(self._unfinished.values()):
                pipeline.submit(work)
        if not self.announced:
            self.report(pipeline.ready)
        elif pipeline.ready.encode != self.announced.encode:
            self.report(m.Notice(f"A worker now encodes on the {pipeline.ready.encode}, to suit its memory."))
        self.announced = pipeline.ready
        try:
            return pipeline.run(self.is_in_contact)
        finally:
            with self._command_lock:
                self._pipeline = None

    def report(self, report: m.Report) -> None:
        """Queues a report for the driver. Any thread may call it."""
        with self._reported:
            if isinstance(report, m.Done | m.Failed | m.Dropped):
                self._unfinished.pop(report.unit, None)
            self._reports.append(report)
            self._reported.notify_all()

    def is_in_contact(self) -> bool:
        """Whether the driver has been heard from so lately that this worker's units are still its own."""
        return time.monotonic() - self._last_contact < _MAX_SILENCE_SECONDS

    def take_reports(self, wait: float) -> list[m.Report]:
        """Takes the queued reports, waiting up to `wait` seconds for one. This counts as contact with the driver."""
        # The first call after a silence may have been sent before it, so only the next brings the news.
        self._contact_in_doubt = not (self.is_in_contact() or self._contact_in_doubt)
        if self._contact_in_doubt:
            wait = 0
        else:
            self._last_contact = time.monotonic()
        with self._reported:
            self._reported.wait_for(lambda: self._reports, wait)
            reports, self._reports = self._reports, []
        return reports
