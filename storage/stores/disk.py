"""The file operations that change a store.

They are called through the module, so that a test can crash at each one. `native.files` does the same for batches of
chunks, and `probe` makes its own trials.
"""

import errno
import os
import shutil
from typing import TypeAlias

BytesLike: TypeAlias = bytes | bytearray | memoryview

_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)


def create(path: str) -> int:
    """Makes a file that must not exist yet, and returns its descriptor, open for writing."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def write(descriptor: int, data: BytesLike) -> None:
    """Writes all of the data, in as many calls as that takes."""
    done = os.write(descriptor, data)
    while done < len(data):
        done += os.write(descriptor, memoryview(data)[done:])


def sync(descriptor: int) -> None:
    """Makes a file's content durable."""
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    """Makes a folder's entries durable. A file system that cannot sync folders, such as SMB, has to do that itself."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def make_folder(path: str) -> None:
    """Makes a folder, whose parent must exist."""
    os.mkdir(path)


def link(old: str, new: str) -> None:
    """Gives a file a further path, at which there must be nothing yet."""
    os.link(old, new)


def place(old: str, new: str) -> None:
    """Moves a file to another folder. It appears there atomically, replacing any file at the new path.

    Linux and Lustre do one rename between folders at a time, for a whole file system. A link takes no such lock, and
    fails just as a rename does once the old path is gone.
    """
    try:
        link(old, new)
    except FileNotFoundError:
        raise
    except OSError:  # There is a file to replace, or this file system has no hard links.
        rename(old, new)
    else:
        delete(old)


def rename(old: str, new: str) -> None:
    """Moves a file or folder atomically, replacing any file at the new path."""
    os.rename(old, new)


def delete(path: str) -> None:
    """Deletes a file or a whole folder, ignoring errors. So it is only for what no reader depends on being gone."""
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
