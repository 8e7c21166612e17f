"""Presents a file as an uncompressed Zarr 3 array, so that nothing above the store needs to know its format."""

import functools
import itertools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import xxhash

from tilewright.core.errors import CorruptChunkError, FailedError, RefusedError
from tilewright.core.grid import Box, Index, ravel, unravel
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.formats.array_file import (
    ArrayFile,
    ChunkFolder,
    FileStamps,
    describe_error,
    is_system_error,
    refusing_corrupt_file,
)
from tilewright.storage.native.files import ContiguousArray
from tilewright.storage.stores.folder_threads import shares, threaded_map
from tilewright.storage.stores.readonly import ReadOnlyStore
from tilewright.storage.stores.store import ABSENT, Extent, Reader, Version

_METADATA_KEY = "zarr.json"
_LAYERS_PER_CALL = 256  # In a folder of slices, each layer has files of its own to look at.
_MAX_CACHED_FILES = 32
_file_cache: OrderedDict[object, ArrayFile] = OrderedDict()  # The least recently used comes first.
_file_cache_lock = threading.Lock()


class _LazyReader(Reader):
    """A reader of a chunk or a metadata file whose bytes are made when they are first read."""

    def __init__(self, version: Version, make_bytes: Callable[[], memoryview]) -> None:
        self.version = version
        self._make_bytes = functools.cache(make_bytes)

    def read(self, offset: int, size: int) -> memoryview:
        return self._make_bytes()[offset : offset + size]


@dataclass(frozen=True)
class VirtualZarr(ReadOnlyStore):
    """A read-only store whose `zarr.json` and chunks are made on demand from an `ArrayFile`.

    Every chunk is present, unless a `ChunkFolder` has no file for it. A source that is missing or damaged is an error,
    and never fill.
    The store holds no open file, so it can be sent to workers.
    """

    reader_class: type[ArrayFile]
    file: str  # The path of the file, or of a folder of slices or chunks.
    inner_path: str  # Which array of the file it is. It may be empty.
    layout: Layout  # The layout that the job was planned with.

    is_virtual: ClassVar[bool] = True

    @classmethod
    def from_file(cls, reader_class: type[ArrayFile], path: str, inner_path: str = "") -> "VirtualZarr":
        """The store for a file as it is now. A file that cannot be read is refused."""
        layout = zarr_layout(_open_cached(reader_class, path, inner_path, revalidate=True))
        root = f"{path}/{inner_path}" if inner_path else path
        return cls(root, reader_class, path, inner_path, layout)

    def __hash__(self) -> int:
        return hash(self.root)  # A layout cannot be hashed.

    def open(self, key: str, first: Extent | None = None) -> _LazyReader | None:
        if key == _METADATA_KEY:
            return self._open_metadata()
        number = self.layout.number(key)
        if number is None:
            return None
        array_file = self._open_as_planned()
        index = unravel(number, self.layout.grid)
        if isinstance(array_file, ChunkFolder):
            file_version = array_file.chunk_file_version(index)
            if file_version == ABSENT:
                return None
            stamps = _stamps_of(file_version)
        else:
            split = array_file.layer_axes
            stamps = array_file.file_stamps(ravel(index[:split], self.layout.grid[:split]))
        return _LazyReader(self._chunk_version(stamps), lambda: self._read_chunk(array_file, index))

    def contiguous_array(self) -> ContiguousArray | None:
        array_file, layout = self._open_as_planned(), self.layout
        if array_file.raw_offset is None:
            return None
        stamp = self._chunk_version(array_file.file_stamps(0)).stamp
        return ContiguousArray.of(
            self.file, array_file.raw_offset, layout.shape, layout.chunks, layout.dtype.itemsize, stamp
        )

    def contains_path(self, path: str) -> bool:
        """Whether a path lies within the file, whichever of its arrays is read, or is a further file of the source."""
        return f"{path}/".startswith(f"{self.file}/") or self.is_backed_by(path)

    def is_backed_by(self, path: str) -> bool:
        return self.reader_class.is_backed_by(self.file, path)

    def exists(self) -> bool:
        return os.path.exists(self.file)

    def names(self, folder: str = "") -> list[str]:
        return [] if folder else [_METADATA_KEY]

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """The key and version of every chunk, which is all that an array's store is walked for."""
        array_file = self._open_as_planned(revalidate=True)
        if isinstance(array_file, ChunkFolder):
            for index, file_version in array_file.chunk_files():
                yield self.layout.key(index), self._chunk_version(_stamps_of(file_version))
            return
        grid, split = self.layout.grid, array_file.layer_axes
        layers = range(math.prod(grid[:split]))
        parts = shares(len(layers), _LAYERS_PER_CALL)
        stamps = threaded_map(lambda part: list(map(array_file.file_stamps, layers[part])), parts)
        versions = map(self._chunk_version, itertools.chain.from_iterable(stamps))
        for layer_index, version in zip(Box.whole(grid[:split]).indices(), versions, strict=True):
            for index_in_layer in Box.whole(grid[split:]).indices():
                yield self.layout.key((*layer_index, *index_in_layer)), version

    def _array_file(self, *, revalidate: bool = False) -> ArrayFile:
        """A reader of the file as it is now."""
        return _open_cached(self.reader_class, self.file, self.inner_path, revalidate=revalidate)

    def _open_metadata(self) -> _LazyReader | None:
        """A reader of `zarr.json` for the file as it is now, or None if the file is gone."""
        try:
            array_file = self._array_file()
        except FileNotFoundError:
            return None
        except RefusedError as error:  # Such as a worker without the library, which does see the file.
            raise FailedError(f"On {os.uname().nodename}: {error}") from None
        text = encode_metadata(Metadata(zarr_layout(array_file), array_file.names, array_file.attributes))[
            _METADATA_KEY
        ]
        return _LazyReader(Version(len(text), xxhash.xxh3_64_intdigest(text)), lambda: memoryview(text))

    def _open_as_planned(self, *, revalidate: bool = False) -> ArrayFile:
        """The file as it is now, which must still have the layout that the job was planned with."""
        try:
            array_file = self._array_file(revalidate=revalidate)
        except RefusedError as error:
            raise CorruptChunkError(str(error)) from None
        if zarr_layout(array_file) != self.layout:
            raise CorruptChunkError(f"{self} changed its shape, type or tiling during the run. Run again.")
        return array_file

    def _chunk_version(self, stamps: FileStamps) -> Version:
        """The version of a chunk that is read from files in this state.

        When a file's size or times change, all its chunks are read again. Only what depends on changed values is
        recomputed.
        """
        digest = xxhash.xxh3_64_intdigest(ascii(stamps.sizes_and_times).encode())
        return Version(self.layout.chunk_bytes, digest, stamps.ctime)

    def _read_chunk(self, array_file: ArrayFile, index: Index) -> memoryview:
        """A chunk's bytes as Zarr would store them, padded to the full size at the array's edge."""
        layout = self.layout
        box = Box.single(index).scaled(layout.chunks).clipped(layout.shape)
        try:
            values = array_file.read(box)
            if values.shape != box.shape:
                raise ValueError(f"it gives a block of {values.shape} for {box.shape}")
        except RefusedError as error:
            raise CorruptChunkError(str(error)) from None
        except Exception as error:
            if is_system_error(error):
                raise
            raise CorruptChunkError(
                f"The source {self} is corrupt within {box}: {describe_error(error)}. Restore it and run again."
            ) from None
        if box.shape != layout.chunks:
            padding = [(0, full - length) for full, length in zip(layout.chunks, box.shape, strict=True)]
            values = np.pad(values, padding)
        return np.ascontiguousarray(values, layout.dtype).reshape(-1).view(np.uint8).data


