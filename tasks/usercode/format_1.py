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
_contents: ContextVar[dict[str, str | None] | None] = ContextVar("format 1", default=None)


@contextlib.contextmanager
def identifying() -> Iterator[dict[str, str | None]]:
    """Within it, steps get the identities of format 1. Yields each name that was looked up, with its content."""
    contents: dict[str, str | None] = {}
    token = _contents.set(contents)
    try:
        yield contents
    finally:
        _contents.reset(token)


def is_identifying() -> bool:
    return _contents.get() is not None


def named_content(value: object) -> str | None:
    """The digest of the file that a value stood for in format 1. Always None outside `identifying`."""
    contents = _contents.get()
    if contents is None or not isinstance(value, str | PurePath) or not str(value).lower().endswith(_SUFFIXES):
        return None
    if str(value) not in contents:
        contents[str(value)] = None
        with contextlib.suppress(OSError, ValueError), open(os.path.expanduser(value), "rb") as file:
            contents[str(value)] = hashlib.file_digest(file, "sha256").hexdigest()
    return contents[str(value)]
