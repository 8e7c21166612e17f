"""How a signal, a preemption notice or `tilewright pause` suspends a run."""

import time
from collections.abc import Callable

from tilewright.core.errors import SuspendedError

# Called now and then during long work. It raises if the work is to stop.
InterruptCheck = Callable[[], None]

# Reasons for a suspension, besides the names of signals.
PAUSE_REASON = "`tilewright pause`"
PREEMPTION_REASON = "a preemption notice"


def suspension(reason: str) -> SuspendedError:
    """The error of a run that was suspended for this reason."""
    return SuspendedError(f"Suspended by {reason}. Run the same command to continue.")


class SuspendControl:
    """The request that a run suspend, if there is one. Safe to set in a signal handler, since it takes no lock."""

    def __init__(self) -> None:
        self.reason: str | None = None  # What asked, such as "SIGTERM". None until something has.
        self.since = 0.0  # When it was first asked, by `time.monotonic`.
        self.urgent = False  # Whether it was asked twice, so that tiles in flight are not waited for.

    def suspend(self, reason: str) -> None:
        """Asks the run to suspend. Only the first request's reason and time are kept."""
        if self.reason is None:
            self.since = time.monotonic()  # First, since other threads read it once they see a reason.
            self.reason = reason

    def check(self) -> None:
        """Raises SuspendedError if the run has been asked to suspend."""
        if self.reason:
            raise suspension(self.reason)
