"""Observes the files that a task reads and writes, through Python's audit events.

A file counts by its content if Python opens it for reading while the task runs, on any thread. Each worker reads it
once more for that. With --inline, what the program's other threads read meanwhile counts too. A file that the task
tries to open, and that is gone, has changed.

Left out are the job's own stores, the files that the task writes, and those that the program has open for writing, such
as its log. A file that is opened for update, as `np.memmap` does by default, becomes the task's own if it changes
during a call. A named file that compiled code writes is the task's own only if the first tile writes it. Otherwise it
looks changed, and must be removed before a new job.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol

import psutil

from tilewright.storage.checkpoint.dependencies import FILE, FRESH, GONE, WRITTEN, Dependencies
from tilewright.tasks.usercode.code_survey import CodeUses
from tilewright.tasks.usercode.environment_files import is_environment_file
from tilewright.tasks.usercode.user_code import is_tilewright


class _PathArguments(NamedTuple):
    """Where an audit event's arguments say which file it is about."""

    path_index: int
    dir_fd_index: int


# The events that make, replace or remove a file.
_WRITE_EVENTS = {
    "os.rename": _PathArguments(1, 3),
    "os.link": _PathArguments(1, 3),
    "os.symlink": _PathArguments(1, 2),
    "os.remove": _PathArguments(0, 1),
}
_TEMPFILE_EVENTS = ("tempfile.mkstemp", "tempfile.mkdtemp")
_EVENTS = frozenset(["open", *_WRITE_EVENTS, *_TEMPFILE_EVENTS])
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# These modules read source files, to import them or to quote them in a traceback.
_SOURCE_READERS = ("importlib._bootstrap", "importlib.metadata", "zipimport", "linecache", "tokenize")
# These modules keep caches of kernels, which a user may have put anywhere, beside their own files too.
_COMPILERS = ("cupy.cuda.", "numba.core.", "triton.", "torch._inductor.", "torch._functorch.", "torch.utils.cpp_ext")
_FILE_HELPERS = ("pathlib", "shutil", "tempfile", "contextlib")  # These modules open files for their callers.
_COARSE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, which files get their times from.
_MAX_NEW_FILES = 256  # How many new files are logged. A task may well leave a new one for each tile.


class FileListener(Protocol):
    """Is told of the files that tasks use, for the job on whose behalf a thread calls them."""

    abandoned: bool  # The job's worker was given up, though a hung task may live on in this process.

    def attach(self, log: "FileLog") -> None:
        """Called when a task with this log is about to run."""

    def owns(self, path: str) -> bool:
        """Whether a file belongs to the job's own stores."""

    def note_writes(self, names: list[str]) -> None:
        """Called when the task is about to write the file that has these names as a dependency."""


# The listener for the tasks that this thread calls. Without one, nothing is logged.
FILE_LISTENER: ContextVar[FileListener | None] = ContextVar("file listener", default=None)
_active_logs: dict[int, "FileLog"] = {}  # By thread: the log of the task that it is in.
_inside_hook = threading.local()  # Keeps the hook from seeing the files that it opens itself.


def _file_clock() -> int:
    """The time that a file would get if it were changed now."""
    return time.clock_gettime_ns(_COARSE_CLOCK) if sys.platform == "linux" else time.time_ns()


