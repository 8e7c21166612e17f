"""The logging handler that shows a run's messages on the terminal."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from tilewright._terminal.progress import ProgressDisplay
from tilewright.core.logs import PACKAGE_LOGGER

# Runs on several threads share the logger, and each may be quiet or not.
_CURRENT: ContextVar["_TerminalHandler | None"] = ContextVar("terminal", default=None)


class _TerminalHandler(logging.Handler):
    """Prints the messages of one run."""

    def __init__(self, display: ProgressDisplay) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        if _CURRENT.get() is self:
            self._display.write(record.getMessage())


@contextlib.contextmanager
def showing_messages(display: ProgressDisplay) -> Iterator[ProgressDisplay]:
    """Prints what this thread logs, and what threads log that run in a copy of its context."""
    handler = _TerminalHandler(display)
    token = _CURRENT.set(handler)
    PACKAGE_LOGGER.addHandler(handler)
    try:
        yield display
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        _CURRENT.reset(token)
        display.end()
