"""Exports an image: reads its blocks into a spool, halves them level by level, and has the format make the file.

Each level halves the rows and columns of the one before, until neither is longer than 512. No-data values and NaN are
left out, and alpha counts as a band like any other.

An export holds one block, the chunks that it is decoding, and under 100 bytes for each tile and chunk. The manual's
figures for memory were sampled 20 times a second.
"""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tilewright.core.cgroups import usable_cores
from tilewright.core.control import InterruptCheck
from tilewright.core.errors import FailedError
from tilewright.core.grid import Box, Index, Shape, ravel, replace_axis
from tilewright.storage.export.file_format import FileFormat
from tilewright.storage.export.image import Image, import_library
from tilewright.storage.export.reader import BoxReader
from tilewright.storage.export.spool import Spool

BLOCK_BYTES = 128 << 20  # The most of the source's values that is held at once.
_MAX_BLOCK_CHUNKS = 4096  # A block grows to no more chunks than this, since each costs Python objects.
_DECODING_BYTES = 256 << 20  # The most that the chunks which threads decode at once may take.
_MAX_THREADS = 8
_QUEUED_TILES = 256


class ExportProgress(Protocol):
    """Receives the counts of an export as it goes."""

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None: ...

    def advance(self, objects: int) -> None: ...


class Written(NamedTuple):
    """A finished file in its scratch folder."""

    path: str
    levels: int
    tiles: int
    dtype: str


@dataclass(frozen=True)
class Exporter:
    """The work of one export."""

    image: Image
    file_format: FileFormat
    reader: BoxReader
    halve: Callable[[NDArray[Any]], NDArray[Any]]  # Makes one pixel of each two by two.
    progress: ExportProgress
    interrupt: InterruptCheck

    def write(self, folder: str) -> Written:
        """Makes the file in a scratch folder."""
        image, file_format = self.image, self.file_format
        planes = math.prod(image.box.shape[axis] for axis in image.other_axes)
        with tempfile.TemporaryFile(dir=folder) as file:
            dtype = file_format.values.dtype
            spool = Spool(file, planes, image.plane_shape, dtype, file_format.tile_side, file_format.deflate_level)
            self.progress.begin("read", 0, spool.tile_count, spool.tile_bytes, "tile")
            threads = ThreadPoolExecutor(self._thread_count())
            try:
                for block in self._blocks(spool.tile):
                    self._add_block(spool, block, threads)
                for level in range(1, len(spool.shapes)):
                    self._add_level(spool, level, threads)
            finally:
                threads.shutdown(cancel_futures=True)
            self.progress.begin("write", 0, spool.tile_count, spool.tile_bytes, "tile")
            path = file_format.write(spool, file.close, folder, self._advance)
        with import_library("tifffile").TiffFile(path) as tiff:
            return Written(path, len(spool.shapes), spool.tile_count, tiff.pages.first.dtype.name)

    def _advance(self, tiles: int) -> None:
        self.interrupt()
        self.progress.advance(tiles)

    def _thread_count(self) -> int:
        wanted = _MAX_THREADS if self.image.store.remote else min(usable_cores(), _MAX_THREADS)
        return max(min(wanted, _DECODING_BYTES // self.reader.layout.chunk_bytes), 1)

    def _blocks(self, tile: Shape) -> Iterator[Box]:
        """The boxes that are read at once. They are made of whole tiles, and across planes follow the chunks' grid."""
        box, plane_axes = self.image.box, self.image.plane_axes
        ranges = []
        for axis, side in enumerate(self._block_shape(tile)):
            start, stop = box.start[axis], box.stop[axis]
            first = start if axis in plane_axes or side >= stop - start else start - start % side
            ranges.append([(max(edge, start), min(edge + side, stop)) for edge in range(first, stop, side)])
        for spans in itertools.product(*ranges):
            yield Box(*zip(*spans, strict=True))

    def _block_shape(self, tile: Shape) -> Shape:
        """A shape that covers a chunk if that fits in `BLOCK_BYTES`, and then grows, so that few are decoded twice."""
        chunks, whole = self.reader.layout.chunks, self.image.box.shape
        units = dict(zip(self.image.plane_axes, tile, strict=True))  # By axis, what a block's side is a multiple of.
        itemsize = max(self.reader.layout.dtype.itemsize, self.file_format.values.dtype.itemsize)

        def rounded_up(axis: int, length: int) -> int:
            return math.ceil(min(length, whole[axis]) / units.get(axis, 1)) * units.get(axis, 1)

        def size(shape: Shape) -> int:
            return math.prod(map(min, shape, whole)) * itemsize

        shape = tuple(itertools.starmap(rounded_up, enumerate(chunks)))
        while size(shape) > BLOCK_BYTES:
            divisible = [axis for axis, side in enumerate(shape) if side > units.get(axis, 1)]
            if not divisible:
                break
            axis = max(divisible, key=lambda axis: shape[axis] // units.get(axis, 1))
            shape = replace_axis(shape, axis, rounded_up(axis, math.ceil(shape[axis] / 2)))
        while growable := [axis for axis, side in enumerate(shape) if side < whole[axis]]:
            axis = min(growable, key=lambda axis: (axis not in units, shape[axis] / chunks[axis]))
            grown = replace_axis(shape, axis, rounded_up(axis, 2 * shape[axis]))
            if size(grown) > BLOCK_BYTES // 2 or Box.whole(grown).covering(chunks).size > _MAX_BLOCK_CHUNKS:
                break
            shape = grown
        return shape

    def _add_block(self, spool: Spool, block: Box, threads: Executor) -> None:
        """Reads a block, and spools its tiles."""
        image = self.image
        order = (*self.file_format.plane_order, *image.plane_axes)
        values = self.reader.read(block, threads).transpose(order)
        # The block in the file's terms: its axes in the file's order, and counted from the start of the image's box.
        start = tuple(block.start[axis] - image.box.start[axis] for axis in order)
        placed = Box(start, tuple(map(sum, zip(start, values.shape, strict=True))))
        plane_grid = tuple(image.box.shape[axis] for axis in self.file_format.plane_order)
        tile = (*(1 for _ in plane_grid), *spool.tile)

        def add_tile(index: Index) -> None:
            part = Box.single(index).scaled(tile).overlap(placed)
            try:
                converted = self.file_format.values.convert(values[part.slices(placed)].reshape(part.shape[-2:]))
            except OverflowError as error:
                raise FailedError(
                    f"{error}, which {image.store} has. Use --format cog, or `cast` it to float64 first."
                ) from None
            spool.put(0, (ravel(index[:-2], plane_grid), *index[-2:]), converted)

        self._for_each(add_tile, placed.covering(tile).indices(), threads)

    def _add_level(self, spool: Spool, level: int, threads: Executor) -> None:
        """Spools a lower resolution, each tile of which is made from four of the level before."""

        def add_tile(index: Index) -> None:
            under = Box.single(index[1:]).scaled(spool.tile).scaled((2, 2)).clipped(spool.shapes[level - 1])
            spool.put(level, index, self.halve(spool.read(level - 1, index[0], under)))

        self._for_each(add_tile, Box.whole(spool.grid(level)).indices(), threads)

    def _for_each(self, add_tile: Callable[[Index], None], indices: Iterable[Index], threads: Executor) -> None:
        remaining = iter(indices)
        while batch := list(itertools.islice(remaining, _QUEUED_TILES)):
            for _ in threads.map(add_tile, batch):
                self._advance(1)
