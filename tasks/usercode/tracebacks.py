"""Shortens the traceback of an error in a user's code to the frames that its author can act on."""

import sys
from collections.abc import Iterator
from traceback import StackSummary, TracebackException

from tilewright.tasks.usercode.user_code import is_library_file, is_tilewright

_CALLS_TASKS = "usercode/packed_task.py"  # Every task is set up and called from this file.
_CYTHON_SUFFIXES = (".pyx", ".pxd", ".pxi")  # A library's frames of these have relative paths, like a user's.


def tilewright_files() -> set[str | None]:
    """The files of Tilewright's own imported modules."""
    ours = (module for name, module in list(sys.modules.items()) if is_tilewright(name))
    return {getattr(module, "__file__", None) for module in ours}


def format_traceback(error: BaseException) -> str:
    """An error's traceback, with those of its causes.

    If it passed through the user's code, only those frames are kept. For a task that is installed as a library, all
    but Tilewright's are. Any other error is Tilewright's own fault, and keeps every frame.
    """
    report = TracebackException.from_exception(error)
    chain = list(_chain(report))
    files = {frame.filename for link in chain for frame in link.stack}
    foreign = {file for file in files - tilewright_files() if file and not file.startswith("<frozen ")}
    own = {file for file in foreign if not (is_library_file(file) or file.endswith(_CYTHON_SUFFIXES))}
    # A frame with no file, such as "<string>", may as well be of code that Python has generated for Tilewright.
    if any(file.endswith(_CALLS_TASKS) for file in files) or any(not file.startswith("<") for file in own):
        for link in chain:
            link.stack = StackSummary.from_list([frame for frame in link.stack if frame.filename in (own or foreign)])
    return "".join(report.format())


def _chain(report: TracebackException) -> Iterator[TracebackException]:
    """An error, and each that caused it or is grouped in it."""
    pending = [report]
    while pending:
        yield (link := pending.pop())
        pending += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))
