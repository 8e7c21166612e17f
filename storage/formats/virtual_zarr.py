"""Presents a file as an uncompressed Zarr 3 array, so that nothing above the store needs to know its kind."""

import errno
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import xxhash

from tilewright.core.errors import CorruptChunkError, FailedError, RefusedError
from tilewright.core.grid import Box, Index, unravel
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, documents
from tilewright.storage.formats.array_file import ArrayFile
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.readonly import ReadOnly
from tilewright.storage.stores.store import ABSENT, Extent, Reader, Version

_METADATA = "zarr.json"
_KEPT = 32
_opened: OrderedDict[object, ArrayFile] = OrderedDict()
_opening = threading.Lock()


def _contents(kind: type[ArrayFile], path: str, inner: str, *, careful: bool = False) -> ArrayFile:
    """The file as it is now. Its index is read once in each process, until it changes."""
    key = kind, path, inner, version_of(os.stat(path))
    with _opening:
        if key not in _opened or (careful and not _opened[key].is_current()):
            try:
                _opened[key] = kind(path, inner)
            except Exception as error:  # Each library has its own kinds.
                if isinstance(error, RefusedError) or _is_environmental(error):
                    raise
                raise RefusedError(f"Cannot read {path}, which may be cut short or corrupt: {_cause(error)}.") from None
        _opened.move_to_end(key)
        if len(_opened) > _KEPT:
            _opened.popitem(last=False)
        return _opened[key]


def _is_environmental(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL))


def _cause(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def _layout(contents: ArrayFile) -> Layout:
    dtype, shape = contents.dtype.newbyteorder("="), contents.shape
    if dtype.kind not in "biufc":
        raise RefusedError(f"{contents.path} holds {dtype}, and only numbers and booleans can be processed.")
    fill, chunks = np.array(contents.fill, dtype).tobytes(), contents.chunks or (1,)
    return replace(Layout.plain(shape or (1,), dtype, chunks, fill), scalar=not shape)


class _Made(Reader):
    """An object that is made when it is first read."""

    def __init__(self, version: Version, make: Callable[[], memoryview]) -> None:
        self.version, self._make = version, functools.cache(make)

    def read(self, offset: int, size: int) -> memoryview:
        return self._make()[offset : offset + size]


@dataclass(frozen=True)
class VirtualZarr(ReadOnly):
    """Every chunk is present, so a file that is missing or damaged is an error, and never fill."""

    kind: type[ArrayFile]
    file: str
    inner: str
    layout: Layout  # As it was planned.

    decoded: ClassVar[bool] = True

    @classmethod
    def of(cls, kind: type[ArrayFile], path: str, inner: str = "") -> "VirtualZarr":
        layout = _layout(_contents(kind, path, inner, careful=True))
        return cls(f"{path}/{inner}" if inner else path, kind, path, inner, layout)

    def __hash__(self) -> int:
        return hash(self.root)

    def _current(self, *, careful: bool = False) -> ArrayFile:
        try:
            contents = _contents(self.kind, self.file, self.inner, careful=careful)
        except RefusedError as error:
            raise CorruptChunkError(str(error)) from None
        if _layout(contents) != self.layout:
            raise CorruptChunkError(f"{self} changed its shape, type or tiling during the run. Run again.")
        return contents

    def _version(self, contents: ArrayFile, layer: int) -> Version:
        stamps, ctime = contents.origin(layer)
        return Version(self.layout.chunk_bytes, xxhash.xxh3_64_intdigest(ascii(stamps).encode()), ctime)

    def _chunk(self, contents: ArrayFile, index: Index) -> memoryview:
        layout = self.layout
        box = Box.cell(index).scaled(layout.chunks).clipped(layout.shape)
        try:
            values = contents.read(box)
            if values.shape != box.shape:
                raise ValueError(f"it gives a block of {values.shape} for {box.shape}")
        except Exception as error:
            if _is_environmental(error):
                raise
            raise CorruptChunkError(
                f"The source {self} is corrupt within {box}: {_cause(error)}. Restore it and run again."
            ) from None
        if box.shape != layout.chunks:
            values = np.pad(values, [(0, c - n) for c, n in zip(layout.chunks, box.shape, strict=True)])
        return np.ascontiguousarray(values, layout.dtype).reshape(-1).view(np.uint8).data

    def open(self, key: str, first: Extent | None = None) -> _Made | None:
        if key == _METADATA:
            try:
                contents = _contents(self.kind, self.file, self.inner)
            except FileNotFoundError:
                return None
            except RefusedError as error:  # Such as a worker without the library, which does see the file.
                raise FailedError(f"On {os.uname().nodename}: {error}") from None
            text = documents(Metadata(_layout(contents), contents.names, contents.attributes))[_METADATA]
            return _Made(Version(len(text), xxhash.xxh3_64_intdigest(text)), lambda: memoryview(text))
        if (number := self.layout.number(key)) is None:
            return None
        contents, index = self._current(), unravel(number, self.layout.grid)
        return _Made(self._version(contents, index[0]), lambda: self._chunk(contents, index))

    def version(self, key: str) -> Version:
        reader = self.open(key)
        return ABSENT if reader is None else reader.version

    def consists_of(self, path: str) -> bool:
        return self.kind.consists_of(self.file, path)

    def exists(self) -> bool:
        return os.path.exists(self.file)

    def names(self, folder: str = "") -> list[str]:
        return [] if folder else [_METADATA]

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """Every chunk, which is all that an array's store is walked for."""
        contents, grid = self._current(careful=True), self.layout.grid
        for layer in range(grid[0]):
            version = self._version(contents, layer)
            for rest in Box.whole(grid[1:]).indices():
                yield self.layout.key((layer, *rest)), version
