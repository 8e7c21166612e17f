"""Tries out what an output's store must support, so that a lack is found before any work is done.

A run makes the trials within its staging folder, so a later run removes whatever a kill leaves of them. A dry run makes
none. In a bucket they take eleven requests, and without the right to delete they leave two small objects in
`.tilewright/tmp`.
"""

import contextlib
import errno
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.folder_staging import FolderStaging
from tilewright.storage.stores.remote.staging import BucketStaging
from tilewright.storage.stores.remote.stores import BucketStore
from tilewright.storage.stores.retry import UnsupportedStore, retrying
from tilewright.storage.stores.staging import CHECKPOINT, STAGING, Staging
from tilewright.storage.stores.store import Store

_MOUNT_REMEDY = (
    "If it is a mounted bucket, give the bucket's s3://, gs:// or az:// URL instead. "
    "Otherwise write to another file system, and copy the finished output"
)
_NO_VERDICT = (errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # These say nothing of what is supported.

_passed: set[Hashable] = set()  # The file systems and buckets that this process has probed.
_probing = threading.Lock()  # The jobs of a run's many arrays start together.


class ProbingFolderStaging(FolderStaging):
    """A folder's staging that opens only on a file system which has all that it needs."""

    def open(self) -> None:
        path = Path(self.store.path(self.folder))
        existing = _nearest_existing(path)
        super().open()
        try:
            _probe_once(os.stat(self.store.root).st_dev, self, lambda: _probe_file_system(path))
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)  # `close` would rename it.
            with contextlib.suppress(OSError):  # A folder is not empty if another run has come.
                for made in path.relative_to(existing).parents[:-1]:
                    (existing / made).rmdir()
            raise


class ProbingBucketStaging(BucketStaging):
    """A bucket's staging that opens only on a server which has all that it needs."""

    def open(self) -> None:
        super().open()
        try:
            _probe_once(self.store.connection.address, self, lambda: _probe_bucket(self))
        except BaseException:
            with contextlib.suppress(OSError):
                _discard(self)
            raise


def probe_output(store: Store) -> None:
    """Probes the place of an output as a run would, and leaves it as it was. Raises OSError for what it lacks."""
    store.require_writable()
    token = secrets.token_hex(4)
    if isinstance(store, BucketStore):
        staging = BucketStaging(store, f"{STAGING}/0-{token}")  # No run has epoch 0, so each would remove it.
        staging.open()
        try:
            _probe_bucket(staging)
        finally:
            with contextlib.suppress(OSError):
                _discard(staging)
    elif isinstance(store, FolderStore):
        # It makes no folder above its own. A cluster's nodes probe all at once, and none could safely remove that.
        folder = _nearest_existing(Path(store.path(STAGING))) / f"{CHECKPOINT}-probe-{token}"
        folder.mkdir()
        try:
            _probe_file_system(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _probe_once(place: Hashable, staging: Staging, probe: Callable[[], None]) -> None:
    """Calls `probe` unless that place has passed before."""
    if place in _passed:
        return
    with _probing:
        if place not in _passed:
            try:
                probe()
            except OSError:
                staging.check()  # If another run has removed the folder meanwhile, that is the cause.
                raise
            _passed.add(place)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _probe_file_system(folder: Path) -> None:
    """Tries the operations that commits, leases and fences consist of, within a folder."""
    old, new = folder / "probe", folder / "probe-renamed"
    retrying(old.mkdir)
    for name in ("first", "second"):
        retrying((old / name).touch)
    with _needed_to("create a file only if there is none"), contextlib.suppress(FileExistsError):
        retrying(lambda: (old / "first").touch(exist_ok=False))
        raise OSError(errno.ENOTSUP, "it was created twice")
    with _needed_to("rename a file over another"):
        retrying(lambda: os.rename(old / "first", old / "second"))
    with _needed_to("rename folders"):
        retrying(lambda: os.rename(old, new))  # Some mounts can rename only an empty one.
    shutil.rmtree(new, ignore_errors=True)


@contextlib.contextmanager
def _needed_to(action: str) -> Iterator[None]:
    """Turns the failure of an operation into UnsupportedStore. Mounts give all kinds of errno for what they lack."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_VERDICT:
            raise
        problem = f"its file system cannot {action} ({error.strerror}). {_MOUNT_REMEDY}"
        raise UnsupportedStore(errno.ENOTSUP, problem) from None


def _probe_bucket(staging: BucketStaging) -> None:
    """Tries conditional writes, listing and deleting, within an open staging folder."""
    key = f"{staging.folder}/probe"

    def is_listed() -> bool:
        return key in dict(staging.store.objects(staging.folder))

    staging.learn_conditions(key)
    was_listed = is_listed()
    staging.remove_all([key])
    if not was_listed or is_listed():
        problem = "the server's listings lag behind what is written and deleted. Use one whose listings do not"
        raise UnsupportedStore(errno.ENOTSUP, problem)


def _discard(staging: BucketStaging) -> None:
    """Removes a staging folder, and the checkpoint's folders if the bucket would keep them though they are empty."""
    staging.close()
    staging.remove_empty_folders(CHECKPOINT, fenced=False)
