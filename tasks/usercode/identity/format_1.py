"""How checkpoint format 1 identified a task. Its migration must recognise a job by that.

A text or path that named a file with one of certain suffixes stood for that file's content.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import PurePath

_SUFFIXES = (
    *(".ckpt", ".engine", ".jit", ".keras", ".onnx", ".pb", ".pt", ".pt2", ".pth", ".safetensors", ".tflite"),
    *(".h5", ".hdf5", ".joblib", ".mat", ".npy", ".npz", ".pickle", ".pkl", ".tif", ".tiff"),
)
# While format 1 is active: the digest of each file that was looked up, or None if it could not be read.
_digests: ContextVar[dict[str, str | None] | None] = ContextVar("format 1", default=None)


@contextlib.contextmanager
def activated() -> Iterator[dict[str, str | None]]:
    """Gives steps the identities of format 1 within the block. Yields the digests of the files that get looked up."""
    digests: dict[str, str | None] = {}
    token = _digests.set(digests)
    try:
        yield digests
    finally:
        _digests.reset(token)


def is_active() -> bool:
    """Whether steps now get the identities of format 1."""
    return _digests.get() is not None


def named_file_digest(value: object) -> str | None:
    """The digest of the file that a value stood for in format 1. Always None unless format 1 is active."""
    digests = _digests.get()
    if digests is None or not isinstance(value, str | PurePath) or not str(value).lower().endswith(_SUFFIXES):
        return None
    path = str(value)
    if path not in digests:
        digests[path] = None
        with contextlib.suppress(OSError, ValueError), open(os.path.expanduser(value), "rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests[path]
