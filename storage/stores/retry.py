"""Tells transient storage errors from lasting ones, and retries the former."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from tilewright.core.errors import StreamError

T = TypeVar("T")

PAUSES = (0.05, 0.2, 0.8, 3.0)  # Seconds before each retry.
_TRANSIENT = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space or raise the quota",
    errno.EFBIG: "Raise the file size limit",
    errno.EROFS: "Make the output writable",
    errno.EACCES: "Make the output writable",
    errno.EPERM: "Make the output writable",
}


class UnsupportedStore(OSError):
    """A store lacks an operation that an output needs. `strerror` has the cause and the remedy."""


def retrying(attempt: Callable[[], T]) -> T:
    """Calls `attempt`, and again after each pause for as long as it raises a transient OSError."""
    for pause in PAUSES:
        try:
            return attempt()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return attempt()


def fatal_write_message(error: BaseException, output: str) -> str | None:
    """The message for a write error that every other tile would meet too, or None for any other error."""
    if isinstance(error, StreamError):
        return f"{error} Mend that, then run the same command again; finished chunks are kept."
    if isinstance(error, UnsupportedStore):
        return f"Cannot write to {output}: {error.strerror}."
    if not isinstance(error, OSError) or error.errno not in _REMEDIES:
        return None
    return (
        f"Cannot write to {output}: {error.strerror}. {_REMEDIES[error.errno]}, "
        "then run the same command again; finished chunks are kept."
    )
