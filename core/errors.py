"""Every error that Tilewright raises on purpose."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class TilewrightError(Exception):
    """A job did not complete. `result` says how far it got, or is None if it never started."""

    exit_status = 1
    state = "failed"
    result: Any = None


class RefusedError(TilewrightError, ValueError):
    """The request is wrong. Nothing was changed."""

    exit_status = 2
    state = "refused"


class MissingAxisError(RefusedError):
    """A step names an axis that the array lacks, has values for more axes than it has, or would leave it none."""


class UnreadableError(RefusedError):
    """A store did not answer, which says nothing of what it holds."""


class NewerFormatError(RefusedError):
    """A newer Tilewright wrote the checkpoint. Not even --overwrite may touch it: its lease may work differently."""


class FailedError(TilewrightError):
    """The job failed, or the output is damaged. Finished chunks are kept."""


class SuspendedError(TilewrightError):
    """The run was suspended, or another run holds the output. Try again."""

    exit_status = 75
    state = "suspended"


class HeldError(SuspendedError):
    """Another run is writing the output."""

    state = "running"


class FencedError(SuspendedError):
    """This writer has lost its right to write, because another run or worker has taken over."""


class CorruptChunkError(FailedError):
    """Stored bytes do not decode to the chunk that the metadata describes."""


class WrongResultError(FailedError):
    """What a task returned for a tile is not what it declares, as in its shape or its dtype."""


class StreamError(OSError):
    """A stream's receiver is out of reach, or refuses it. No other tile would fare better."""


@contextlib.contextmanager
def refusing_unreadable() -> Iterator[None]:
    """Turns an OSError into an UnreadableError. Use it only around work that changes nothing."""
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"Cannot read {error.filename or 'a store'}: {error.strerror or error}.") from error


def without_own_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Makes the traceback of a TilewrightError end at the call of a public function. Its message says the rest."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except TilewrightError as error:
            error.__traceback__ = None
            raise  # Unlike `raise error`, this does not add the present frame.

    return call


def none_if_invalid(read: Callable[[], T]) -> T | None:
    """Calls `read`, and returns None if what it reads is missing or damaged.

    An outage or a newer format is neither, and is raised.
    """
    try:
        return read()
    except (NewerFormatError, UnreadableError):
        raise
    except RefusedError:
        return None


def install_command(extra: str, *requirements: str) -> str:
    """The command that installs an optional extra, with any further requirements, for a message.

    It installs by path, since a registry's package of this name would be someone else's.
    """
    words = " ".join(f'"{requirement}"' for requirement in (f".[{extra}]", *requirements))
    return f"`pip install {words}` in Tilewright's folder"


def suggest_name(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = sorted(known)
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names)}."
