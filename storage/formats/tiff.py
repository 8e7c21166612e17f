"""One image of a TIFF file, at its full resolution."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box
from tilewright.storage.formats import tiff_tags
from tilewright.storage.formats.array_file import ArrayFile, chunks_for, library
from tilewright.storage.formats.raw import RawReader
from tilewright.storage.formats.tiff_segments import SegmentReader

_LOSS = re.compile("series|missing|corrupt|invalid (page )?offset", re.IGNORECASE)


class TiffImage(ArrayFile):
    format_name = "TIFF"
    suffixes = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
    signatures = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
    takes_inner_path = True

    def __init__(self, path: str, inner: str = "", *, alone: bool = False) -> None:
        """`inner` numbers the image. With `alone`, what the file says of other files is ignored."""
        super().__init__(path)
        tifffile = library("tifffile", "tiff", path)
        flags = dict.fromkeys(("is_ome", "is_mmstack", "is_ndtiff"), False) if alone else {}
        with _strictly(), tifffile.TiffFile(path, **flags) as file:
            _require_last_page(file)
            series = _chosen(file, path, inner)
            geographic, key = bool(file.is_geotiff), series.keyframe
            self.dtype = series.dtype
            self.attributes = tiff_tags.attributes(file, series)
            self.fill = self.attributes.get("_FillValue", 0)
            self._pixels: RawReader | SegmentReader
            if offset := series.dataoffset:
                self._pixels = RawReader(path, offset, series.shape, self.dtype.newbyteorder(file.byteorder))
            else:
                self._pixels = SegmentReader(path, series, sparse=self.fill if geographic else None)
            # GDAL puts bands first, however they are stored.
            self._order = list(range(len(series.shape)))
            if geographic and key.axes.endswith("S"):
                self._order.insert(-2, self._order.pop())
            names = tiff_tags.axis_names(series, geographic=geographic)
            self.names = tuple(names[axis] for axis in self._order)
            self.shape = tuple(int(series.shape[axis]) for axis in self._order)
        self.unit = tuple(int(self._pixels.unit[axis]) for axis in self._order)
        self.chunks = chunks_for(self.shape, self.unit, self.dtype.itemsize, self.names)

    def read(self, box: Box) -> NDArray[Any]:
        stored = np.argsort(self._order)
        start, stop = (tuple(corner[axis] for axis in stored) for corner in box)
        return self._pixels.read(Box(start, stop)).transpose(self._order)


@contextlib.contextmanager
def _strictly() -> Iterator[None]:
    """tifffile logs damage and carries on, with fewer pages or with zeros."""
    thread, complaints = threading.get_ident(), []

    def note(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        if record.levelno >= logging.ERROR or _LOSS.search(record.getMessage()):
            complaints.append(re.sub(r"^<.*?> ", "", record.getMessage()))
        return False

    logger = logging.getLogger("tifffile")
    level, disabled, logger.disabled = logger.level, logger.disabled, False
    logger.setLevel(logging.WARNING)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
        logger.disabled = disabled
    if complaints:
        raise ValueError(complaints[0])


def _require_last_page(file: Any) -> None:
    """Each page points to the next, and the last one to 0."""
    if not len(file.pages):
        raise ValueError("it has no pages")
    if not file.is_scanimage:  # Whose pages tifffile counts without following them.
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            raise ValueError(f"the pages after number {len(file.pages)} are missing")


def _chosen(file: Any, path: str, inner: str) -> Any:
    images = [each for each in file.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)] or file.series
    if inner not in map(str, range(len(images))) and (inner or len(images) > 1):
        listed = "; ".join(f"{number} is {format_shape(each.shape)}" for number, each in enumerate(images[:12]))
        raise RefusedError(f"Choose an image of {path} by its number, as in {path}/0. It has {len(images)}: {listed}.")
    series = images[int(inner or 0)]
    if series.transform is not None:
        raise RefusedError(f"{path} stores its values in a scaled form that cannot be read. Convert it first.")
    if series.is_multifile or not series.dataoffset:
        if any(page is None for page in series):
            raise ValueError("some of its planes are missing")
        if any(page.parent is not file for page in series):
            raise RefusedError(
                f"The image in {path} is spread over several files. If each holds one slice, give their folder. "
                "Otherwise convert it first."
            )
    return series
