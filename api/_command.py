"""What every command does around its action: its output, its errors and its exit status."""

import contextlib
import contextvars
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator

import typer

from tilewright import _run, _text
from tilewright._result import Result, error_result
from tilewright.storage.errors import HeldError, TilewrightError
from tilewright.storage.remote.urls import without_secrets


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout for the result, whatever a user's file or a library prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def exiting_on_error(as_json: bool) -> Iterator[None]:
    try:
        yield
    except TilewrightError as error:
        print(_text.error_text(error), file=sys.stderr)
        if as_json:
            print(json.dumps(error_result(error).to_dict()))
        raise typer.Exit(error.exit_status) from None


@contextlib.contextmanager
def detaching() -> Iterator[None]:
    """Ctrl-C ends the watching of a submitted job, not the job."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise HeldError(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())])) from None


def as_command(action: Callable[[], Result]) -> Callable[[], Result]:
    """With the command line noted, for `status` to print."""
    context, words = contextvars.copy_context(), ["tilewright", *map(without_secrets, sys.argv[1:])]
    context.run(_run.COMMAND.set, f"cd {shlex.quote(os.getcwd())} && {shlex.join(words)}")
    return lambda: context.run(action)


def printed(action: Callable[[], Result], as_json: bool, lines: Callable[[Result], list[str]]) -> Result:
    """Prints what an action returns. If it raises, prints that and exits."""
    with exiting_on_error(as_json), stdout_to_stderr() if as_json else contextlib.nullcontext():
        result = action()
    for line in [json.dumps(result.to_dict())] if as_json else lines(result):
        print(line)
    return result
