"""Shows a run's progress on stderr: a live bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from tilewright.cluster.engine.progress import Progress
from tilewright.core.formatting import format_rate
from tilewright.core.redaction import printable

_LINE_SECONDS = 5.0
_RATE_SECONDS = 20.0


class ProgressDisplay(Progress):
    """Owns stderr during a run, so that messages and the live bar do not garble each other."""

    def __init__(self, *, quiet: bool = False, plain: bool = False) -> None:
        """`quiet` shows nothing. `plain` shows lines even on a terminal."""
        self._quiet = quiet
        self._live = not (quiet or plain) and sys.stderr.isatty()
        self._bar: Any = None
        self._history: deque[tuple[float, int]] = deque()

    def write(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        text = printable(text)
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
        elif not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        self.end()
        self._name, self._done, self._total, self._object_bytes, self._noun = (name, done, total, object_bytes, noun)
        self._history.clear()
        self._shown = time.monotonic()
        if self._live:
            from rich.console import Console
            from rich.progress import BarColumn, TextColumn
            from rich.progress import Progress as Bar

            columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[figures]}")
            self._bar = Bar(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(name, total=total, completed=done, figures=self._figures())
            self._bar.start()
        else:
            self.write(f"{name}: {self._figures()}")

    def advance(self, objects: int) -> None:
        now, history = time.monotonic(), self._history
        self._done += objects
        # The rate counts from the first result, so that start-up does not weigh on it.
        if objects and (not history or now - history[-1][0] > 0.2):
            history.append((now, self._done))
            while len(history) > 2 and now - history[1][0] > _RATE_SECONDS:
                history.popleft()
        if now - self._shown >= (0.1 if self._bar else _LINE_SECONDS):
            self._shown = now
            if self._bar:
                self._bar.update(self._task, completed=self._done, figures=self._figures())
            else:
                self.write(f"{self._name}: {self._figures()}")

    def skip(self, objects: int) -> None:
        if objects:
            self._done += objects
            self._history = deque((when, done + objects) for when, done in self._history)

    def _figures(self) -> str:
        text = f"{self._done:,}/{self._total:,} {self._noun}s ({100 * self._done // self._total}%)"
        if len(self._history) < 2:
            return text
        since, done = self._history[0]
        rate = max(self._done - done, 1) / (time.monotonic() - since)
        left = timedelta(seconds=round((self._total - self._done) / rate))
        return text + f", {format_rate(rate * self._object_bytes)}" * bool(self._object_bytes) + f", {left} left"

    def end(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
