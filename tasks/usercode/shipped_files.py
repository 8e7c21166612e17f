"""Files named by a task's Path parameters: hashed into the job's identity and shipped with it."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tilewright.core.errors import RefusedError

SCRATCH = "TILEWRIGHT_SCRATCH"  # Names a folder that is deleted even if its workers are killed.


@dataclass(frozen=True)
class ShippedPath:
    """A file or folder as it was when the run began. Workers get a copy, so a later edit cannot reach them."""

    name: str
    files: dict[str, bytes]  # By path within it; a lone file's is ".".

    @classmethod
    def read(cls, path: Path) -> "ShippedPath":
        path = path.expanduser().absolute()
        try:
            members = sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]
            return cls(path.name, {str(p.relative_to(path)): p.read_bytes() for p in members})
        except OSError as error:
            raise RefusedError(
                f"cannot read {error.filename}: {error.strerror}. A Path parameter names a file or folder "
                "to ship to the workers; for any other path use a str."
            ) from None

    def describe(self) -> dict[str, str]:
        digest = xxhash.xxh3_128()
        for name, data in self.files.items():
            digest.update(f"{name}\0{len(data)}\0".encode())
            digest.update(data)
        return {"content": digest.hexdigest()}

    def unpack(self) -> Path:
        folder = tempfile.mkdtemp(prefix="tilewright-", dir=os.environ.get(SCRATCH))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        root = Path(folder, self.name)
        if "." not in self.files:
            root.mkdir()
        for name, data in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        return root


def swapped(value: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
    """`value` with `swap` applied to each `kind` in it, within tuples, lists and dicts too."""
    if isinstance(value, kind):
        return swap(value)
    if type(value) in (tuple, list):
        return type(value)(swapped(item, kind, swap) for item in value)
    if type(value) is dict:
        return {key: swapped(item, kind, swap) for key, item in value.items()}
    return value
