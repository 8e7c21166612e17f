"""Keeps a worker from committing results that are made from other inputs than the rest of the job."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from functools import cached_property

from tilewright.core.errors import FencedError
from tilewright.storage.checkpoint.dependencies import FILE, GONE, WRITTEN, Dependencies, DependencyNotes, is_task_input
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.seen_sources import SeenObjects, read_seen
from tilewright.storage.native.chunks import Chunks
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store, is_in_stores
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.code_survey import library_versions
from tilewright.tasks.usercode.file_log import FileLog

_FEW_FILES = 16  # Up to so many of the files that a task names are polled after every tile.
_POLLING_SHARE = 0.05  # With more files, polling takes at most this share of the time.


class InputChanged(BaseException):
    """An input is not what the finished chunks had. It stops the worker, so that the driver decides what to do.

    Not an Exception, so that a task does not swallow it.
    """

    def __init__(self, conflicts: Mapping[str, list[str]] | None = None) -> None:
        self.conflicts = dict(conflicts or {})  # The changed dependencies. If none, a source's chunk is gone.


class SourceGuard:
    """Tells a source's chunk or shard that has vanished from one that was always absent."""

    def __init__(self, stage: Stage, output: Store, job_id: str) -> None:
        self._stage = stage
        self._output = output
        self._job_id = job_id

    @cached_property
    def _seen(self) -> dict[str, SeenObjects]:
        """The stored objects of each source that the job's audits have seen."""
        return read_seen(self._output, self._job_id)

    def check(self, name: str, chunks: Chunks) -> None:
        """Checks what was read of an input. Raises InputChanged if a stored object that an audit has seen is absent."""
        source = self._stage.inputs[name]
        absent = chunks["number"][chunks["size"] < 0]
        seen = self._seen.get(name) if len(absent) and not source.is_intermediate else None
        if seen and seen.has_any(source.layout.stored_objects_of(absent)):
            raise InputChanged


class PassiveFileListener:
    """Hears of a task's use of files, and notes nothing. It serves the halo check, before a job has a checkpoint."""

    def __init__(self, stage: Stage, output: Store) -> None:
        self._stores = [output, *(source.store for source in stage.inputs.values())]
        self.abandoned = False  # Set when the worker is closed, though a hung task may live on.

    def attach(self, log: FileLog) -> None:
        """Ignores the log of a task that is about to run."""

    def owns(self, path: str) -> bool:
        """Whether a file belongs to the job's own stores."""
        return is_in_stores(path, self._stores)

    def note_writes(self, names: list[str]) -> None:
        """Ignores that the task is about to write a file."""


class DependencyGuard(PassiveFileListener):
    """Compares the files and libraries that a stage's tasks use with the checkpoint's notes, and notes what is new."""

    def __init__(self, stage: Stage, record: JobRecord, staging: Staging, *, gpu: bool) -> None:
        super().__init__(stage, staging.store)
        self._record = record
        self._staging = staging
        self._gpu = gpu
        self._notes = DependencyNotes(staging.store, record.job_id)
        self._lock = threading.RLock()
        self._events_taken: dict[FileLog, int] = {}  # For each attached log, how many events were taken.
        self._unchecked: list[tuple[str, str]] = []  # Dependencies' names and values, until they are noted.
        self._next_poll = 0.0  # When the named files are next looked at.
        self._awaited_libraries: set[str] = set()  # The tasks may use them, but have not imported them yet.

    @cached_property
    def _noted(self) -> Dependencies:
        """What the checkpoint has noted, as far as this worker knows."""
        return self._notes.read()

    def attach(self, log: FileLog) -> None:
        """Starts to follow a task's log, unless it already does."""
        if log not in self._events_taken:
            self._events_taken[log] = 0
            self._awaited_libraries |= log.uses.libraries_on(gpu=self._gpu)
            log.observed.checksums = self._noted.checksums | log.observed.checksums

    def note_writes(self, names: list[str]) -> None:
        """Notes that the task is about to write a file.

        It does so at once, so that no kill can leave the file changed and the checkpoint unaware of who did it.
        """
        # A fault of the store is not the task's to handle. The log has the write too, so `check` tries again.
        with self._lock, contextlib.suppress(OSError, FencedError):
            self._publish(self._not_yet_noted((name, WRITTEN) for name in names))

    def check(self) -> None:
        """Raises InputChanged if a dependency is not what the finished chunks had, and notes any that is new.

        Call it before a result is stored.
        """
        if not self._events_taken:
            return
        with self._lock:
            self._unchecked += [*self._take_events(), *self._take_imported_libraries()]
            new_values = self._not_yet_noted(self._unchecked)
            if new_values.values and self._conflicts(new_values):
                self._noted.update(self._notes.read())  # Another worker may have seen the task write it.
                for name in self._conflicts(new_values):
                    if any(log.has_updated(name) for log in self._events_taken):
                        new_values.add(name, WRITTEN)
                if conflicts := self._conflicts(new_values):
                    raise InputChanged(conflicts)
            self._publish(new_values)
            self._unchecked.clear()

    def _take_events(self) -> list[tuple[str, str]]:
        """The names and values that the logs have gained since the last call. Polls the named files if that is due."""
        started = time.monotonic()
        if started >= self._next_poll:
            named = [path for path in self._record.named_files if self._may_count(FILE + path)]
            for log in self._events_taken:
                log.check_named_files(named)
            if len(named) > _FEW_FILES:
                self._next_poll = started + (time.monotonic() - started) / _POLLING_SHARE
        events = []
        for log, taken in self._events_taken.items():
            new = log.events[taken:]
            events += new
            self._events_taken[log] = taken + len(new)
        return events

    def _may_count(self, name: str) -> bool:
        """Whether a file may be an input of the task: it is not known to be one that the task makes."""
        return name not in self._noted.values or is_task_input(self._noted.values[name])

    def _take_imported_libraries(self) -> Iterable[tuple[str, str]]:
        """The names and versions of the awaited libraries that were imported since the last call."""
        imported = self._awaited_libraries.intersection(sys.modules) if self._awaited_libraries else set()
        self._awaited_libraries -= imported
        return library_versions(imported).items()

    def _not_yet_noted(self, observations: Iterable[tuple[str, str]]) -> Dependencies:
        """The observations that count, and that the checkpoint does not have."""
        new_values = Dependencies()
        for name, value in observations:
            noted = self._noted.values.get(name, set())
            # A file that the task writes does not count. Nor does a missing one, unless the task was once given it.
            counts = WRITTEN not in noted and (value != GONE or is_task_input(noted))
            if counts and value not in noted:
                new_values.add(name, value)
        return new_values

    def _conflicts(self, new_values: Dependencies) -> dict[str, list[str]]:
        """The dependencies whose new values disagree with each other or with the notes, without consent."""
        combined = {name: values | self._noted.values.get(name, set()) for name, values in new_values.values.items()}
        return Dependencies(combined).conflicts(self._record)

    def _publish(self, new_values: Dependencies) -> None:
        """Adds new values to the checkpoint's notes, with the checksums that are known of their files."""
        if new_values.values:
            paths = [name.removeprefix(FILE) for name in new_values.values]
            for checksums in (log.observed.checksums for log in self._events_taken):
                new_values.checksums |= {path: checksums[path] for path in paths if path in checksums}
            self._notes.publish(self._staging, new_values)
            self._noted.update(new_values)
