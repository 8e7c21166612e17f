"""The array that a file holds, and how to cut it into chunks."""

import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError, install_command
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.metadata import Document
from tilewright.storage.stores.folder import version_of

CHUNK_BYTES = 4 << 20
_CHANNELS = ("c", "rgb", "band")


class ArrayFile(ABC):
    """Safe to share between threads. It raises, whatever the kind of error, rather than make up a value."""

    format_name: ClassVar[str] = ""
    suffixes: ClassVar[tuple[str, ...]] = ()
    signatures: ClassVar[tuple[bytes, ...]] = ()
    takes_inner_path: ClassVar[bool] = False

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    names: tuple[str, ...] | None = None
    fill: float = 0

    def __init__(self, path: str, inner: str = "") -> None:
        self.path = path
        self.attributes: Document = {}
        self._version = version_of(os.stat(path))  # Before any read, so that an edit can only make it look stale.

    @abstractmethod
    def read(self, box: Box) -> NDArray[Any]: ...

    def origin(self, layer: int) -> tuple[object, int]:
        """The sizes and times, and the ctime, of the files behind the chunks at this index along the first axis."""
        return (self._version.size, self._version.stamp), self._version.ctime

    @staticmethod
    def reads_folder(path: str) -> bool:
        """Whether a folder that is no Zarr store holds an array in this format."""
        return False

    @staticmethod
    def consists_of(source: str, path: str) -> bool:
        """Whether the source at one path is read from the file at another."""
        return path == source

    def is_current(self) -> bool:
        """False if it must be opened again, although its path has the same size and time."""
        return True


def chunks_for(shape: Shape, unit: Shape, itemsize: int, names: Sequence[str] | None = None) -> Shape:
    """Whole `unit`s, which are what the file decodes at once: as near a cube as may be, then along time."""
    chunks = [max(min(u, n), 1) for u, n in zip(unit, shape, strict=True)]
    names = names or [""] * len(shape)
    for skipped in ((*_CHANNELS, "t"), _CHANNELS):
        while 2 * math.prod(chunks) * itemsize <= CHUNK_BYTES:
            short = [axis for axis, name in enumerate(names) if name not in skipped and chunks[axis] < shape[axis]]
            if not short:
                break
            axis = min(reversed(short), key=chunks.__getitem__)
            chunks[axis] = min(2 * chunks[axis], shape[axis])
    return tuple(chunks)


def library(module: str, extra: str, path: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise RefusedError(f"Reading {path} needs {module}. Run {install_command(extra)}.") from None
