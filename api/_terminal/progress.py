"""Shows a run's progress: a live bar on a terminal or in a notebook, plain lines elsewhere."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any, NamedTuple

from tilewright._terminal.notebook import NotebookBar, in_notebook
from tilewright._terminal.wrapping import fitted
from tilewright.cluster.engine.progress import Progress
from tilewright.core.formatting import format_rate

_BAR_INTERVAL_SECONDS = 0.1
_LINE_INTERVAL_SECONDS = 5.0
_SAMPLE_INTERVAL_SECONDS = 0.2
_RATE_WINDOW_SECONDS = 20.0  # The rate is an average over about this long.
_FIGURES_WIDTH = 56  # The columns that are kept for the figures beside the bar.


class _Sample(NamedTuple):
    """How many stored objects were done at one moment."""

    when: float  # On the monotonic clock.
    done: int


class ProgressDisplay(Progress):
    """Prints a run's progress and messages. It owns stderr, so that they do not garble each other."""

    def __init__(self, *, quiet: bool = False, plain: bool = False) -> None:
        """`quiet` shows nothing. `plain` shows lines even on a terminal."""
        self._quiet = quiet
        self._uses_bar = not (quiet or plain) and sys.stderr.isatty()
        self._bar: Any = None  # Rich's live display, while one is shown.
        self._notebook_bar: NotebookBar | None = None
        self._samples: deque[_Sample] = deque()

    def write(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        text = fitted(text, sys.stderr)
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
        elif not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        self.end()
        self._name = name
        self._done = done
        self._total = total
        self._object_bytes = object_bytes
        self._noun = noun
        self._samples.clear()
        self._last_shown = time.monotonic()
        if in_notebook() and not self._quiet:
            self._notebook_bar = NotebookBar(name, total)
            self._notebook_bar.show(done, self._figures())
        elif self._uses_bar:
            self._start_bar()
        else:
            self.write(f"{name}: {self._figures()}")

    def advance(self, objects: int) -> None:
        now = time.monotonic()
        self._done += objects
        if objects:  # The rate counts from the first result, so that start-up does not weigh on it.
            self._take_sample(now)
        interval = _BAR_INTERVAL_SECONDS if self._bar or self._notebook_bar else _LINE_INTERVAL_SECONDS
        if now - self._last_shown >= interval:
            self._last_shown = now
            if self._bar:
                self._bar.update(self._bar_task, completed=self._done, figures=self._figures())
            elif self._notebook_bar:
                self._notebook_bar.show(self._done, self._figures())
            else:
                self.write(f"{self._name}: {self._figures()}")

    def skip(self, objects: int) -> None:
        if objects:
            self._done += objects
            # As if they had been done all along, so that the rate stays as it is.
            self._samples = deque(_Sample(sample.when, sample.done + objects) for sample in self._samples)

    def end(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
        if self._notebook_bar:
            self._notebook_bar.show(self._done, self._counts())
            self._notebook_bar = None

    def _start_bar(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, TextColumn
        from rich.progress import Progress as Bar
        from rich.table import Column

        # In a narrow terminal the bar gives way, and then the text wraps. By default Rich would cut the text short.
        console = Console(stderr=True)
        columns = (
            TextColumn("{task.description}", table_column=Column()),
            BarColumn(min(max(console.width - len(self._name) - _FIGURES_WIDTH, 4), 40)),
            TextColumn("{task.fields[figures]}", table_column=Column()),
        )
        self._bar = Bar(*columns, console=console, transient=True, redirect_stdout=False)
        self._bar_task = self._bar.add_task(
            self._name, total=self._total, completed=self._done, figures=self._figures()
        )
        self._bar.start()

    def _take_sample(self, now: float) -> None:
        """Notes the count unless it has just been noted, and drops the samples that the rate no longer needs."""
        samples = self._samples
        if not samples or now - samples[-1].when > _SAMPLE_INTERVAL_SECONDS:
            samples.append(_Sample(now, self._done))
            while len(samples) > 2 and now - samples[1].when > _RATE_WINDOW_SECONDS:
                samples.popleft()

    def _counts(self) -> str:
        return f"{self._done:,}/{self._total:,} {self._noun}s ({100 * self._done // self._total}%)"

    def _figures(self) -> str:
        """The counts, and once there is a rate, the throughput and the time that is left."""
        text = self._counts()
        if len(self._samples) < 2:
            return text
        oldest = self._samples[0]
        objects_per_second = max(self._done - oldest.done, 1) / (time.monotonic() - oldest.when)
        if self._object_bytes:
            text += f", {format_rate(objects_per_second * self._object_bytes)}"
        time_left = timedelta(seconds=round((self._total - self._done) / objects_per_second))
        return f"{text}, {time_left} left"
