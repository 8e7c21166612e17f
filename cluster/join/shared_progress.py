"""Carries the driver's progress to the other copies, so that each can show it."""

from dataclasses import dataclass, replace

from tilewright.cluster.engine.progress import Progress


@dataclass(frozen=True)
class StageProgress:
    """How far the driver is in one pass over a stage."""

    name: str
    total: int
    object_bytes: float
    noun: str
    reused: int  # Stored objects that were done without any work in this pass.
    computed: int = 0


class RecordedProgress(Progress):
    """Passes the driver's counts on to its own display, and keeps the latest."""

    def __init__(self, display: Progress) -> None:
        self._display = display
        self.latest: StageProgress | None = None

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        self.latest = StageProgress(name, int(total), float(object_bytes), noun, int(done))
        self._display.begin(name, done, total, object_bytes, noun)

    def advance(self, objects: int) -> None:
        if objects and self.latest:
            self.latest = replace(self.latest, computed=self.latest.computed + int(objects))
        self._display.advance(objects)

    def skip(self, objects: int) -> None:
        if self.latest:
            self.latest = replace(self.latest, reused=self.latest.reused + int(objects))
        self._display.skip(objects)

    def end(self) -> None:
        self._display.end()


class MirroredProgress:
    """Shows a driver's counts on another copy's display."""

    def __init__(self, display: Progress) -> None:
        self._display = display
        self._shown: StageProgress | None = None

    def show(self, now: StageProgress) -> None:
        """Brings the display up to these counts."""
        shown = self._shown
        if shown and shown.name == now.name and shown.computed <= now.computed and shown.reused <= now.reused:
            self._display.skip(now.reused - shown.reused)
            self._display.advance(now.computed - shown.computed)
        else:
            self._display.begin(now.name, now.reused + now.computed, now.total, now.object_bytes, now.noun)
        self._shown = now
