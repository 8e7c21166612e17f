"""Messages about a run, which go to the `tilewright` logger and its children."""

import contextlib
import logging
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

PACKAGE_LOGGER = logging.getLogger("tilewright")
PACKAGE_LOGGER.setLevel(logging.INFO)
PACKAGE_LOGGER.propagate = False  # A run prints its own messages, and a root handler would repeat them.

_OUTPUT: ContextVar[str | None] = ContextVar("output", default=None)


class _JobLogger(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        output = _OUTPUT.get()
        return (f"{output}: {msg}" if output else msg), kwargs


def job_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """A logger for messages about one job. In a run of many, each message begins with the path of the job's output."""
    return _JobLogger(logging.getLogger(name))


@contextlib.contextmanager
def naming_output(path: str) -> Iterator[None]:
    """Puts this path before the messages that the current thread sends to a job logger."""
    token = _OUTPUT.set(path)
    try:
        yield
    finally:
        _OUTPUT.reset(token)
