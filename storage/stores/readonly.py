"""The base of the stores that lie within a file, such as a zip or a TIFF."""

from typing import NoReturn

from tilewright.core.errors import RefusedError
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import Store


class ReadOnlyStore(Store):
    """A store within a file, which cannot be written.

    Its root is a local path, from which `source_at` opens it again.
    """

    def contains_path(self, path: str) -> bool:
        """Also true of each file that it is read from, so that no result replaces one."""
        return super().contains_path(path) or self.is_backed_by(path)

    def is_backed_by(self, path: str) -> bool:
        return super().contains_path(path)

    def split(self) -> tuple[Store, str]:
        return FolderStore(self.root).split()

    def path_from(self, other: Store) -> str:
        return FolderStore(self.root).path_from(other)

    def require_writable(self) -> NoReturn:
        raise RefusedError(f"{self} can only be read. Write to a Zarr folder.")