def _stamps_of(version: Version) -> FileStamps:
    return FileStamps((version.size, version.stamp), version.ctime)


def _open_cached(reader_class: type[ArrayFile], path: str, inner_path: str, *, revalidate: bool = False) -> ArrayFile:
    """A reader of the file as it is now. Its index is read once in each process, until the file changes.

    With `revalidate`, a cached reader is also asked whether it is current, which may cost more than a `stat`.
    """
    key = reader_class, path, inner_path, reader_class.state_of(path)
    return cached_reader(key, path, lambda: reader_class(path, inner_path), revalidate=revalidate)


def cached_reader(key: object, path: str, make: Callable[[], ArrayFile], *, revalidate: bool = False) -> ArrayFile:
    """The reader that is cached under a key, or else a new one. A file that cannot be read is refused."""
    with _file_cache_lock:
        with refusing_corrupt_file(path):
            if key not in _file_cache or (revalidate and not _file_cache[key].is_current()):
                _file_cache[key] = make()
        _file_cache.move_to_end(key)
        if len(_file_cache) > _MAX_CACHED_FILES:
            _file_cache.popitem(last=False)
        return _file_cache[key]


def zarr_layout(array_file: ArrayFile) -> Layout:
    """The layout of the Zarr array that stands for a file. Refuses a type that is neither a number nor a boolean."""
    dtype = array_file.dtype.newbyteorder("=")
    if dtype.kind not in "biufc":
        raise RefusedError(f"{array_file.path} holds {dtype}, and only numbers and booleans can be processed.")
    fill = np.array(array_file.fill, dtype).tobytes()
    layout = Layout.plain(array_file.shape or (1,), dtype, array_file.chunks or (1,), fill)
    return replace(layout, scalar=not array_file.shape)
