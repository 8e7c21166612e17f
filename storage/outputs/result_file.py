"""The file that `measure` or `stats` writes, with its checkpoint beside it."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xxhash

from tilewright.core.errors import FailedError, RefusedError
from tilewright.storage.checkpoint.consent import Change, digest_of
from tilewright.storage.outputs.provenance import require_no_link, require_unrelated
from tilewright.storage.stores.staging import CHECKPOINT, Staging, checksum
from tilewright.storage.stores.store import ABSENT, BESIDE, Store

CHECKPOINT_SUFFIX = ".checkpoint"
# The checksum of each file that the job has written or may replace, a line each, the latest last.
_WRITTEN = f"{CHECKPOINT}/written"


@dataclass(frozen=True)
class ResultFile:
    place: Store

    @classmethod
    def written_by(cls, checkpoint: Store) -> "ResultFile | None":
        folder, name = checkpoint.split()
        file = cls(folder.child(name.removesuffix(CHECKPOINT_SUFFIX)))
        return file if name.endswith(CHECKPOINT_SUFFIX) and file._written() else None

    @property
    def name(self) -> str:
        return self.place.split()[1]

    @property
    def checkpoint(self) -> Store:
        return self.place.split()[0].child(self.name + CHECKPOINT_SUFFIX)

    def require_free(self, sources: Sequence[Store], *, overwrite: bool, resumes: bool) -> None:
        """`resumes` says that the checkpoint is this job's. An edit of what it wrote is then left to `edit`."""
        if not self.place.remote and os.path.isdir(self.place.root):
            raise RefusedError(f"{self.place} is a folder. Give --to the name of a file.")
        if any(source.holds(self.place.root) for source in sources):
            raise RefusedError(f"{self.place} is the source itself. Give --to a new file.")
        if self._is_foreign() and not (resumes and self._written()):
            require_unrelated(sources, self.place)
            if not overwrite:
                raise RefusedError(f"{self.place} already exists. Choose another with --to, or add --overwrite.")
            require_no_link([source.root for source in sources], self.place)

    def write(self, staging: Staging, parts: Iterable[bytes], *, overwrite: bool) -> None:
        key, digest = BESIDE + self.name, xxhash.xxh3_64()
        with contextlib.closing(staging.draft(key)) as draft:
            for part in parts:
                draft.append(part)
                digest.update(part)
            if overwrite and not self._written():
                self.give_up_edit(staging)
            if self._is_foreign():
                raise FailedError(f"{self.place} was written by something else meanwhile. Move it, and run again.")
            self._note(staging, [*self._written(), digest.intdigest()])
            draft.commit()
        staging.sync([key])

    def edit(self) -> Change | None:
        if not (self._written() and self._is_foreign()):
            return None
        text = f"another program has rewritten {self.name}"
        return Change("lost-edits", text, "Going on would undo that.", digest_of(self._checksum()))

    def give_up_edit(self, staging: Staging) -> None:
        if (found := self._checksum()) not in (None, *self._written()):
            self._note(staging, [found, *self._written()])

    def is_gone(self) -> bool:
        folder, name = self.place.split()
        return folder.version(name) == ABSENT

    def is_intact(self) -> bool:
        """Whether it holds what the job wrote last."""
        return self._checksum() in self._written()[-1:]

    def _is_foreign(self) -> bool:
        """Whether it holds something that the job never wrote."""
        return self._checksum() not in (None, *self._written())

    def _checksum(self) -> int | None:
        found = checksum(*self.place.split())
        return found[1] if found else None

    def _note(self, staging: Staging, checksums: Iterable[int | None]) -> None:
        staging.put(_WRITTEN, "".join(f"{each}\n" for each in checksums).encode())

    def _written(self) -> list[int]:
        return [int(line) for line in (self.checkpoint.get(_WRITTEN) or b"").split() if line.isdigit()]
