"""Changes a folder by moving files into and out of a staging folder, which fails once that is gone."""

import contextlib
import functools
import itertools
import os
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import xxhash

from tilewright.storage.native import files
from tilewright.storage.stores import disk
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.folder_threads import shares, threaded_map
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store, Version

_REMOVALS_PER_CALL = 16  # Those of one call keep their order, as an array's few metadata files must.

# Together they give unique names for temporary files, with no system call for each.
_PROCESS_TOKEN = secrets.token_hex(8)
_file_numbers = itertools.count()


@dataclass(frozen=True)
class FolderStaging(Staging):
    """The staging of a local folder. It is open while its staging folder exists."""

    store: Store
    folder: str

    def open(self) -> None:
        path = self.store.path(self.folder)
        _make_durable_folder(os.path.dirname(path))
        disk.make_folder(path)

    def close(self) -> None:
        path = self.store.path(self.folder)
        disk.rename(path, f"{path}-ended")
        disk.delete(f"{path}-ended")

    def is_open(self) -> bool:
        return os.path.isdir(self.store.path(self.folder))

    def signal(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError, FileExistsError):  # The run has ended, or was told before.
            os.close(disk.create(self.store.path(f"{self.folder}/{name}")))

    def claim(self, key: str, data: bytes) -> bool:
        path = self.store.path(key)
        _make_durable_folder(os.path.dirname(path))
        try:
            descriptor = disk.create(path)
        except FileExistsError:
            return False
        try:
            disk.write(descriptor, data)
            disk.sync(descriptor)
        except OSError:
            disk.delete(path)  # Or the next run would have to wait for an unknown holder.
            raise
        finally:
            os.close(descriptor)
        disk.sync_folder(os.path.dirname(path))
        return True

    def draft(self, key: str) -> "StagedFile":
        return StagedFile(self, key)

    def put(self, key: str, data: disk.BytesLike) -> None:
        def attempt() -> None:
            with contextlib.closing(StagedFile(self, key)) as file:
                file.append(data)
                file.commit()

        retrying(attempt)
        self.sync([key])

    def remove(self, key: str) -> None:
        if removed := self._move_away(key):
            disk.delete(removed)

    def _move_away(self, key: str) -> str | None:
        """Takes a file or folder out of the store at once. Returns where it is now, or None if there was none."""
        removed = self.temporary_path()
        path = self.store.path(key)
        try:
            retrying(lambda: os.lstat(path))  # A rename waits for its turn even if there is nothing to move.
            retrying(lambda: disk.rename(path, removed))
        except FileNotFoundError:
            self.check()
            return None
        return removed

    def remove_all(self, keys: Sequence[str]) -> None:
        def remove_in_order(part: slice) -> None:
            for key in keys[part]:
                self.remove(key)

        list(threaded_map(remove_in_order, shares(len(keys), _REMOVALS_PER_CALL)))
        self.sync(keys)

    def remove_folder(self, folder: str) -> None:
        if removed := self._move_away(folder):
            # A temporary array is as large as the output, and one thread frees only a few gigabytes a second.
            tree = () if os.path.islink(removed) else os.walk(removed)  # What a link leads to is not ours.
            files = (os.path.join(parent, name) for parent, _, names in tree for name in names)
            list(threaded_map(disk.delete, files))
            disk.delete(removed)

    def clear(self, folder: str, keep: Collection[str]) -> None:
        names = sorted(set(self.store.names(folder)).difference(keep))
        self.remove_all([f"{folder}/{name}" if folder else name for name in names])

    def sync(self, keys: Iterable[str]) -> None:
        folders: set[str] = set()  # All that lie above the keys, up to the root, which is "".
        for key in keys:
            while key:
                key = key.rpartition("/")[0]
                if key in folders:
                    break
                folders.add(key)
        paths = [self.store.path(folder) for folder in sorted(folders, reverse=True)]
        for path in files.sync_folders(paths):
            with contextlib.suppress(FileNotFoundError):  # An absent object's folder may be absent too.
                retrying(functools.partial(disk.sync_folder, path))

    def delegate(self, name: str) -> "FolderStaging":
        folder = f"{self.folder}/{name}"
        try:
            retrying(lambda: disk.make_folder(self.store.path(folder)))
        except FileNotFoundError:
            self.check()
            raise
        return FolderStaging(self.store, folder)

    def revoke(self, other: Staging) -> None:
        self.remove(other.folder)

    def temporary_path(self) -> str:
        """A new, unique path within the staging folder."""
        return self.store.path(f"{self.folder}/{_PROCESS_TOKEN}{next(_file_numbers):x}")

    def move_into_place(self, path: str, key: str) -> None:
        """Moves a staged file to its key, making the folders above that if need be."""
        try:
            disk.place(path, self.store.path(key))
        except FileNotFoundError:
            self.check()
            self._make_folders_above(key)
            try:
                disk.place(path, self.store.path(key))
            except FileNotFoundError:
                self.check()
                raise

    def _make_folders_above(self, key: str) -> None:
        """Makes the folders above a key, but never the store's own, so that a deleted output does not come back."""
        if folder := key.rpartition("/")[0]:
            with contextlib.suppress(FileExistsError):
                try:
                    disk.make_folder(self.store.path(folder))
                except FileNotFoundError:
                    self._make_folders_above(folder)
                    disk.make_folder(self.store.path(folder))


class StagedFile:
    """A `Draft` in a local folder: a temporary file that is moved to its key once it is whole."""

    def __init__(self, staging: FolderStaging, key: str) -> None:
        self._staging = staging
        self._key = key
        self._path = staging.temporary_path()
        try:
            self._descriptor: int | None = disk.create(self._path)
        except FileNotFoundError:
            staging.check()
            raise
        self._hash = xxhash.xxh3_64()
        self._placed = False
        self.size = 0

    def append(self, data: disk.BytesLike) -> None:
        """Adds bytes to the file's end."""
        assert self._descriptor is not None
        self._hash.update(data)
        disk.write(self._descriptor, data)
        self.size += len(data)

    def commit(self) -> tuple[Version, int]:
        """Syncs the file and puts it in place. Returns its version and checksum."""
        assert self._descriptor is not None
        disk.sync(self._descriptor)
        version = version_of(os.fstat(self._descriptor))
        self._close_descriptor()
        self._staging.move_into_place(self._path, self._key)
        self._placed = True
        return version, self._hash.intdigest()

    def close(self) -> None:
        """Deletes the file unless it was committed."""
        self._close_descriptor()
        if not self._placed:
            disk.delete(self._path)

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _make_durable_folder(path: str) -> None:
    """Makes a folder and any that are missing above it, and syncs the parent of each."""
    parent = os.path.dirname(path)
    if not os.path.isdir(path):
        _make_durable_folder(parent)
        with contextlib.suppress(FileExistsError):
            disk.make_folder(path)
        disk.sync_folder(parent)
