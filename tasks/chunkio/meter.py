"""Counts how busy each phase of a worker is, so that a run can name its bottleneck."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# The phases of each section of a pipeline. Those of one section take turns on the same lanes.
SECTIONS = (("read", "decode"), ("compute",), ("encode", "write"), ("record",))


class Span(NamedTuple):
    """One stretch of time that a thread spent in a phase, by the monotonic clock."""

    phase: str
    thread: str
    start: float
    end: float


class Meter:
    """A worker's counters and the seconds of its phases, by name, and their spans if it is tracing. Thread-safe."""

    def __init__(self, *, tracing: bool = False) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, float] = defaultdict(float)
        self._spans: list[Span] | None = [] if tracing else None
        self._lap_ends: dict[str, float] = defaultdict(float)  # By phase, when its last lap ended.
        self.lanes: dict[str, int] = {}  # How many lanes each phase has, if not one.

    def add(self, name: str, amount: float) -> None:
        """Adds to a counter."""
        with self._lock:
            self._totals[name] += amount

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a block of code, and adds that to a phase, divided by the number of the phase's lanes."""
        start = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._add_span(Span(name, threading.current_thread().name, start, time.monotonic()))

    def lap(self, name: str, start: float) -> None:
        """Adds the time since `start` that the last lap did not cover. For a phase whose work queues on one lane."""
        with self._lock:
            start = max(start, self._lap_ends[name])
            self._lap_ends[name] = time.monotonic()
            self._add_span(Span(name, name, start, self._lap_ends[name]))

    def _add_span(self, span: Span) -> None:
        self._totals[span.phase] += (span.end - span.start) / self.lanes.get(span.phase, 1)
        if self._spans is not None:
            self._spans.append(span)

    def take(self) -> tuple[dict[str, float], list[Span]]:
        """Returns the totals and spans since the last call, and clears them."""
        with self._lock:
            totals = dict(self._totals)
            self._totals = defaultdict(float)
            spans = list(self._spans or ())
            if self._spans:
                self._spans.clear()
        return totals, spans


def bottleneck(totals: Mapping[str, float]) -> str | None:
    """The busiest phase of the busiest section."""
    section = max(SECTIONS, key=lambda phases: sum(totals.get(phase, 0) for phase in phases))
    phase = max(section, key=lambda phase: totals.get(phase, 0))
    return phase if totals.get(phase) else None
