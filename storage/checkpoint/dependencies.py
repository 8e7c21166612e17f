"""The files and libraries that a job's tasks were seen to use, as its checkpoint notes them."""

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
FILE, LIBRARY = "file ", "library "
# A file's value is the checksum of its content, a library's its version. A file has three other kinds of value.
GONE = "gone"  # The task tried to open it in vain. That is noted only of a file that it once read.
WRITTEN = "written"  # The task writes it, so it does not count.
FRESH = "fresh "  # Before a checksum: it changed while the task ran, as when a subprocess makes it for each tile.


@dataclass
class Dependencies:
    values: dict[str, set[str]] = field(default_factory=dict)  # All that each was seen to have.
    # For each file, a version and its checksum, so that it need not be read again.
    checksums: dict[str, tuple[Version, str]] = field(default_factory=dict)

    def add(self, name: str, value: str) -> None:
        self.values.setdefault(name, set()).add(value)

    def update(self, other: "Dependencies") -> None:
        for name, values in other.values.items():
            self.values.setdefault(name, set()).update(values)
        self.checksums |= other.checksums

    def has_library(self, module: str) -> bool:
        return LIBRARY + module in self.values

    def checksum(self, path: str) -> str | None:
        """Of a regular file's present content. None if there is none that can be read."""
        try:
            if not stat.S_ISREG((status := os.stat(path)).st_mode):
                return None
            if self.checksums.get(path, (None,))[0] != (version := version_of(status)):
                self.checksums[path] = version, _content(os.path.abspath(path), version)
        except (OSError, ValueError):
            return None
        return self.checksums[path][1]

    def look_at_files(self, paths: Iterable[str] | None = None) -> None:
        """Adds the present content of these files, or of those that count."""
        counting = (name for name, values in self.values.items() if name.startswith(FILE) and is_lasting(values))
        for path in [name.removeprefix(FILE) for name in counting] if paths is None else paths:
            if checksum := self.checksum(path):
                self.add(FILE + path, checksum)

    def conflicts(self, record: JobRecord) -> dict[str, list[str]]:
        """The dependencies that have had several values without consent, with those values."""
        found = {}
        for name, values in sorted(self.values.items()):
            distinct = {value.removeprefix(FRESH) for value in values}
            if len(distinct) > 1 and is_lasting(values):
                accepted = {value for consent in record.consents for value in consent.values.get(name, ())}
                if not distinct <= accepted:
                    found[name] = sorted(distinct)
        return found


@functools.lru_cache(64)  # The arrays of one run share their files.
def _content(path: str, version: Version) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(4 << 20):
            digest.update(piece)
    return digest.hexdigest()


def is_lasting(values: set[str]) -> bool:
    """Whether these values are of something that the task is given, and does not make."""
    return WRITTEN not in values and not all(value.startswith(FRESH) for value in values)


def describe_conflicts(conflicts: Mapping[str, list[str]]) -> list[str]:
    return [
        f"the {name} changed" if name.startswith(FILE) else f"the {name} changed ({' and '.join(values)})"
        for name, values in conflicts.items()
    ]


@dataclass(frozen=True)
class DependencyNotes:
    """Immutable files in the checkpoint, each with what one writer has newly seen. Together they need no order."""

    store: Store
    job_id: str

    @property
    def _header(self) -> bytes:
        return b"TWDEPS02" + bytes.fromhex(self.job_id)

    def read(self) -> Dependencies:
        return self._merged(self._keys())

    def publish(self, staging: Staging, news: Dependencies) -> None:
        note = {"values": {name: sorted(values) for name, values in news.values.items()}, "checksums": news.checksums}
        staging.add(f"{DEPENDENCIES}/{secrets.token_hex(8)}", seal(self._header, json.dumps(note).encode()))

    def compact(self, staging: Staging) -> None:
        """Merges the notes into one. No worker may be at work, as it could miss them all."""
        if len(keys := self._keys()) > 1:
            self.publish(staging, self._merged(keys))
            staging.remove_all(keys)

    def _keys(self) -> list[str]:
        return [f"{DEPENDENCIES}/{name}" for name in self.store.names(DEPENDENCIES)]

    def _merged(self, keys: list[str]) -> Dependencies:
        merged = Dependencies()
        for data in self.store.map(self.store.get, keys):
            if content := unseal(self._header, data):
                note = json.loads(bytes(content))
                checksums = {path: (Version(*version), value) for path, (version, value) in note["checksums"].items()}
                merged.update(Dependencies({name: set(values) for name, values in note["values"].items()}, checksums))
        return merged
