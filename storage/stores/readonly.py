"""What the stores within files have in common."""

from typing import NoReturn

from tilewright.core.errors import RefusedError
from tilewright.storage.stores.folder import Folder
from tilewright.storage.stores.store import Store


class ReadOnly(Store):
    """Its root is a local path, from which `source_at` opens it again."""

    def split(self) -> tuple[Store, str]:
        return Folder(self.root).split()

    def path_from(self, other: Store) -> str:
        return Folder(self.root).path_from(other)

    def require_writable(self) -> NoReturn:
        raise RefusedError(f"{self} can only be read. Write to a Zarr folder.")
