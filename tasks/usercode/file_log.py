"""Observes the files that a task reads and writes, through Python's audit events."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

import psutil

from tilewright.storage.checkpoint.dependencies import FILE, FRESH, GONE, WRITTEN, Dependencies
from tilewright.tasks.usercode.code_survey import CodeUses
from tilewright.tasks.usercode.environment_files import is_environment_file
from tilewright.tasks.usercode.user_code import is_tilewright

# The events that make, replace or remove a file: the places of its path and of its `dir_fd` among their arguments.
_WRITES = {"os.rename": (1, 3), "os.link": (1, 3), "os.symlink": (1, 2), "os.remove": (0, 1)}
_TEMPORARIES = ("tempfile.mkstemp", "tempfile.mkdtemp")
_EVENTS = frozenset(["open", *_WRITES, *_TEMPORARIES])
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# They read modules, to import them or to quote them in a traceback.
_SOURCE_READERS = ("importlib._bootstrap", "importlib.metadata", "zipimport", "linecache", "tokenize")
# They keep caches of kernels, which a user may have put anywhere, beside their own files too.
_COMPILERS = ("cupy.cuda.", "numba.core.", "triton.", "torch._inductor.", "torch._functorch.", "torch.utils.cpp_ext")
_FILE_HELPERS = ("pathlib", "shutil", "tempfile", "contextlib")  # They open files for their callers.
_COARSE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, which files get their times from.
_MOST_NEW_FILES = 256  # That are noted. A task may well leave a new one for each tile.


class Witness(Protocol):
    """The job on whose behalf a thread calls tasks."""

    abandoned: bool  # Its worker was given up, though a hung task may live on in this process.

    def attach(self, log: "FileLog") -> None:
        """A task with this log is about to run."""

    def owns(self, path: str) -> bool:
        """Whether a file belongs to the job's own stores."""

    def note_writes(self, names: list[str]) -> None:
        """The task is about to write the file that has these names."""


WITNESS: ContextVar[Witness | None] = ContextVar("witness", default=None)
_running: dict[int, "FileLog"] = {}  # By thread: the log of the task that it is in.
_inside_hook = threading.local()


def _file_clock() -> int:
    """The time that a file would get if it were changed now."""
    return time.clock_gettime_ns(_COARSE_CLOCK) if sys.platform == "linux" else time.time_ns()


