"""Files named by a task's Path parameters: hashed into the job's identity and shipped with it."""

import atexit
import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tilewright.core.errors import RefusedError

# The environment variable that names a folder which is deleted even if its workers are killed.
SCRATCH_VARIABLE = "TILEWRIGHT_SCRATCH"


def scratch_folder() -> Path:
    """Makes a folder for copies of a task's files, which is deleted at exit."""
    folder = tempfile.mkdtemp(prefix="tilewright-", dir=os.environ.get(SCRATCH_VARIABLE))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@dataclass(frozen=True)
class ShippedPath:
    """A file or folder as it was when the run began. Workers get a copy, so a later edit cannot reach them."""

    name: str
    # Each file's content, by its path within the folder. A lone file's path is ".", and those of any files that must
    # stay beside it begin with "../".
    files: dict[str, bytes]

    @classmethod
    def read(cls, path: Path) -> "ShippedPath":
        """Reads a file, or all the files under a folder, into memory."""
        path = path.expanduser().absolute()
        try:
            files = sorted(entry for entry in path.rglob("*") if entry.is_file()) if path.is_dir() else [path]
            shipped = cls(path.name, {str(file.relative_to(path)): file.read_bytes() for file in files})
        except OSError as error:
            raise RefusedError(
                f"cannot read {error.filename}: {error.strerror}. A Path parameter names a file or folder "
                "to ship to the workers; for any other path use a str."
            ) from None
        return _in_memory.setdefault((shipped.name, shipped.describe()["content"]), shipped)

    def describe(self) -> dict[str, str]:
        """What the job's identity holds: a digest of the content, and of the paths within a folder."""
        digest = xxhash.xxh3_128()
        for name, data in self.files.items():
            digest.update(f"{name}\0{len(data)}\0".encode())
            digest.update(data)
        return {"content": digest.hexdigest()}

    def unpack(self) -> Path:
        """Writes a temporary copy, which is deleted at exit, and returns its path."""
        root = scratch_folder() / self.name
        if "." not in self.files:
            root.mkdir()
        for name, data in self.files.items():
            file = Path(os.path.normpath(root / name))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        return root


# By name and digest. A task is planned anew for each kind of array in a run, and one copy of its files will do.
_in_memory: weakref.WeakValueDictionary[tuple[str, str], ShippedPath] = weakref.WeakValueDictionary()
