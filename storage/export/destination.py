"""The file that an export writes. It is made in a hidden folder beside its place, and named only once it is whole."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from tilewright.core.errors import FailedError, RefusedError
from tilewright.storage.outputs.overwriting.provenance import require_no_link, require_unrelated
from tilewright.storage.stores import disk
from tilewright.storage.stores.store import Store, is_in_stores

# GDAL prefers what these files say to the TIFF beside them: its georeferencing, its overviews and its mask.
_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")
_LOCK = "lock"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EINVAL, errno.EIO)


@dataclass(frozen=True)
class Destination:
    """The place of an exported file, and whether what is there may be replaced."""

    location: Store  # Its root is the path of the file itself.
    overwrite: bool

    def require_free(self, sources: Sequence[Store]) -> None:
        """Refuses unless the file may be written."""
        path = self.location.root
        exists = os.path.lexists(path)
        # Where names ignore case, two spellings may be one file.
        same_file = exists and any(os.path.isfile(each.root) and os.path.samefile(each.root, path) for each in sources)
        if same_file or is_in_stores(path, sources) or any(map(self.location.contains, sources)):
            raise RefusedError(f"{path} is the source, or a part of it. Export to a new file outside it.")
        if exists and not os.path.isfile(path):
            raise RefusedError(f"{path} exists, and is not a regular file. Give the name of a new file.")
        if exists:
            require_unrelated(sources, self.location)
            require_no_link([source.root for source in sources], self.location)
        if not self.overwrite:
            if exists:
                raise RefusedError(f"{path} already exists. Choose another name, or add --overwrite.")
            if sidecars := self._sidecars():
                raise RefusedError(
                    f"GDAL would take {sidecars[0]} to describe the new file. Choose another name, "
                    "or add --overwrite to delete it."
                )

    @contextlib.contextmanager
    def scratch_folder(self) -> Iterator[str]:
        """A new folder beside the file, for the length of a block. Those that killed exports left are removed."""
        parent, name = os.path.split(self.location.root)
        prefix = f".tilewright-export-{xxhash.xxh32_hexdigest(os.fsencode(name))}-"
        try:
            os.makedirs(parent, exist_ok=True)
            for entry in os.listdir(parent):
                if entry.startswith(prefix):
                    _remove_if_abandoned(os.path.join(parent, entry))
            folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
        except OSError as error:
            raise RefusedError(f"Cannot write in {parent}: {error.strerror}. Choose another folder.") from None
        try:
            with open(os.path.join(folder, _LOCK), "wb") as lock:
                with contextlib.suppress(OSError):  # Without locks, an abandoned folder stays.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, finished: str) -> None:
        """Gives a finished file its name, atomically and durably."""
        path = self.location.root
        with open(finished, "rb+") as file:
            disk.sync(file.fileno())
        if self.overwrite:
            disk.rename(finished, path)
            for sidecar in self._sidecars():
                os.unlink(sidecar)
        else:
            try:
                os.link(finished, path)  # Unlike a rename, it replaces nothing.
            except OSError as error:
                if os.path.lexists(path):
                    raise FailedError(
                        f"{path} was written by something else meanwhile, and is kept. Choose another name."
                    ) from None
                if error.errno not in _NO_HARD_LINKS:
                    raise
                disk.rename(finished, path)
        with contextlib.suppress(OSError):  # Not every file system can, and the file is whole either way.
            disk.sync_folder(os.path.dirname(path))

    def _sidecars(self) -> list[str]:
        return [path for suffix in _SIDECAR_SUFFIXES if os.path.isfile(path := self.location.root + suffix)]


def _remove_if_abandoned(folder: str) -> None:
    """Removes a scratch folder unless an export holds its lock."""
    with contextlib.suppress(OSError):
        with open(os.path.join(folder, _LOCK), "rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
