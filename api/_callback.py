"""Passes a run's progress to a function of the caller's."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.engine.progress import Progress
from tilewright.core.control import SuspendControl
from tilewright.core.errors import RefusedError, SuspendedError

_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class ProgressUpdate:
    """How far one stage of a run has got."""

    stage: str  # Its name. A run of many arrays is one stage, such as "12 arrays".
    done: int  # What earlier runs did counts too.
    total: int
    unit: str  # What is counted: "chunk", "shard" or "table".


ProgressCallback = Callable[[ProgressUpdate], object]


@contextlib.contextmanager
def calling_back(callback: ProgressCallback | None, display: Progress) -> Iterator[Progress]:
    """Gives what a run reports its progress to. If the callback raises, the run suspends, and that is raised here."""
    if callback is None:
        yield display
        return
    if not callable(callback):
        raise RefusedError(f"progress takes a function of one argument, such as print, not {callback!r}.")
    with suspending() as control:
        progress = _CallbackProgress(callback, display, control)
        try:
            yield progress
            progress.end()
            outcome = "The run had finished."
        except SuspendedError:
            if not progress.error:
                raise
            outcome = "The run was suspended, and its finished chunks are kept. The same call resumes it."
        if progress.error:
            progress.error.add_note(f"This was raised by the progress callback. {outcome}")
            raise progress.error


class _CallbackProgress(Progress):
    """Passes the counts on to a display, and to the callback: at a stage's start and end, and as they change."""

    def __init__(self, callback: ProgressCallback, display: Progress, control: SuspendControl) -> None:
        self._callback = callback
        self._display = display
        self._control = control
        self._latest: ProgressUpdate | None = None
        self._reported: ProgressUpdate | None = None
        self._reported_at = 0.0
        self.error: BaseException | None = None  # What the callback has raised. It is then not called again.

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        self._report()
        self._display.begin(name, done, total, object_bytes, noun)
        self._latest = ProgressUpdate(name, int(done), int(total), noun)
        self._report()

    def advance(self, objects: int) -> None:
        self._display.advance(objects)
        self._count(objects)

    def skip(self, objects: int) -> None:
        self._display.skip(objects)
        self._count(objects)

    def end(self) -> None:
        self._display.end()
        self._report()

    def _count(self, objects: int) -> None:
        if self._latest and objects:
            self._latest = replace(self._latest, done=self._latest.done + int(objects))
        if time.monotonic() - self._reported_at >= _INTERVAL_SECONDS:
            self._report()

    def _report(self) -> None:
        """Calls the callback, if there is any news."""
        if self.error or self._latest is None or self._latest == self._reported:
            return
        self._reported = self._latest
        try:
            self._callback(self._latest)
        except BaseException as error:  # Raised from here, it would cost the tiles that are in flight.
            self.error = error
            self._control.suspend("the progress callback")
        self._reported_at = time.monotonic()  # After the call, so that a slow one leaves the driver some time.
