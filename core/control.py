"""How a signal, a preemption notice or `tilewright pause` suspends a run."""

import time
from collections.abc import Callable

from tilewright.core.errors import SuspendedError

Interrupt = Callable[[], None]


class Control:
    """Asks a run to suspend. Safe in a signal handler, since it takes no lock."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.since = 0.0
        self.urgent = False  # Asked twice.

    def suspend(self, reason: str) -> None:
        if self.reason is None:
            self.since, self.reason = time.monotonic(), reason

    def check(self) -> None:
        if self.reason:
            raise SuspendedError(f"Suspended by {self.reason}. Run the same command to continue.")
