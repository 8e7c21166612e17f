"""The file that `measure`, `stats` or a table task writes, with its checkpoint beside it.

`written` in that checkpoint has the checksum of each file that the job has written or may replace: in decimal, a line
each, the latest last.
"""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xxhash

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import FailedError, RefusedError
from tilewright.storage.checkpoint.consent import DetectedChange, change_digest
from tilewright.storage.outputs.overwriting.provenance import require_no_link, require_unrelated
from tilewright.storage.stores.staging import CHECKPOINT, Staging, read_checksum
from tilewright.storage.stores.store import ABSENT, SIBLING_PREFIX, Store

CHECKPOINT_SUFFIX = ".checkpoint"
_WRITTEN = f"{CHECKPOINT}/written"


@dataclass(frozen=True)
class ResultFile:
    """A job's result file. The checksums in its checkpoint tell the job's own writes from another program's."""

    location: Store  # Its root is the path of the file itself.
    argument: str = "--to"  # What names it in the command.

    @classmethod
    def written_by(cls, checkpoint: Store) -> "ResultFile | None":
        """The file that belongs to this checkpoint, or None if it is no such checkpoint or has written none."""
        folder, name = checkpoint.split()
        file = cls(folder.child(name.removesuffix(CHECKPOINT_SUFFIX)))
        if name.endswith(CHECKPOINT_SUFFIX) and file._own_checksums():
            return file
        return None

    @property
    def name(self) -> str:
        """The file's name within its folder."""
        return self.location.split()[1]

    @property
    def checkpoint(self) -> Store:
        """The folder beside the file that holds its job's checkpoint."""
        return self.location.split()[0].child(self.name + CHECKPOINT_SUFFIX)

    def require_free(self, sources: Sequence[Store], *, overwrite: bool, resumes: bool) -> None:
        """Refuses unless the job may write the file.

        `resumes` says that the checkpoint is this job's. An edit of what it wrote is then left to `edit`.
        """
        if not self.location.remote and os.path.isdir(self.location.root):
            raise RefusedError(f"{self.location} is a folder. Give {self.argument} the name of a file.")
        if any(source.contains_path(self.location.root) for source in sources):
            raise RefusedError(f"{self.location} is the source itself. Give {self.argument} a new file.")
        if self._is_foreign() and not (resumes and self._own_checksums()):
            require_unrelated(sources, self.location)
            if not overwrite:
                raise RefusedError(
                    f"{self.location} already exists. Choose another with {self.argument}, or add --overwrite."
                )
            require_no_link([source.root for source in sources], self.location)

    def write(self, staging: Staging, parts: Iterable[bytes], interrupt: InterruptCheck, *, overwrite: bool) -> None:
        """Writes the file atomically and durably. Fails if another program has written it meanwhile."""
        key = SIBLING_PREFIX + self.name
        digest = xxhash.xxh3_64()
        with contextlib.closing(staging.draft(key)) as draft:
            for part in parts:
                interrupt()
                draft.append(part)
                digest.update(part)
            if overwrite and not self._own_checksums():
                self.give_up_edit(staging)
            if self._is_foreign():
                raise FailedError(f"{self.location} was written by something else meanwhile. Move it, and run again.")
            # The checksum comes before the file, so that a kill between the two leaves nothing that looks foreign.
            self._save_checksums(staging, [*self._own_checksums(), digest.intdigest()])
            draft.commit()
        staging.sync([key])

    def edit(self) -> DetectedChange | None:
        """The change that needs consent if another program has rewritten the job's file, and otherwise None."""
        if not (self._own_checksums() and self._is_foreign()):
            return None
        text = f"another program has rewritten {self.name}"
        return DetectedChange("lost-edits", text, "Going on would undo that.", change_digest(self._checksum()))

    def give_up_edit(self, staging: Staging) -> None:
        """Lets the job replace what the file holds now."""
        present = self._checksum()
        if present not in (None, *self._own_checksums()):
            # First, since the last is the job's latest result.
            self._save_checksums(staging, [present, *self._own_checksums()])

    def is_gone(self) -> bool:
        """Whether the file is absent."""
        folder, name = self.location.split()
        return folder.version(name) == ABSENT

    def is_intact(self) -> bool:
        """Whether the file holds what the job wrote last."""
        return self._checksum() in self._own_checksums()[-1:]

    def _is_foreign(self) -> bool:
        """Whether the file holds something that the job never wrote, and may not replace."""
        return self._checksum() not in (None, *self._own_checksums())

    def _checksum(self) -> int | None:
        """The checksum of what the file holds now, or None if it is absent."""
        folder, name = self.location.split()
        stored = read_checksum(folder, name)
        if stored is None:
            return None
        _, file_checksum = stored
        return file_checksum

    def _save_checksums(self, staging: Staging, checksums: Iterable[int | None]) -> None:
        staging.put(_WRITTEN, "".join(f"{value}\n" for value in checksums).encode())

    def _own_checksums(self) -> list[int]:
        """The checksums of what the job has written or may replace, the latest last."""
        lines = (self.checkpoint.get(_WRITTEN) or b"").split()
        return [int(line) for line in lines if line.isdigit()]
