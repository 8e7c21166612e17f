"""The file that `measure` or `stats` writes, with its checkpoint beside it."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xxhash

from tilewright.storage.errors import FailedError, RefusedError
from tilewright.storage.provenance import require_no_link, require_unrelated
from tilewright.storage.staging import CHECKPOINT, Staging, checksum
from tilewright.storage.store import BESIDE, Store

SUFFIX = ".checkpoint"
_WRITTEN = f"{CHECKPOINT}/written"  # The checksum of each file that the job has written, a line each.


@dataclass(frozen=True)
class ResultFile:
    place: Store

    @classmethod
    def written_by(cls, checkpoint: Store) -> "ResultFile | None":
        folder, name = checkpoint.split()
        file = cls(folder.child(name.removesuffix(SUFFIX)))
        return file if name.endswith(SUFFIX) and file._written() else None

    @property
    def name(self) -> str:
        return self.place.split()[1]

    @property
    def checkpoint(self) -> Store:
        return self.place.split()[0].child(self.name + SUFFIX)

    def require_free(self, sources: Sequence[Store], *, overwrite: bool) -> None:
        if not self.place.remote and os.path.isdir(self.place.root):
            raise RefusedError(f"{self.place} is a folder. Give --to the name of a file.")
        if any(source.holds(self.place.root) for source in sources):
            raise RefusedError(f"{self.place} is the source itself. Give --to a new file.")
        if self._is_foreign():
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
            if not overwrite and self._is_foreign():
                raise FailedError(f"{self.place} was written by something else meanwhile. Move it, and run again.")
            staging.put(_WRITTEN, "".join(f"{each}\n" for each in (*self._written(), digest.intdigest())).encode())
            draft.commit()
        staging.sync([key])

    def is_intact(self) -> bool:
        """Whether it holds what the job wrote last."""
        return self._checksum() in self._written()[-1:]

    def _is_foreign(self) -> bool:
        """Whether it holds something that the job never wrote."""
        return self._checksum() not in (None, *self._written())

    def _checksum(self) -> int | None:
        found = checksum(*self.place.split())
        return found[1] if found else None

    def _written(self) -> list[int]:
        return [int(line) for line in (self.checkpoint.get(_WRITTEN) or b"").split() if line.isdigit()]
