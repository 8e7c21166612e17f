"""The reader of TIFF files. tifffile parses the file, and the pixels are read by `raw.py` or `tiff_segments.py`."""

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
from tilewright.storage.formats.array_file import ArrayFile, choose_chunks, import_optional
from tilewright.storage.formats.raw import RawReader
from tilewright.storage.formats.tiff_segments import SegmentReader

# The warnings of tifffile's which mean that part of the image is lost.
_DATA_LOSS_WARNING = re.compile("series|missing|corrupt|invalid (page )?offset", re.IGNORECASE)
# With these flags tifffile ignores the kinds of metadata that can refer to other files.
_SINGLE_FILE_FLAGS = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False}
_MAX_LISTED_IMAGES = 12


class TiffImage(ArrayFile):
    """One image of a TIFF file, at its full resolution. tifffile calls an image a series."""

    format_name = "TIFF"
    suffixes = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
    signatures = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in either byte order.
    takes_inner_path = True

    def __init__(self, path: str, inner_path: str = "", *, single_file: bool = False) -> None:
        """`inner_path` is the image's number. With `single_file`, what the file says of other files is ignored."""
        super().__init__(path)
        tifffile = import_optional("tifffile", "tiff", path)
        flags = _SINGLE_FILE_FLAGS if single_file else {}
        with _raising_logged_damage(), tifffile.TiffFile(path, **flags) as file:
            _require_last_page(file)
            series = _select_series(file, path, inner_path)
            is_geotiff = bool(file.is_geotiff)
            self.dtype = series.dtype
            self.attributes = tiff_tags.read_attributes(file, series)
            self.fill = self.attributes.get("_FillValue", 0)
            self._pixels: RawReader | SegmentReader
            if offset := series.dataoffset:  # The whole image is contiguous and uncompressed.
                self._pixels = RawReader(path, offset, series.shape, self.dtype.newbyteorder(file.byteorder))
            else:
                self._pixels = SegmentReader(path, series, sparse_fill=self.fill if is_geotiff else None)
            # For each axis of the array, its axis in the file. GDAL puts bands first, however they are stored.
            self._file_axes = list(range(len(series.shape)))
            if is_geotiff and series.keyframe.axes.endswith("S"):
                band_axis = self._file_axes.pop()
                self._file_axes.insert(-2, band_axis)
            names = tiff_tags.axis_names(series, is_geotiff=is_geotiff)
            self.names = tuple(names[axis] for axis in self._file_axes)
            self.shape = tuple(int(series.shape[axis]) for axis in self._file_axes)
        self.read_unit = tuple(int(self._pixels.read_unit[axis]) for axis in self._file_axes)
        self.chunks = choose_chunks(self.shape, self.read_unit, self.dtype.itemsize, self.names)

    def read(self, box: Box) -> NDArray[Any]:
        array_axes = np.argsort(self._file_axes)  # For each axis in the file, its axis in the array.
        start = tuple(box.start[axis] for axis in array_axes)
        stop = tuple(box.stop[axis] for axis in array_axes)
        return self._pixels.read(Box(start, stop)).transpose(self._file_axes)


@contextlib.contextmanager
def _raising_logged_damage() -> Iterator[None]:
    """Raises ValueError at the end of the block if tifffile logged damage on this thread.

    By itself tifffile logs damage and carries on, with fewer pages or with zeros.
    """
    thread = threading.get_ident()
    damage = []

    def intercept(record: logging.LogRecord) -> bool:
        """A log filter, which hides this thread's warnings and errors, and collects those that mean damage."""
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        if record.levelno >= logging.ERROR or _DATA_LOSS_WARNING.search(record.getMessage()):
            damage.append(re.sub(r"^<.*?> ", "", record.getMessage()))
        return False

    logger = logging.getLogger("tifffile")
    previous_level = logger.level
    was_disabled = logger.disabled
    logger.disabled = False
    logger.setLevel(logging.WARNING)
    logger.addFilter(intercept)
    try:
        yield
    finally:
        logger.removeFilter(intercept)
        logger.setLevel(previous_level)
        logger.disabled = was_disabled
    if damage:
        raise ValueError(damage[0])


def _require_last_page(file: Any) -> None:
    """Raises ValueError unless the chain of pages is whole. Each page points to the next, and the last one to 0."""
    if not len(file.pages):
        raise ValueError("it has no pages")
    if file.is_scanimage:  # tifffile counts the pages of such a file without following them.
        return
    file.filehandle.seek(file.pages.next_page_offset)
    if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise ValueError(f"the pages after number {len(file.pages)} are missing")


def _select_series(file: Any, path: str, inner_path: str) -> Any:
    """The image that `inner_path` numbers, or without one the only image. Thumbnails and masks are not counted."""
    images = [series for series in file.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    images = images or file.series
    is_numbered = inner_path in map(str, range(len(images)))
    is_only_image = not inner_path and len(images) <= 1
    if not (is_numbered or is_only_image):
        listed = "; ".join(
            f"{number} is {format_shape(image.shape)}" for number, image in enumerate(images[:_MAX_LISTED_IMAGES])
        )
        raise RefusedError(f"Choose an image of {path} by its number, as in {path}/0. It has {len(images)}: {listed}.")
    series = images[int(inner_path or 0)]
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
