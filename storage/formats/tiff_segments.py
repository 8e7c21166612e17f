"""Reads boxes of a TIFF image from its strips or tiles."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape, count, ravel
from tilewright.storage.stores.folder import FileReader


class SegmentReader:
    """Sees the image as its pages' axes, then tifffile's five: planar samples, depth, rows, columns, samples."""

    def __init__(self, path: str, series: Any, *, sparse: float | None) -> None:
        """`sparse` is the value of segments that were never written, where that is allowed."""
        self._path, self._dtype, self._sparse = path, series.dtype, sparse
        key = series.keyframe
        self._page: Shape = key.shaped
        piece = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, key.rowsperstrip, self._page[3])
        self._piece: Shape = (1, *piece, self._page[4])
        self._grid = count(self._page, self._piece)

        # Axes of length 1 may be on either side alone, so the others are matched from the end.
        long = [axis for axis, n in enumerate(series.shape) if n > 1]
        self._within = [long.pop() if n > 1 else None for n in reversed(self._page)][::-1]
        self._across, self._rank = long, len(series.shape)
        self._pages = tuple(series.shape[axis] for axis in long)
        if _picked(series.shape, self._within, 1) != self._page or math.prod(self._pages) != len(series):
            raise ValueError(f"its pages of {key.shape} do not make up its shape, {series.shape}")
        self._tables = [self._table(page, series.parent.filehandle.size) for page in series]
        self._decode, self._header = key.decode, key.jpegheader
        self._decode(None, 0)  # Raises if there is no codec for it.

    def _table(self, page: Any, size: int) -> tuple[NDArray[np.int64], bytes | None]:
        table = np.array([page.dataoffsets, page.databytecounts], np.int64).T
        if len(table) < math.prod(self._grid) or (self._sparse is None and not table.all()):
            raise ValueError("some of its strips or tiles were never written")
        if (needed := int(table.sum(axis=1).max())) > size:
            raise ValueError(f"it has {size:,} bytes of at least {needed:,}")
        return table, page.jpegtables

    @property
    def unit(self) -> Shape:
        lengths = dict(zip(self._within, self._piece, strict=True))
        return tuple(lengths.get(axis, 1) for axis in range(self._rank))

    def read(self, box: Box) -> NDArray[Any]:
        pages = Box(_picked(box.start, self._across, 0), _picked(box.stop, self._across, 1))
        wanted = Box(_picked(box.start, self._within, 0), _picked(box.stop, self._within, 1))
        values = np.empty((pages.size, *wanted.shape), self._dtype)
        with FileReader(self._path) as file:
            for plane, page in zip(values, pages.indices(), strict=True):
                table, jpeg = self._tables[ravel(page, self._pages)]
                for index in wanted.covering(self._piece).indices():
                    whole, number = Box.cell(index).scaled(self._piece), ravel(index, self._grid)
                    part, (offset, size) = whole.overlap(wanted), table[number].tolist()
                    if offset == size == 0:
                        plane[part.slices(wanted)] = self._sparse
                        continue
                    if len(data := file.read(offset, size)) < size:
                        raise ValueError("it ends early")
                    piece = self._decode(data, number, jpegtables=jpeg, jpegheader=self._header)[0]
                    plane[part.slices(wanted)] = piece[None][part.slices(whole)].reshape(part.shape)
        return values.reshape(box.shape)


def _picked(values: Shape, axes: list[int] | list[int | None], default: int) -> Shape:
    return tuple(default if axis is None else values[axis] for axis in axes)
