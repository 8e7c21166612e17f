"""The logging handler that shows a run's messages on the terminal."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from tilewright._terminal.progress import ProgressDisplay
from tilewright.core.logs import PACKAGE_LOGGER

# The handler of this thread's run. Runs on several threads share the logger, and each may be quiet or not.
_CURRENT_HANDLER: ContextVar["_TerminalHandler | None"] = ContextVar("terminal", default=None)


class _TerminalHandler(logging.Handler):
    """Prints the messages of one run, and ignores those of others."""

    def __init__(self, display: ProgressDisplay) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        if _CURRENT_HANDLER.get() is self:
            self._display.write(record.getMessage())


@contextlib.contextmanager
def showing_messages(display: ProgressDisplay) -> Iterator[ProgressDisplay]:
    """Shows log messages on a display for the length of a block, and then ends the display.

    They are those of this thread, and of threads that run in a copy of its context.
    """
    handler = _TerminalHandler(display)
    token = _CURRENT_HANDLER.set(handler)
    PACKAGE_LOGGER.addHandler(handler)
    try:
        yield display
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        _CURRENT_HANDLER.reset(token)
        display.end()
