"""What every command does around its action: its output, its errors and its exit status."""

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator

import typer

from tilewright._terminal.errors import error_text
from tilewright._terminal.wrapping import fitted
from tilewright.core.errors import HeldError, TilewrightError
from tilewright.core.redaction import redact_word
from tilewright.core.result import Result, error_result


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects stdout to stderr. That keeps stdout for the result, whatever a user's file or a library prints."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)  # For C libraries and child processes.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


@contextlib.contextmanager
def exiting_on_error(as_json: bool) -> Iterator[None]:
    """Prints a Tilewright error on stderr, and if `as_json` its result on stdout. Then exits with its status."""
    try:
        yield
    except TilewrightError as error:
        print(error_text(error), file=sys.stderr)
        if as_json:
            print(json.dumps(error_result(error).to_dict()))
        raise typer.Exit(error.exit_status) from None


@contextlib.contextmanager
def detaching_on_interrupt() -> Iterator[None]:
    """Turns Ctrl-C into an error that says the job is still running. It ends only the watching of a submitted job."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise HeldError(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())])) from None


def command_line() -> str:
    """The command that started this process, for `status` to print, less the secrets that are known by now."""
    words = ["tilewright", *map(redact_word, sys.argv[1:])]
    return f"cd {shlex.quote(os.getcwd())} && {shlex.join(words)}"


def run_and_print(action: Callable[[], Result], as_json: bool, lines: Callable[[Result], list[str]]) -> Result:
    """Runs a command's action, and prints its result as JSON or as `lines`. On an error it prints that and exits."""
    redirection = stdout_to_stderr() if as_json else contextlib.nullcontext()
    with exiting_on_error(as_json), redirection:
        result = action()
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        for line in lines(result):
            print(fitted(line, sys.stdout))
    return result
