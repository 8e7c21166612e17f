"""The base class of the readers of source formats, and the helpers that they share.

The rest of Tilewright sees a reader as an uncompressed Zarr array. A reader may state magic bytes, axis names, a fill
value and attributes. It loads its library with `import_optional`, and that library has an extra in pyproject.toml.
"""

import contextlib
import errno
import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError, install_command
from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.formats.reading import Reading
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.remote.errors import StoreError
from tilewright.storage.stores.store import Version

CHUNK_BYTES = 4 << 20  # The size that chunks grow to, unless the file decodes more than that at once.
MAX_LISTED = 12  # The most datasets that one message names.
_CHANNEL_AXES = ("c", "rgb", "band")


class FileStamps(NamedTuple):
    """The state of the files that some chunks are read from. The chunks' version is made from it."""

    sizes_and_times: object  # Its `ascii` form is hashed into checkpoints, so that form must stay the same.
    ctime: int


class ArrayFile(ABC):
    """A reader of one array that is stored in another format than Zarr.

    A subclass states how its files are recognised, describes the array in `__init__`, and implements `read`.
    It is then listed in `registry.py`. Each process, driver or worker, opens the file for itself.

    An instance must be safe to share between threads. It raises rather than make up a value, and any kind of error
    will do: `VirtualZarr` turns it into a message that names the file.
    """

    # How the format's files are recognised. A reader of folders leaves these alone, and overrides `reads_folder`.
    format_name: ClassVar[str] = ""  # As it reads in the message "nor a zip, TIFF, .npy or video file".
    suffixes: ClassVar[tuple[str, ...]] = ()  # In lower case, with the dot.
    signatures: ClassVar[tuple[bytes, ...]] = ()  # Magic bytes at offset 0 or 4, tried if no reader has the suffix.
    takes_inner_path: ClassVar[bool] = False  # Whether a path may go on inside the file, as in stack.tif/1.

    # The array, which `__init__` describes.
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  # The shape of the boxes that `read` is asked for. `choose_chunks` gives a good one.
    names: tuple[str, ...] | None = None  # The names of the axes.
    fill: float = 0  # The Zarr fill value.
    raw_offset: int | None = None  # Where the values begin, if they lie in the file as in memory. That spares `read`.
    layer_axes = 1  # How many of the first axes decide which files a chunk is read from.

    def __init__(self, path: str, inner_path: str = "") -> None:
        """Notes the file's version. A subclass calls this before any read, so an edit can only make it look stale."""
        self.path = path
        self.attributes: Document = {}
        self._version = version_of(os.stat(path))

    @abstractmethod
    def read(self, box: Box) -> NDArray[Any]:
        """The values within a box, which is one chunk, clipped to the array."""

    def file_stamps(self, layer: int) -> FileStamps:
        """The state of the files behind the chunks of one layer. Layers are numbered along the `layer_axes`."""
        return FileStamps((self._version.size, self._version.stamp), self._version.ctime)

    @classmethod
    def reader_for(cls, path: str, reading: Reading) -> type["ArrayFile"]:
        """The class that reads this source in this way. A format with several readers overrides it."""
        return cls

    @staticmethod
    def reads_folder(path: str) -> bool:
        """Whether a folder that is no Zarr store holds an array in this format."""
        return False

    @staticmethod
    def is_backed_by(source: str, path: str) -> bool:
        """Whether the source at one path is read from the file at another."""
        return path == source

    @staticmethod
    def state_of(path: str) -> Hashable:
        """What changes with the source at a path, and is quick to find. When it does, the source is opened again."""
        return version_of(os.stat(path))

    def is_current(self) -> bool:
        """Whether this reader still describes the source. If not, it is opened again.

        It is asked only while the source has the same `state_of`, which for one file is enough.
        """
        return True


class ChunkFolder(ArrayFile):
    """A reader of a folder that has a file for each chunk, as a Zarr array has.

    Each chunk has the version of its own file, and one that has no file is all fill.
    """

    @abstractmethod
    def chunk_file_version(self, index: Index) -> Version:
        """The version of a chunk's file, or ABSENT."""

    @abstractmethod
    def chunk_files(self) -> Iterator[tuple[Index, Version]]:
        """The index of each chunk that has a file, and that file's version."""

    @staticmethod
    def is_backed_by(source: str, path: str) -> bool:
        return path.startswith(f"{source}/")


def choose_chunks(shape: Shape, read_unit: Shape, itemsize: int, names: Sequence[str] | None = None) -> Shape:
    """A chunk shape of up to `CHUNK_BYTES`, made of whole read units, which are what the file decodes at once.

    Chunks grow in space first, as near a cube as may be, and then along time. They never grow along channels.
    """
    chunks = [max(min(unit, length), 1) for unit, length in zip(read_unit, shape, strict=True)]
    names = names or [""] * len(shape)
    for fixed_axes in ((*_CHANNEL_AXES, "t"), _CHANNEL_AXES):
        while 2 * math.prod(chunks) * itemsize <= CHUNK_BYTES:
            growable = [
                axis for axis, name in enumerate(names) if name not in fixed_axes and chunks[axis] < shape[axis]
            ]
            if not growable:
                break
            shortest = min(reversed(growable), key=lambda axis: chunks[axis])  # In a tie, the last axis.
            chunks[shortest] = min(2 * chunks[shortest], shape[shortest])
    return tuple(chunks)


def format_listing(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:MAX_LISTED]) + (" and more" if len(names) > MAX_LISTED else "")


def import_optional(module: str, extra: str, path: str) -> Any:
    """Imports the library that reading `path` needs, or refuses with the command that installs its extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise RefusedError(f"Reading {path} needs {module}. Run {install_command(extra)}.") from None


@contextlib.contextmanager
def refusing_corrupt_file(path: str) -> Iterator[None]:
    """Turns whatever a library makes of a damaged file into a refusal that names the file."""
    try:
        yield
    except Exception as error:  # Each library has its own kinds.
        if isinstance(error, RefusedError) or is_system_error(error):
            raise
        raise RefusedError(f"Cannot read {path}, which may be cut short or corrupt: {describe_error(error)}.") from None


def is_system_error(error: Exception) -> bool:
    """Whether an error comes from the machine or its file system, rather than from what the file holds."""
    return isinstance(error, MemoryError | StoreError) or (
        isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    )


def describe_error(error: Exception) -> str:
    """What a library's error says, to go within a sentence."""
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