class FileLog:
    """The files that one task has used since it was set up.

    It outlives a job, since the task may keep what it has loaded. `storage.checkpoint.dependencies` explains the
    values that a file can have: a checksum, GONE, WRITTEN or FRESH.
    """

    def __init__(self, uses: CodeUses, shipped_folder: Path | None = None) -> None:
        """`shipped_folder` has the copies of the task's Path parameters, which count in the job's identity instead."""
        self.uses = uses
        self.observed = Dependencies()
        self.events: list[tuple[str, str]] = []  # Each name and value of `observed`, in the order of their coming.
        self._opened: set[str] = set()  # The paths that were opened for reading from Python.
        self._opened_in_call: set[str] = set()  # The same, for the present call alone.
        self._updatable: set[str] = set()  # The names of files opened for reading and writing, which may mean either.
        self._held_open: set[str] = set()  # The paths that were still open after a call, or mapped into memory.
        self._temporary: set[str] = set()  # The files and folders that `tempfile` made.
        if shipped_folder:
            self._temporary.add(os.path.abspath(shipped_folder))
        self._new_file_count = 0
        self._call_began = self._named_files_checked_at = _file_clock()
        self._listener: FileListener | None = None  # Set during a call.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Logs the files that are used within the block, which is the task's set-up or one call of it."""
        listener = FILE_LISTENER.get()
        if listener is None:  # The driver is trying a model out.
            yield
            return
        _install_hook()
        listener.attach(self)
        self._listener = listener
        self._call_began = _file_clock()
        opened_before = len(self._opened)
        _active_logs[threading.get_ident()] = self
        try:
            yield
        finally:
            _active_logs.pop(threading.get_ident(), None)
            self._listener = None
            opened, self._opened_in_call = self._opened_in_call, set()
            if len(self._opened) > opened_before:
                still_open = {file.path for file in psutil.Process().open_files()}
                self._held_open |= {path for path in opened if os.path.realpath(path) in still_open}
            for path in opened | self._held_open:  # It may have changed while the task was reading it.
                self._log_checksum(path)

    def check_named_files(self, paths: Iterable[str]) -> None:
        """Logs the content of those of these files that the task names, since compiled code may open them unseen."""
        last_check = self._named_files_checked_at
        self._named_files_checked_at = _file_clock()
        for path in self.uses.files.intersection(paths) - self._opened:
            values = self.observed.values.get(FILE + path, set())
            with contextlib.suppress(OSError):
                # One that has changed ever since the task began may be a log that compiled code writes.
                if values == {FRESH} or (not values and last_check <= os.stat(path).st_mtime_ns <= time.time_ns()):
                    self._add(FILE + path, FRESH)
                elif WRITTEN not in values and (checksum := self.observed.checksum(path)):
                    self._add(FILE + path, checksum)

    def has_updated(self, name: str) -> bool:
        """Whether a file that the task opened for update has changed during a call."""
        return name in self._updatable and any(value.startswith(FRESH) for value in self.observed.values[name])

    def handle_event(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        """Logs what one audit event does to a file."""
        listener = self._listener
        if listener is None or listener.abandoned:  # Another thread can come too late.
            return
        if event in _TEMPFILE_EVENTS:
            self._temporary.add(os.path.abspath(os.fsdecode(arguments[0])))
            return
        if _is_loading_code(caller):
            return
        if event in _WRITE_EVENTS:
            path_index, dir_fd_index = _WRITE_EVENTS[event]
            has_dir_fd = arguments[dir_fd_index] not in (None, -1)
            if not has_dir_fd and (path := self._tracked_path(arguments[path_index], listener)):
                self._log_write(path, listener)
        elif path := self._tracked_path(arguments[0], listener):
            self._log_open(path, flags=arguments[2], listener=listener)

    def _tracked_path(self, file: Any, listener: FileListener) -> str | None:
        """A file's path as the task spells it. None for a descriptor, and for the kinds of file that are not logged."""
        if isinstance(file, int):
            return None
        path = os.path.normpath(os.fsdecode(file))
        if path in self._opened:
            return path
        ancestor = absolute = os.path.abspath(path)
        while ancestor != os.path.dirname(ancestor):
            if ancestor in self._temporary:
                return None
            ancestor = os.path.dirname(ancestor)
        if absolute in self.uses.secret_files or is_environment_file(absolute) or listener.owns(absolute):
            return None
        return path

    def _log_open(self, path: str, flags: int, listener: FileListener) -> None:
        """Logs a file that is about to be opened: as written, by its checksum, or as gone."""
        if flags & _WRITE_FLAGS:
            self._log_write(path, listener)
        elif os.path.isfile(path):
            if flags & os.O_RDWR:
                self._updatable.add(FILE + path)
            self._opened.add(path)
            self._opened_in_call.add(path)
            self._log_checksum(path)
        elif not os.path.lexists(path):
            self._add(FILE + path, GONE)

    def _log_write(self, path: str, listener: FileListener) -> None:
        """Logs a file as written, under each spelling of its path, and tells the listener first."""
        if WRITTEN in self.observed.values.get(FILE + path, ()):
            return
        if not os.path.lexists(path):
            self._new_file_count += 1
            if self._new_file_count > _MAX_NEW_FILES:
                return
        names = [FILE + spelling for spelling in {path, os.path.abspath(path), os.path.relpath(path)}]
        listener.note_writes(names)
        for name in names:
            self._add(name, WRITTEN)

    def _log_checksum(self, path: str) -> None:
        """Logs a file's present checksum. One that changed during this call is marked FRESH, and logged once only."""
        values = self.observed.values.get(FILE + path, set())
        if WRITTEN in values:
            return
        checksum = self.observed.checksum(path)
        if checksum is None:
            return
        version, _ = self.observed.checksums[path]
        changed_in_call = self._call_began <= version.stamp <= time.time_ns()
        if not changed_in_call and FRESH + checksum not in values:
            self._add(FILE + path, checksum)
        elif checksum not in values and not any(value.startswith(FRESH) for value in values):
            self._add(FILE + path, FRESH + checksum)

    def _add(self, name: str, value: str) -> None:
        """Logs a dependency's value, unless the log has it already."""
        if value not in self.observed.values.get(name, ()):
            self.observed.add(name, value)
            self.events.append((name, value))


@functools.cache
def _install_hook() -> None:
    """Installs the audit hook, once in a process."""
    sys.addaudithook(_audit_hook)
    os.register_at_fork(after_in_child=_active_logs.clear)  # A forked child must not write to the checkpoint.


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    """Passes events about files on to the logs of running tasks. Python calls it for every audit event."""
    if event not in _EVENTS or not _active_logs or getattr(_inside_hook, "flag", False):
        return
    _inside_hook.flag = True
    try:
        caller = sys._getframe().f_back
        if caller is not None:
            for log in _logs_for(caller):
                log.handle_event(event, arguments, caller)
    finally:
        _inside_hook.flag = False


def _logs_for(caller: FrameType) -> list[FileLog]:
    """The logs that an event on this thread belongs in. A library may do a task's reading on threads of its own."""
    if own_log := _active_logs.get(threading.get_ident()):
        return [own_log]
    if threading.current_thread() is threading.main_thread() or any(map(is_tilewright, _stack_modules(caller))):
        return []
    return list(_active_logs.values())


def _is_loading_code(caller: FrameType) -> bool:
    """Whether an event comes from importing, quoting or compiling code."""
    for module in _stack_modules(caller):
        if module.startswith((*_SOURCE_READERS, *_COMPILERS)):
            return True
        if module.partition(".")[0] not in _FILE_HELPERS:
            return False
    return False


def _stack_modules(frame: FrameType | None) -> Iterator[str]:
    """The module of each frame on a stack, innermost first."""
    while frame:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back
