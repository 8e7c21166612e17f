"""Keeps a worker from committing results that are made from other inputs than the rest of the job."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from functools import cached_property

from tilewright.core.errors import FencedError
from tilewright.core.grid import Index, ravel
from tilewright.storage.checkpoint.dependencies import FILE, GONE, WRITTEN, Dependencies, DependencyNotes, is_lasting
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.seen_sources import Seen, read_seen
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store, is_in_stores
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.code_survey import library_versions
from tilewright.tasks.usercode.file_log import FileLog

_FEW_FILES = 16  # So many named files are looked at after every tile.
_SHARE_FOR_LOOKING = 0.05  # Of the time, for more.


class Halt(BaseException):
    """Stops a worker, so that the driver decides. Not an Exception, so that a task does not swallow it."""

    def __init__(self, conflicts: Mapping[str, list[str]] | None = None) -> None:
        self.conflicts = dict(conflicts or {})  # The dependencies that changed. Without any, a source object is gone.


class SourceGuard:
    """Tells a source object that has vanished from one that was always absent."""

    def __init__(self, stage: Stage, output: Store, job_id: str) -> None:
        self._stage, self._output, self._job_id = stage, output, job_id

    @cached_property
    def _seen(self) -> dict[str, Seen]:
        return read_seen(self._output, self._job_id)

    def allow_absence(self, name: str, chunk: Index) -> None:
        """For a chunk of an input whose stored object is absent. Raises Halt if an audit has seen that object."""
        source = self._stage.inputs[name]
        seen = None if source.made else self._seen.get(name)
        if seen and seen.has(ravel(source.layout.owner(chunk), source.layout.grid)):
            raise Halt


class Bystander:
    """The witness of a task that runs on trial, before its job has a checkpoint."""

    def __init__(self, stage: Stage, output: Store) -> None:
        self._stores = [output, *(source.store for source in stage.inputs.values())]
        self.abandoned = False

    def attach(self, log: FileLog) -> None:
        pass

    def owns(self, path: str) -> bool:
        return is_in_stores(path, self._stores)

    def note_writes(self, names: list[str]) -> None:
        pass


class DependencyGuard(Bystander):
    """Compares what a stage's tasks use with the checkpoint's notes, and notes what is new."""

    def __init__(self, stage: Stage, record: JobRecord, staging: Staging, *, gpu: bool) -> None:
        super().__init__(stage, staging.store)
        self._record, self._staging, self._gpu = record, staging, gpu
        self._notes = DependencyNotes(staging.store, record.job_id)
        self._lock = threading.RLock()
        self._taken: dict[FileLog, int] = {}  # How many of each log's events.
        self._unvouched: list[tuple[str, str]] = []  # Names and values, until they are noted.
        self._next_look = 0.0  # At the named files.
        self._libraries: set[str] = set()  # Those that the tasks may use, and that are not imported yet.

    @cached_property
    def _noted(self) -> Dependencies:
        return self._notes.read()

    def attach(self, log: FileLog) -> None:
        if log not in self._taken:
            self._taken[log] = 0
            self._libraries |= log.uses.libraries_on(gpu=self._gpu)
            log.observed.checksums = self._noted.checksums | log.observed.checksums

    def note_writes(self, names: list[str]) -> None:
        """At once, so that no kill can leave the file changed and the checkpoint unaware of who did it."""
        # A fault of the store is not the task's to handle. The log has the write too, so `vouch` tries again.
        with self._lock, contextlib.suppress(OSError, FencedError):
            self._publish(self._unnoted((name, WRITTEN) for name in names))

    def vouch(self) -> None:
        """Called before a result is stored. Raises Halt if a dependency is not what the finished chunks had."""
        if not self._taken:
            return
        with self._lock:
            self._unvouched += [*self._logged(), *self._imported_libraries()]
            news = self._unnoted(self._unvouched)
            if news.values and self._conflicts(news):
                self._noted.update(self._notes.read())  # Another worker may have seen the task write it.
                for name in self._conflicts(news):
                    if any(log.has_updated(name) for log in self._taken):
                        news.add(name, WRITTEN)
                if conflicts := self._conflicts(news):
                    raise Halt(conflicts)
            self._publish(news)
            self._unvouched.clear()

    def _logged(self) -> list[tuple[str, str]]:
        if (began := time.monotonic()) >= self._next_look:
            named = [path for path in self._record.named_files if self._may_count(FILE + path)]
            for log in self._taken:
                log.look_at_named(named)
            if len(named) > _FEW_FILES:
                self._next_look = began + (time.monotonic() - began) / _SHARE_FOR_LOOKING
        events = []
        for log, taken in self._taken.items():
            events += (new := log.events[taken:])
            self._taken[log] = taken + len(new)
        return events

    def _may_count(self, name: str) -> bool:
        return name not in self._noted.values or is_lasting(self._noted.values[name])

    def _imported_libraries(self) -> Iterable[tuple[str, str]]:
        imported = self._libraries.intersection(sys.modules) if self._libraries else set()
        self._libraries -= imported
        return library_versions(imported).items()

    def _unnoted(self, observations: Iterable[tuple[str, str]]) -> Dependencies:
        news = Dependencies()
        for name, value in observations:
            noted = self._noted.values.get(name, set())
            if value not in noted and WRITTEN not in noted and (value != GONE or is_lasting(noted)):
                news.add(name, value)
        return news

    def _conflicts(self, news: Dependencies) -> dict[str, list[str]]:
        both = {name: values | self._noted.values.get(name, set()) for name, values in news.values.items()}
        return Dependencies(both).conflicts(self._record)

    def _publish(self, news: Dependencies) -> None:
        if news.values:
            paths = [name.removeprefix(FILE) for name in news.values]
            for known in (log.observed.checksums for log in self._taken):
                news.checksums |= {path: known[path] for path in paths if path in known}
            self._notes.publish(self._staging, news)
            self._noted.update(news)
