"""The compressed tiles of every resolution, in a scratch file.

A TIFF is written plane by plane, while a source's chunks span many planes. The spool takes tiles in any order, so
that a chunk need not be decoded again for each.
"""

import errno
import math
import os
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.storage.export.image import import_library

TILE_SIDE = 512
_TILE_MULTIPLE = 16  # TIFF requires that of a tile's sides.


class Spool:
    """Tiles compressed with Deflate, by level, plane, row and column. Safe to share between threads."""

    def __init__(
        self, file: IO[bytes], planes: int, shape: Shape, dtype: np.dtype[Any], side: int, effort: int
    ) -> None:
        """`shape` is that of a whole plane, `side` the longest of a tile, and `effort` is Deflate's level."""
        self.planes = planes
        self.dtype = dtype
        self.tile = tuple(min(side, math.ceil(length / _TILE_MULTIPLE) * _TILE_MULTIPLE) for length in shape)
        self.shapes = [shape]  # Of a plane at each level. The last fits in a tile of the usual side.
        while max(self.shapes[-1]) > TILE_SIDE:
            self.shapes.append(count_chunks(self.shapes[-1], (2, 2)))
        self.size = 0  # The bytes of all the tiles.
        self._descriptor = file.fileno()
        self._effort = effort
        self._codecs = import_library("imagecodecs")
        self._lock = threading.Lock()
        # The offset and size of each tile.
        self._extents = [np.zeros((*self.grid(level), 2), np.int64) for level in range(len(self.shapes))]

    @property
    def tile_count(self) -> int:
        """The number of tiles in all the levels."""
        return sum(extents.size // 2 for extents in self._extents)

    @property
    def tile_bytes(self) -> int:
        """The size of one tile's values."""
        return math.prod(self.tile) * self.dtype.itemsize

    def grid(self, level: int) -> Shape:
        """A level's number of planes, of rows of tiles, and of columns."""
        return (self.planes, *count_chunks(self.shapes[level], self.tile))

    def put(self, level: int, index: tuple[int, ...], values: NDArray[Any]) -> None:
        """Stores a tile, which at the plane's edge may be smaller than others."""
        padded = np.zeros(self.tile, self.dtype)
        padded[Box.whole(values.shape).slices()] = values
        data = memoryview(self._codecs.deflate_encode(padded, level=self._effort))
        with self._lock:
            offset = self.size
            self.size += len(data)
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)
        self._extents[level][index] = offset, len(data)

    def read(self, level: int, plane: int, box: Box) -> NDArray[Any]:
        """The values within a box of one plane."""
        values = np.empty(box.shape, self.dtype)
        for index in box.covering(self.tile).indices():
            data = self._codecs.deflate_decode(self._compressed(level, (plane, *index)), out=self.tile_bytes)
            whole = Box.single(index).scaled(self.tile)
            part = whole.overlap(box)
            values[part.slices(box)] = np.frombuffer(data, self.dtype).reshape(self.tile)[part.slices(whole)]
        return values

    def compressed_tiles(self, level: int) -> Iterator[bytes]:
        """A level's tiles, in the order in which a TIFF has them."""
        return (self._compressed(level, index) for index in Box.whole(self.grid(level)).indices())

    def _compressed(self, level: int, index: tuple[int, ...]) -> bytes:
        offset, size = self._extents[level][index].tolist()
        data = os.pread(self._descriptor, size, offset)
        if not size or len(data) != size:
            raise OSError(errno.EIO, "The scratch file lacks a tile")
        return data
