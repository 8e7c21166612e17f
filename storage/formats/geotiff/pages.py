"""The structure of a TIFF that GDAL may read: whether it is one raster, whether it is whole, and where its tiles lie.

GDAL tells none of that. It reads a file that has lost its mask as if every pixel were valid.
"""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.core.grid import Box, count_chunks
from tilewright.storage.formats.array_file import import_optional
from tilewright.storage.formats.geotiff.files import RasterFiles
from tilewright.storage.stores.store import Extent

_PLACING_TAGS = ("GeoKeyDirectoryTag", "ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", 50844)
VALUE_TAGS = ("GDAL_METADATA", "GDAL_NODATA")


def has_gdal_tags(page: Any) -> bool:
    """Whether a page of tifffile's has any of GeoTIFF's or GDAL's tags."""
    return any(tag in page.tags for tag in (*_PLACING_TAGS, *VALUE_TAGS))


@contextlib.contextmanager
def open_pages(files: RasterFiles, name: str) -> Iterator[Any]:
    """One of the files as tifffile opens it. Raises ValueError at the end if tifffile logged an error meanwhile."""
    tifffile = import_optional("tifffile", "tiff", files.path)
    thread = threading.get_ident()
    errors = []

    def intercept(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(intercept)
    try:
        with files.open(name) as stream, tifffile.TiffFile(stream, name=name) as file:
            yield file
    finally:
        logger.removeFilter(intercept)
    if errors:
        raise ValueError(errors[0].rpartition("> ")[2])


def is_for_gdal(file: Any) -> bool:
    """Whether a TIFF holds anything that only GDAL understands: its tags, or a mask."""
    return has_gdal_tags(file.pages.first) or _has_mask(file)


def is_one_raster(file: Any, *, has_sidecars: bool) -> bool:
    """Whether all that a TIFF holds is its first page, with overviews and masks, and no microscope describes that."""
    first = file.pages.first
    if first.imagedepth > 1 or any(not (page.is_reduced or page.is_mask) for page in _later_pages(file)):
        return False
    if file.is_ome or file.is_imagej:
        has_place = any(tag in first.tags for tag in _PLACING_TAGS)
        if not (has_place or has_sidecars or _has_mask(file)):
            return False
    # Planes may follow the first with no pages of their own, or lie in other files.
    is_described = file.is_ome or file.is_imagej or file.is_shaped or file.is_stk
    return not is_described or file.series[0].size <= first.size


def _later_pages(file: Any) -> Iterator[Any]:
    pages = iter(file.pages)
    next(pages)
    return (page.aspage() for page in pages)


def _has_mask(file: Any) -> bool:
    """Whether the first image has a mask."""
    for page in _later_pages(file):
        if page.is_mask or not page.is_reduced:
            return bool(page.is_mask)
    return False


class PageBlocks:
    """The strips or tiles of a page."""

    def __init__(self, page: Any, file_size: int) -> None:
        """Raises ValueError if any lies beyond the end of the file. One that was never written is sparse."""
        planes, _, rows, columns, samples = page.shaped
        self.shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, columns)
        self.has_every_band = samples > 1
        self.is_compressed = page.compression != 1
        self.is_tiled = bool(page.is_tiled)
        grid = (planes, *count_chunks((rows, columns), self.shape))
        extents = np.array([page.dataoffsets, page.databytecounts], np.int64).T[: math.prod(grid)]
        if len(extents) < math.prod(grid):
            raise ValueError("some of its strips or tiles were never written")
        if (needed := int(extents.sum(axis=1).max())) > file_size:
            raise ValueError(f"it has {file_size:,} bytes of at least {needed:,}")
        self._extents = extents.reshape(*grid, 2)

    def extents(self, bands: slice, window: Box) -> list[Extent]:
        """Where the blocks lie that hold these bands within a box of rows and columns."""
        if not (self.is_compressed or self.is_tiled) and self.shape[0] > window.shape[0]:
            return []  # GDAL reads only the rows that it needs of such a strip.
        planes = bands if len(self._extents) > 1 else slice(None)
        found = self._extents[(planes, *window.covering(self.shape).slices())].reshape(-1, 2)
        return [(offset, size) for offset, size in found.tolist()]


def index_blocks(files: RasterFiles, name: str) -> list[PageBlocks]:
    """The blocks of a file's image, and then of its masks. Raises ValueError unless the file is whole."""
    with open_pages(files, name) as file:
        if not len(file.pages):
            raise ValueError("it has no pages")
        pages = [file.pages.first, *(page for page in _later_pages(file) if page.is_mask and not page.is_reduced)]
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            raise ValueError(f"the pages after number {len(file.pages)} are missing")
        return [PageBlocks(page, file.filehandle.size) for page in pages]
