"""A folder on a web server as a store. Servers differ in how they answer HEAD, and in how they say "absent".

Where HEAD is refused, or answered with 404, a chunk's first byte is asked for instead. Where 403 is the answer for what
is lacking, a denied metadata file counts as absent. A denied chunk fails the run, unless TILEWRIGHT_403_IS_ABSENT is
set and the server still gives its other files.
"""

import errno
import posixpath
import secrets
from collections.abc import Iterator

from tilewright.core.errors import RefusedError
from tilewright.storage.stores.remote.credentials import ABSENT_403_VARIABLE
from tilewright.storage.stores.remote.errors import Absent, Busy, Forbidden, StoreError, Unreachable
from tilewright.storage.stores.remote.fetch import fetch_meta
from tilewright.storage.stores.remote.reader import RemoteReader
from tilewright.storage.stores.remote.stores import RemoteStore
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import ABSENT, METADATA_FILES, Extent, Version

_NODE_FILES = ("zarr.json", ".zarray", ".zgroup")  # Every array and group has one of them.
_OPTIONAL_FILES = (*METADATA_FILES, ".zmetadata", "METADATA.ome.xml")  # Readers ask for them to see if they exist.
_FIRST_BYTE = (0, 1)


class WebStore(RemoteStore):
    """A folder on a web server, which can be neither listed nor written."""

    listable = False

    def exists(self) -> bool:
        return any(self.version(key) != ABSENT for key in _NODE_FILES)

    def open(self, key: str, first: Extent | None = None) -> RemoteReader | None:
        try:
            return super().open(key, first)
        except Forbidden as denial:
            self._require_absent(key, denial)
            return None

    def version(self, key: str) -> Version:
        try:
            meta = fetch_meta(self.connection, self.locate(key)) if self._answers_head() else None
        except Absent:
            return ABSENT
        except Forbidden as denial:
            self._require_absent(key, denial)
            return ABSENT
        if meta is not None:
            return self._version(key, meta)
        reader = self.open(key, _FIRST_BYTE)
        return ABSENT if reader is None else reader.version

    def _answers_head(self) -> bool:
        """Whether HEAD is known to work. Some servers answer it with 404, which would make every chunk fill."""
        traits = self.connection.traits
        if traits.answers_head is None and traits.served_path is not None:
            try:
                fetch_meta(self.connection, traits.served_path)
            except (Busy, Unreachable):
                raise
            except StoreError:
                traits.answers_head = False
            else:
                traits.answers_head = True
        return bool(traits.answers_head)

    def _require_absent(self, key: str, denial: Forbidden) -> None:
        """Raises unless a 403 for this key may be taken to mean that it is absent.

        That is how a bucket behind a web address answers, if it may not be listed. But so does a server that withholds
        a file, and one whose signature has expired.
        """
        path = self.locate(key)
        folder, name = posixpath.split(path)
        if not self._is_still_serving(folder):
            raise denial
        if self.connection.takes_403_as_absent:
            return
        if self._answer_to(posixpath.join(folder, secrets.token_hex(8))) != 403:  # No file has that name.
            raise denial
        if name not in _OPTIONAL_FILES and CHECKPOINT not in path.split("/"):
            problem = (
                "access was denied (403). This server also answers so for what it lacks, so an absent chunk looks like "
                f"a withheld one. If nothing is withheld, set {ABSENT_403_VARIABLE}=true to read such chunks as fill"
            )
            raise Forbidden(errno.EACCES, problem, denial.filename) from None

    def _is_still_serving(self, folder: str) -> bool:
        """Whether the server gives a file now that it has given before, or else this folder's metadata."""
        served = self.connection.traits.served_path
        paths = [posixpath.join(folder, name) for name in _NODE_FILES] if served is None else [served]
        return any(self._answer_to(path) == 200 for path in paths)

    def _answer_to(self, path: str) -> int:
        """Whether the server gives a file (200), denies it (403) or lacks it (404)."""
        try:
            RemoteReader(self.connection, path, _FIRST_BYTE)
        except Forbidden:
            return 403
        except Absent:
            return 404
        return 200

    def names(self, folder: str = "") -> list[str]:
        """Always raises. An empty answer would pass for an array of nothing but fill."""
        raise StoreError(errno.ENOTSUP, "a web server cannot be listed", self.path(folder))

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        raise StoreError(errno.ENOTSUP, "a web server cannot be listed", self.path(folder))

    def require_writable(self) -> None:
        raise RefusedError(f"{self} can only be read. For an output give a path, or an s3://, gs:// or az:// URL.")