class FileLog:
    """What one task has used since it was set up. It outlives a job, since the task may keep what it has loaded."""

    def __init__(self, uses: CodeUses) -> None:
        self.uses = uses
        self.observed = Dependencies()
        self.events: list[tuple[str, str]] = []  # Each name and value of `observed`, in the order of their coming.
        self.opened: set[str] = set()  # From Python.
        self._updatable: set[str] = set()  # Opened for reading and writing, which may mean either.
        self._held: set[str] = set()  # Still open after a call, or mapped into memory.
        self._temporary: set[str] = set()
        self._new_files = 0
        self._call_began = self._looked_at_named = _file_clock()
        self._opened_in_call: set[str] = set()
        self._witness: Witness | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the task's set-up, or one call of it."""
        if (witness := WITNESS.get()) is None:  # The driver is trying a model out.
            yield
            return
        _install_hook()
        witness.attach(self)
        self._witness, self._call_began, known = witness, _file_clock(), len(self.opened)
        _running[threading.get_ident()] = self
        try:
            yield
        finally:
            _running.pop(threading.get_ident(), None)
            self._witness = None
            opened, self._opened_in_call = self._opened_in_call, set()
            if len(self.opened) > known:
                still_open = {file.path for file in psutil.Process().open_files()}
                self._held |= {path for path in opened if os.path.realpath(path) in still_open}
            for path in opened | self._held:  # It may have changed while the task was reading it.
                self._look_at(path)

    def look_at_named(self, paths: Iterable[str]) -> None:
        """Looks at files that the task names, since compiled code may open them unseen."""
        since, self._looked_at_named = self._looked_at_named, _file_clock()
        for path in self.uses.files.intersection(paths) - self.opened:
            values = self.observed.values.get(FILE + path, set())
            with contextlib.suppress(OSError):
                # One that has changed ever since the task began may be a log that compiled code writes.
                if values == {FRESH} or (not values and since <= os.stat(path).st_mtime_ns <= time.time_ns()):
                    self._add(FILE + path, FRESH)
                elif WRITTEN not in values and (checksum := self.observed.checksum(path)):
                    self._add(FILE + path, checksum)

    def has_updated(self, name: str) -> bool:
        """Whether a file that the task opened for update has changed during a call."""
        return name in self._updatable and any(value.startswith(FRESH) for value in self.observed.values[name])

    def _add(self, name: str, value: str) -> None:
        if value not in self.observed.values.get(name, ()):
            self.observed.add(name, value)
            self.events.append((name, value))

    def _look_at(self, path: str) -> None:
        values = self.observed.values.get(FILE + path, set())
        if WRITTEN in values or (checksum := self.observed.checksum(path)) is None:
            return
        is_fresh = self._call_began <= self.observed.checksums[path][0].stamp <= time.time_ns()
        if not is_fresh and FRESH + checksum not in values:
            self._add(FILE + path, checksum)
        elif checksum not in values and not any(value.startswith(FRESH) for value in values):
            self._add(FILE + path, FRESH + checksum)

    def hear(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        """Takes in one audit event."""
        if (witness := self._witness) is None or witness.abandoned:  # Another thread can come too late.
            return
        if event in _TEMPORARIES:
            self._temporary.add(os.path.abspath(os.fsdecode(arguments[0])))
        elif event in _WRITES:
            path, folder = (arguments[place] for place in _WRITES[event])
            if folder in (None, -1) and not _handles_code(caller) and (path := self._counting(path, witness)):
                self._write(path, witness)
        elif not _handles_code(caller) and (path := self._counting(arguments[0], witness)):
            if arguments[2] & _WRITING:
                self._write(path, witness)
            elif os.path.isfile(path):
                if arguments[2] & os.O_RDWR:
                    self._updatable.add(FILE + path)
                self.opened.add(path)
                self._opened_in_call.add(path)
                self._look_at(path)
            elif not os.path.lexists(path):
                self._add(FILE + path, GONE)

    def _counting(self, given: Any, witness: Witness) -> str | None:
        """A path as the task spells it, unless it is of a kind that is left out."""
        if isinstance(given, int):
            return None
        path = os.path.normpath(os.fsdecode(given))
        if path in self.opened:
            return path
        folder = absolute = os.path.abspath(path)
        while folder != os.path.dirname(folder):
            if folder in self._temporary:
                return None
            folder = os.path.dirname(folder)
        if absolute in self.uses.secret_files or is_environment_file(absolute) or witness.owns(absolute):
            return None
        return path

    def _write(self, path: str, witness: Witness) -> None:
        if WRITTEN in self.observed.values.get(FILE + path, ()):
            return
        if not os.path.lexists(path):
            self._new_files += 1
            if self._new_files > _MOST_NEW_FILES:
                return
        names = [FILE + spelling for spelling in {path, os.path.abspath(path), os.path.relpath(path)}]
        witness.note_writes(names)
        for name in names:
            self._add(name, WRITTEN)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_hook)
    os.register_at_fork(after_in_child=_running.clear)  # A forked child must not write to the checkpoint.


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _running or getattr(_inside_hook, "flag", False):
        return
    _inside_hook.flag = True
    try:
        caller = sys._getframe().f_back
        for log in _logs_for(caller) if caller else ():
            log.hear(event, arguments, caller)  # type: ignore[arg-type]
    finally:
        _inside_hook.flag = False


def _logs_for(caller: FrameType) -> list[FileLog]:
    """The logs that an event on this thread belongs in. A library may do a task's reading on threads of its own."""
    if own := _running.get(threading.get_ident()):
        return [own]
    if threading.current_thread() is threading.main_thread() or any(map(is_tilewright, _modules(caller))):
        return []
    return list(_running.values())


def _handles_code(caller: FrameType) -> bool:
    """Whether an event comes from importing, quoting or compiling code."""
    for module in _modules(caller):
        if module.startswith((*_SOURCE_READERS, *_COMPILERS)):
            return True
        if module.partition(".")[0] not in _FILE_HELPERS:
            return False
    return False


def _modules(frame: FrameType | None) -> Iterator[str]:
    """The module of each frame on a stack, innermost first."""
    while frame:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back
