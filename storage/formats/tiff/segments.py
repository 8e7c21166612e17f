"""Reads boxes of a TIFF image from its segments, which are its strips or tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape, count_chunks, ravel
from tilewright.storage.stores.folder import FileReader


class _PageIndex(NamedTuple):
    """What it takes to find and decode the segments of one page."""

    extents: NDArray[np.int64]  # A row for each segment: its offset in the file, and its size.
    jpeg_tables: bytes | None


class SegmentReader:
    """A reader of a TIFF image that is compressed, tiled or otherwise not contiguous in its file.

    It sees the image as a grid of pages. Each page has tifffile's five axes: planar samples, depth, rows, columns
    and samples. Along those it is a grid of segments.
    """

    def __init__(self, path: str, shape: Shape, keyframe: Any, pages: Any, *, sparse_fill: float | None) -> None:
        """`keyframe` is the page whose layout all the `pages` share.

        `sparse_fill` is the value of segments that were never written. With None, such a segment is an error.
        """
        self._path = path
        self._dtype = keyframe.dtype
        self._sparse_fill = sparse_fill
        self._rank = len(shape)

        self._page_shape: Shape = keyframe.shaped
        *_, columns, samples = self._page_shape
        self._segment_shape: Shape
        if keyframe.is_tiled:
            self._segment_shape = (1, keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth, samples)
        else:
            self._segment_shape = (1, 1, keyframe.rowsperstrip, columns, samples)
        self._segment_grid = count_chunks(self._page_shape, self._segment_shape)

        # An axis of length 1 may belong to the image alone or to the page alone, so only the longer ones are matched,
        # from the end. Each of a page's five axes gets an axis of the image, or None. The rest run across the pages.
        unmatched = [axis for axis, length in enumerate(shape) if length > 1]
        self._axes_in_page = [unmatched.pop() if length > 1 else None for length in reversed(self._page_shape)]
        self._axes_in_page.reverse()
        self._axes_across_pages = unmatched
        self._page_grid = tuple(shape[axis] for axis in self._axes_across_pages)
        pages_fit = _select(shape, self._axes_in_page, 1) == self._page_shape
        if not pages_fit or math.prod(self._page_grid) != len(pages):
            raise ValueError(f"its pages of {keyframe.shape} do not make up its shape, {shape}")

        self._page_indexes = [self._index_page(page, keyframe.parent.filehandle.size) for page in pages]
        self._decode = keyframe.decode
        self._jpeg_header = keyframe.jpegheader
        self._decode(None, 0)  # Raises if there is no codec for it.

    def _index_page(self, page: Any, file_size: int) -> _PageIndex:
        """Lists a page's segments, and raises ValueError if any is missing or lies beyond the end of the file."""
        extents = np.array([page.dataoffsets, page.databytecounts], np.int64).T
        if len(extents) < math.prod(self._segment_grid) or (self._sparse_fill is None and not extents.all()):
            raise ValueError("some of its strips or tiles were never written")
        needed = int(extents.sum(axis=1).max())
        if needed > file_size:
            raise ValueError(f"it has {file_size:,} bytes of at least {needed:,}")
        return _PageIndex(extents, page.jpegtables)

    @property
    def read_unit(self) -> Shape:
        """The shape of one segment, along the image's axes."""
        lengths = dict(zip(self._axes_in_page, self._segment_shape, strict=True))
        return tuple(lengths.get(axis, 1) for axis in range(self._rank))

    def read(self, box: Box) -> NDArray[Any]:
        """The values within a box. Every segment that it touches is decoded whole."""
        pages = Box(_select(box.start, self._axes_across_pages, 0), _select(box.stop, self._axes_across_pages, 1))
        region = Box(_select(box.start, self._axes_in_page, 0), _select(box.stop, self._axes_in_page, 1))
        values = np.empty((pages.size, *region.shape), self._dtype)
        with FileReader(self._path) as file:
            for page_values, page in zip(values, pages.indices(), strict=True):
                self._read_page(file, self._page_indexes[ravel(page, self._page_grid)], region, page_values)
        return values.reshape(box.shape)

    def _read_page(self, file: FileReader, page: _PageIndex, region: Box, out: NDArray[Any]) -> None:
        """Fills `out` with a region of one page."""
        for index in region.covering(self._segment_shape).indices():
            number = ravel(index, self._segment_grid)
            segment_box = Box.single(index).scaled(self._segment_shape)
            overlap = segment_box.overlap(region)
            offset, size = page.extents[number].tolist()
            if offset == size == 0:
                out[overlap.slices(region)] = self._sparse_fill
                continue
            data = file.read(offset, size)
            if len(data) < size:
                raise ValueError("it ends early")
            segment = self._decode(data, number, jpegtables=page.jpeg_tables, jpegheader=self._jpeg_header)[0]
            segment = segment[None]  # tifffile leaves out the axis of planar samples.
            out[overlap.slices(region)] = segment[overlap.slices(segment_box)].reshape(overlap.shape)


def _select(values: Shape, axes: Sequence[int | None], default: int) -> Shape:
    """The value for each of these axes, or `default` where the axis is None."""
    return tuple(default if axis is None else values[axis] for axis in axes)
