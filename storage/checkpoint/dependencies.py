"""The files and libraries that a job's tasks were seen to use, as its checkpoint notes them.

A note is TWDEPS02, the job id and JSON. Notes are merged when the job completes. `values` has a list for each `file
PATH` and `library MODULE`. `checksums` has, for each path, a size, time and ctime with the checksum that went with
them. A value is one of these:

- A version, or a file's 128-bit XXH3. A worker notes it before it stores a result made with it.
- `gone`: the task tried to open a file that it once read, and it was not there.
- `written`: the task writes the file, which therefore does not count. That is noted before the write, and holds for all
  the outputs of a run.
- `fresh `, and perhaps a checksum: the file changed during the very call that used it. If all its values are such, it
  does not count.

Two values of one dependency that counts are new code, unless consents list them all.
"""

import functools
import json
import os
import secrets
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import xxhash

from tilewright.storage.checkpoint.envelope import seal, unseal
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.staging import CHECKPOINT, Staging
from tilewright.storage.stores.store import Store, Version

DEPENDENCIES = f"{CHECKPOINT}/dependencies"
# A dependency's name begins with its kind.
FILE = "file "
LIBRARY = "library "
# A file's value is the checksum of its content, a library's its version. A file has three other kinds of value.
GONE = "gone"  # The task tried to open it in vain. That is noted only of a file that it once read.
WRITTEN = "written"  # The task writes it, so it does not count.
FRESH = "fresh "  # Prefixes the checksum of a file that changed while the task ran, as if made for each tile.


@dataclass
class Dependencies:
    """The values that some files and libraries were seen to have."""

    values: dict[str, set[str]] = field(default_factory=dict)  # By name: every value that it was seen to have.
    # By path: a version of the file and the checksum that went with it, so that the file need not be read again.
    checksums: dict[str, tuple[Version, str]] = field(default_factory=dict)

    def add(self, name: str, value: str) -> None:
        """Notes one value of one dependency."""
        self.values.setdefault(name, set()).add(value)

    def update(self, other: "Dependencies") -> None:
        """Adds all that `other` has seen."""
        for name, values in other.values.items():
            self.values.setdefault(name, set()).update(values)
        self.checksums |= other.checksums

    def has_library(self, module: str) -> bool:
        """Whether any version of this library is noted."""
        return LIBRARY + module in self.values

    def checksum(self, path: str) -> str | None:
        """The checksum of a regular file's present content, or None if there is no such file that can be read."""
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return None
            version = version_of(status)
            known_version, _ = self.checksums.get(path, (None, None))
            if version != known_version:
                self.checksums[path] = version, _file_checksum(os.path.abspath(path), version)
        except (OSError, ValueError):
            return None
        return self.checksums[path][1]

    def add_file_checksums(self, paths: Iterable[str] | None = None) -> None:
        """Adds the present checksums of these files, or by default of all the noted files that are inputs."""
        if paths is None:
            inputs = (name for name, values in self.values.items() if name.startswith(FILE) and is_task_input(values))
            paths = [name.removeprefix(FILE) for name in inputs]
        for path in paths:
            if checksum := self.checksum(path):
                self.add(FILE + path, checksum)

    def conflicts(self, record: JobRecord) -> dict[str, list[str]]:
        """The dependencies that have had several values without consent, with those values."""
        conflicts = {}
        for name, values in sorted(self.values.items()):
            distinct = {value.removeprefix(FRESH) for value in values}
            if len(distinct) > 1 and is_task_input(values):
                accepted = {value for consent in record.consents for value in consent.values.get(name, ())}
                if not distinct <= accepted:
                    conflicts[name] = sorted(distinct)
        return conflicts


@functools.lru_cache(64)  # The arrays of one run share their files.
def _file_checksum(path: str, version: Version) -> str:
    """The checksum of a file's content. `version` serves only as a part of the cache's key."""
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(4 << 20):
            digest.update(piece)
    return digest.hexdigest()


def is_task_input(values: set[str]) -> bool:
    """Whether a dependency with these values is something that the task is given, and does not make itself."""
    return WRITTEN not in values and not all(value.startswith(FRESH) for value in values)


def describe_conflicts(conflicts: Mapping[str, list[str]]) -> list[str]:
    """A phrase for each changed dependency. A library's versions are shown, and a file's checksums are not."""
    return [
        f"the {name} changed" if name.startswith(FILE) else f"the {name} changed ({' and '.join(values)})"
        for name, values in conflicts.items()
    ]


@dataclass(frozen=True)
class DependencyNotes:
    """A job's dependencies as its checkpoint stores them.

    Each note is an immutable file with what one writer has newly seen. The notes add up in any order.
    """

    store: Store
    job_id: str

    @property
    def _header(self) -> bytes:
        return b"TWDEPS02" + bytes.fromhex(self.job_id)

    def read(self) -> Dependencies:
        """Everything that the notes say, merged."""
        return self._merged(self._keys())

    def publish(self, staging: Staging, dependencies: Dependencies) -> None:
        """Adds one note, atomically and durably."""
        values_by_name = {name: sorted(values) for name, values in dependencies.values.items()}
        note = {"values": values_by_name, "checksums": dependencies.checksums}
        staging.add(f"{DEPENDENCIES}/{secrets.token_hex(8)}", seal(self._header, json.dumps(note).encode()))

    def compact(self, staging: Staging) -> None:
        """Merges the notes into one. No worker may be at work, as it could miss them all."""
        keys = self._keys()
        if len(keys) > 1:
            self.publish(staging, self._merged(keys))
            staging.remove_all(keys)

    def _keys(self) -> list[str]:
        return [f"{DEPENDENCIES}/{name}" for name in self.store.names(DEPENDENCIES)]

    def _merged(self, keys: list[str]) -> Dependencies:
        """Reads and merges these notes. One that is absent, damaged or another job's is skipped."""
        merged = Dependencies()
        for data in self.store.map(self.store.get, keys):
            if content := unseal(self._header, data):
                note = json.loads(bytes(content))
                checksums = {path: (Version(*version), value) for path, (version, value) in note["checksums"].items()}
                values_by_name = {name: set(values) for name, values in note["values"].items()}
                merged.update(Dependencies(values_by_name, checksums))
        return merged
