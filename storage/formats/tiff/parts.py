"""Reads boxes of a TIFF image that is stored in parts: appended planes, or the pages of several files."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape, ravel
from tilewright.storage.formats.raw import RawReader
from tilewright.storage.formats.tiff.segments import SegmentReader


class Part(NamedTuple):
    """The reader of one part of an image, and the file that it reads."""

    path: str
    reader: RawReader | SegmentReader


class PartsReader:
    """A reader of an image whose leading axes run across parts of one shape."""

    def __init__(self, grid: Shape, parts: Sequence[Part], dtype: np.dtype[Any]) -> None:
        """`grid` has the lengths of those axes, and `parts` is in C order."""
        self._grid = grid
        self._parts = parts
        self._dtype = dtype
        self.read_unit = (1,) * len(grid) + parts[0].reader.read_unit

    @classmethod
    def of_pages(cls, shape: Shape, pages: Sequence[Any], sparse_fill: float | None) -> "PartsReader":
        """The reader of an image with a part for each page. Raises ValueError, naming its file, if one does not fit."""
        first = pages[0].keyframe
        split = next((axis for axis in range(len(shape)) if math.prod(shape[axis:]) == first.size), None)
        if split is None or math.prod(shape[:split]) != len(pages):
            raise ValueError(f"its pages of {first.shape} do not make up its shape, {shape}")
        parts = []
        for page in pages:
            handle, keyframe = page.parent.filehandle, page.keyframe
            if (keyframe.shaped, keyframe.dtype) != (first.shaped, first.dtype):
                raise ValueError(
                    f"{handle.path} has planes of {format_shape(keyframe.shape)} {keyframe.dtype}, "
                    f"but {first.parent.filehandle.path} of {format_shape(first.shape)} {first.dtype}"
                )
            was_closed = handle.closed  # tifffile closes the other files, but looks into them to choose a decoder.
            handle.open()
            try:
                parts.append(Part(handle.path, _page_reader(page, shape[split:], sparse_fill)))
            except ValueError as error:
                raise ValueError(f"{handle.path}: {error}") from None
            finally:
                if was_closed:
                    handle.close()
        return cls(shape[:split], parts, first.dtype)

    def paths(self, box: Box) -> list[str]:
        """The files that a box is read from."""
        return list(dict.fromkeys(part.path for part in self._parts_in(box)))

    def read(self, box: Box) -> NDArray[Any]:
        """The values within a box."""
        parts = self._parts_in(box)
        region = Box(box.start[len(self._grid) :], box.stop[len(self._grid) :])
        values = np.empty((len(parts), *region.shape), self._dtype)
        for number, part in enumerate(parts):
            try:
                values[number] = part.reader.read(region)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # Each codec has its own kinds.
                raise ValueError(f"{part.path}: {error}") from None
        return values.reshape(box.shape)

    def _parts_in(self, box: Box) -> list[Part]:
        across = Box(box.start[: len(self._grid)], box.stop[: len(self._grid)])
        return [self._parts[ravel(index, self._grid)] for index in across.indices()]


def _page_reader(page: Any, shape: Shape, sparse_fill: float | None) -> RawReader | SegmentReader:
    """The reader of one page. An uncompressed one is read in part, however long its strips are."""
    keyframe, path = page.keyframe, page.parent.filehandle.path
    offsets, sizes = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
    is_one_run = offsets.all() and np.array_equal(offsets[1:], (offsets + sizes)[:-1])
    if keyframe.is_final and is_one_run and sizes.sum() >= keyframe.nbytes:
        return RawReader(path, int(offsets[0]), shape, keyframe.dtype.newbyteorder(page.parent.byteorder))
    return SegmentReader(path, shape, keyframe, [page], sparse_fill=sparse_fill)
