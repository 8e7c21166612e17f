"""Counts how busy each phase of a worker is, so that a run can name its bottleneck."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

# The phases of one section take turns on the same lanes.
SECTIONS = (("read", "decode"), ("compute",), ("encode", "write"), ("record",))

Span = tuple[str, str, float, float]  # Phase, thread, start, end.


class Meter:
    def __init__(self, *, tracing: bool = False) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, float] = defaultdict(float)
        self._spans: list[Span] | None = [] if tracing else None
        self._laps: dict[str, float] = defaultdict(float)  # When each last ended.
        self.lanes: dict[str, int] = {}

    def add(self, name: str, amount: float) -> None:
        with self._lock:
            self._totals[name] += amount

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the time taken, as a share of the lanes that the phase has."""
        start = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._note((name, threading.current_thread().name, start, time.monotonic()))

    def lap(self, name: str, start: float) -> None:
        """For a phase whose work queues on one lane: adds the time since `start` that the last lap did not."""
        with self._lock:
            start, self._laps[name] = max(start, self._laps[name]), time.monotonic()
            self._note((name, name, start, self._laps[name]))

    def _note(self, span: Span) -> None:
        name, _, start, end = span
        self._totals[name] += (end - start) / self.lanes.get(name, 1)
        if self._spans is not None:
            self._spans.append(span)

    def take(self) -> tuple[dict[str, float], list[Span]]:
        """What was counted since the last call."""
        with self._lock:
            totals, self._totals = dict(self._totals), defaultdict(float)
            spans = list(self._spans or ())
            if self._spans:
                self._spans.clear()
        return totals, spans


def bottleneck(totals: Mapping[str, float]) -> str | None:
    """The busiest phase of the busiest section."""
    section = max(SECTIONS, key=lambda phases: sum(totals.get(phase, 0) for phase in phases))
    phase = max(section, key=lambda phase: totals.get(phase, 0))
    return phase if totals.get(phase) else None
