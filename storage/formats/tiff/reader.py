"""The reader of TIFF files. tifffile parses the file, and the pixels are read by `raw.py` or `segments.py`.

`parts.py` joins the planes that `appended.py` finds, or those in the files that `members.py` lists.
"""

import contextlib
import functools
import logging
import operator
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import ArrayFile, FileStamps, choose_chunks, import_optional
from tilewright.storage.formats.geotiff.attributes import page_attributes, page_fill
from tilewright.storage.formats.geotiff.files import TIFF_SIGNATURES
from tilewright.storage.formats.raw import RawReader
from tilewright.storage.formats.reading import Reading
from tilewright.storage.formats.tiff import tags
from tilewright.storage.formats.tiff.appended import is_appended_stack, single_page_series
from tilewright.storage.formats.tiff.calibration import read_calibration, read_format_1_calibration
from tilewright.storage.formats.tiff.members import Member, list_members, member_version, require_own_names
from tilewright.storage.formats.tiff.parts import Part, PartsReader
from tilewright.storage.formats.tiff.segments import SegmentReader
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Version

# The warnings of tifffile's which mean that part of the image is lost.
_DATA_LOSS_WARNING = re.compile("series|missing|corrupt|invalid (page )?offset", re.IGNORECASE)
# With these flags tifffile ignores the kinds of metadata that can refer to other files.
_SINGLE_FILE_FLAGS = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False}
_MAX_LISTED_IMAGES = 12
# The names of the pictures that are stored beside a slide's scan, as tifffile and Bio-Formats give them.
_SLIDE_PICTURE = re.compile("(thumbnail|label|macro|overview)( image)?|map|probability", re.IGNORECASE)
_SLIDE_KINDS = ("svs", "ndpi", "qpi", "bif", "philips", "avs", "ome")


class TiffImage(ArrayFile):
    """One image of a TIFF file, at its full resolution. tifffile calls an image a series.

    Its planes may have been appended one by one, as series of their own, or may lie in other files, its members.
    """

    format_name = "TIFF"
    suffixes = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
    signatures = TIFF_SIGNATURES
    takes_inner_path = True

    def __init__(self, path: str, inner_path: str = "", *, single_file: bool = False) -> None:
        """`inner_path` is the image's number. With `single_file`, what the file says of other files is ignored."""
        super().__init__(path)
        tifffile = import_optional("tifffile", "tiff", path)
        flags = _SINGLE_FILE_FLAGS if single_file else {}
        members: dict[str, Member] = {}
        # For each member that this image is read from, by its real path: its path as named, and its version.
        self._members: dict[str, tuple[str, Version]] = {}
        self._layer_stamps: dict[int, FileStamps] = {}
        try:
            with _raising_logged_damage(), tifffile.TiffFile(path, **flags) as file:
                _require_last_page(file)
                members = list_members(file)
                # Their versions are taken before tifffile reads them.
                versions = {key: (member.path, member_version(member.path)) for key, member in members.items()}
                images = _select_images(tifffile, file, path, inner_path)
                self._members = {key: versions[key] for key in _members_in_use(file, images[0], members)}
                self._describe(file, images)
        except (RefusedError, MemoryError):
            raise
        except Exception:  # tifffile seldom says which file is at fault.
            _require_sound_members(tifffile, path, members)
            raise
        self.read_unit = tuple(int(self._pixels.read_unit[axis]) for axis in self._file_axes)
        roles = ["c" if name == "position" else name for name in self.names or ()]  # No chunk spans positions.
        self.chunks = choose_chunks(self.shape, self.read_unit, self.dtype.itemsize, roles)

    def _describe(self, file: Any, images: list[Any]) -> None:
        """Describes the array that one series makes, or several appended ones, and indexes its pixels."""
        series = images[0]
        is_geotiff = bool(file.is_geotiff)
        self.dtype = series.dtype
        self.attributes = page_attributes(series.keyframe)
        self.fill = page_fill(series.keyframe)
        sparse_fill = self.fill if is_geotiff else None
        shape = tuple(map(int, series.shape))
        names = tags.axis_names(series, is_geotiff=is_geotiff)
        names = self._calibrate(file, series, names)
        self._pixels: RawReader | SegmentReader | PartsReader
        if self._members:
            self._pixels = PartsReader.of_pages(shape, list(series), sparse_fill)
        elif len(images) == 1:
            self._pixels = _series_reader(self.path, series, sparse_fill)
        elif series.kind == "generic":  # tifffile has sorted the pages by how they are stored.
            pages = sorted((page for image in images for page in image), key=lambda page: page.treeindex)
            shape = (len(pages), *series.keyframe.shape)
            names = _stacked_names(names[-len(series.keyframe.shape) :])
            self._pixels = PartsReader.of_pages(shape, pages, sparse_fill)
        else:
            parts = [Part(self.path, _series_reader(self.path, image, sparse_fill)) for image in images]
            shape = (len(parts), *shape)
            names = _stacked_names(names)
            self._pixels = PartsReader(shape[:1], parts, self.dtype)
        # For each axis of the array, its axis in the file. GDAL puts bands first, however they are stored.
        self._file_axes = list(range(len(shape)))
        if is_geotiff and series.keyframe.axes.endswith("S"):
            band_axis = self._file_axes.pop()
            self._file_axes.insert(-2, band_axis)
        self.names = tuple(names[axis] for axis in self._file_axes)
        self.shape = tuple(shape[axis] for axis in self._file_axes)
        if isinstance(self._pixels, RawReader) and self._file_axes == sorted(self._file_axes):
            self.raw_offset = self._pixels.native_offset

    def _calibrate(self, file: Any, series: Any, names: list[str]) -> list[str]:
        """Adds what a microscope's metadata says to the attributes, and returns the axes' names with it."""
        self.attributes |= read_calibration(file, series, names)
        return tags.with_full_names(series, names)

    @classmethod
    def reader_for(cls, path: str, reading: Reading) -> type[ArrayFile]:
        return Format1TiffImage if reading.format_1 else cls

    def read(self, box: Box) -> NDArray[Any]:
        for member, version in self._members_behind(box).items():
            if member_version(member) != version:  # Its pixels may no longer be where the index says.
                raise ValueError(f"{member} was changed or removed during the run")
        return self._pixels.read(self._in_file_order(box)).transpose(self._file_axes)

    def file_stamps(self, layer: int) -> FileStamps:
        own = super().file_stamps(layer)
        if not self._members:
            return own
        if layer not in self._layer_stamps:
            box = Box.single((layer, *[0] * (len(self.shape) - 1))).scaled((self.chunks[0], *self.shape[1:]))
            versions = self._members_behind(box.clipped(self.shape)).values()
            stamps = [own.sizes_and_times, *((version.size, version.stamp) for version in versions)]
            ctime_sum = (own.ctime + sum(version.ctime for version in versions)) % (1 << 64)
            # A digest, since each chunk of the layer hashes this again.
            self._layer_stamps[layer] = FileStamps(xxhash.xxh3_128_hexdigest(ascii(stamps).encode()), ctime_sum)
        return self._layer_stamps[layer]

    def is_current(self) -> bool:
        return all(member_version(member) == version for member, version in self._members.values())

    @staticmethod
    def is_backed_by(source: str, path: str) -> bool:
        if path == source:
            return True
        if not os.path.realpath(path).lower().endswith(TiffImage.suffixes):
            return False
        return os.path.realpath(path) in _real_member_paths(source, member_version(source))

    def _members_behind(self, box: Box) -> dict[str, Version]:
        """The members that a box is read from, with their versions when they were indexed."""
        if not (self._members and isinstance(self._pixels, PartsReader)):
            return {}
        paths = self._pixels.paths(self._in_file_order(box))
        return dict(self._members[path] for path in paths if path in self._members)

    def _in_file_order(self, box: Box) -> Box:
        array_axes = np.argsort(self._file_axes)  # For each axis in the file, its axis in the array.
        return Box(tuple(box.start[axis] for axis in array_axes), tuple(box.stop[axis] for axis in array_axes))


class Format1TiffImage(TiffImage):
    """An image as a job of checkpoint format 1 read it, with stage positions as tiles."""

    def _calibrate(self, file: Any, series: Any, names: list[str]) -> list[str]:
        self.attributes |= read_format_1_calibration(file, series, names)
        return names


def _series_reader(path: str, series: Any, sparse_fill: float | None) -> RawReader | SegmentReader:
    """The reader of a series that lies in one file."""
    if offset := series.dataoffset:  # The whole image is contiguous and uncompressed.
        return RawReader(path, offset, series.shape, series.dtype.newbyteorder(series.parent.byteorder))
    return SegmentReader(path, series.shape, series.keyframe, series, sparse_fill=sparse_fill)


def _stacked_names(names: list[str]) -> list[str]:
    """The names of the axes of a stack of images that have these."""
    return [next(name for name in ("z", "t", "image") if name not in names), *names]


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


def _select_images(tifffile: Any, file: Any, path: str, inner_path: str) -> list[Any]:
    """The image that `inner_path` numbers. Without one, the only image, or all those that were appended to a stack.

    Thumbnails and masks are not counted. A slide's label and overview have numbers, but its scan needs none.
    """
    planes = None if inner_path else single_page_series(tifffile, file)
    if planes and len(planes) > 1 and is_appended_stack(file, planes):
        return planes
    images = [series for series in file.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    images = images or file.series
    if not inner_path:
        images = _only_scan(images) or images
    is_numbered = inner_path in map(str, range(len(images)))
    if not inner_path and len(images) > 1 and is_appended_stack(file, images):
        return images
    is_only_image = not inner_path and len(images) <= 1
    if not (is_numbered or is_only_image):
        listed = "; ".join(
            f"{number} is {format_shape(image.shape)}" for number, image in enumerate(images[:_MAX_LISTED_IMAGES])
        )
        raise RefusedError(f"Choose an image of {path} by its number, as in {path}/0. It has {len(images)}: {listed}.")
    series = images[int(inner_path or 0)]
    if series.transform is not None:
        raise RefusedError(f"{path} stores its values in a scaled form that cannot be read. Convert it first.")
    if (series.is_multifile or not series.dataoffset) and any(page is None for page in series):
        raise ValueError("some of its planes are missing")
    return [series]


def _only_scan(images: list[Any]) -> list[Any]:
    """A slide's scan, if all the other images are the pictures that go with one. Otherwise nothing."""
    pictures = [image for image in images if image.kind in _SLIDE_KINDS and _SLIDE_PICTURE.fullmatch(image.name)]
    scans = [image for image in images if all(image is not picture for picture in pictures)]
    # A "label" of the scan's own size may be a segmentation.
    is_slide = len(scans) == 1 and all(each.keyframe.imagewidth != scans[0].keyframe.imagewidth for each in pictures)
    return scans if is_slide else []


def _members_in_use(file: Any, series: Any, members: dict[str, Member]) -> list[str]:
    """The real paths of the other files that hold planes of a series. Refuses those that cannot be followed safely."""
    pages = series if series.is_multifile or not series.dataoffset else [series.keyframe]
    opened = {page.parent.filehandle.path: page.parent for page in pages if page.parent is not file}
    opened.pop(file.filehandle.path, None)
    if not opened.keys() <= members.keys():
        raise RefusedError(
            f"The image in {file.filehandle.path} is spread over several files, but not as an OME-TIFF is. "
            "If each holds one slice, give their folder. Otherwise convert it first."
        )
    for member in opened:
        # --overwrite deletes only what is named like a part of Zarr, a checkpoint or a desktop's leavings.
        real_path = os.path.realpath(member)
        if not real_path.lower().endswith(TiffImage.suffixes) or "/._" in real_path or f"/{CHECKPOINT}/" in real_path:
            raise RefusedError(
                f"{file.filehandle.path} has planes in {real_path}, which --overwrite could take for a part of an "
                "output. Put that file beside it, under a name that ends in .tif."
            )
    if opened:
        require_own_names(file, members, opened)
    return list(opened)


def _require_sound_members(tifffile: Any, path: str, members: dict[str, Member]) -> None:
    """Refuses the first member that is missing, damaged or short of pages."""
    for member, _, page_count in members.values():
        if not os.path.exists(member):
            raise RefusedError(f"{path} has planes in {member}, which is missing. Restore that file.") from None
        try:
            with _raising_logged_damage(), tifffile.TiffFile(member, **_SINGLE_FILE_FLAGS) as file:
                _require_last_page(file)
                if len(file.pages) < page_count:
                    raise ValueError(f"it has {len(file.pages)} pages of {page_count}")
                for page in file.pages:
                    if max(map(operator.add, page.dataoffsets, page.databytecounts)) > file.filehandle.size:
                        raise ValueError("it ends early")
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            raise RefusedError(
                f"{path} has planes in {member}, which cannot be read: {cause}. Restore that file."
            ) from None


@functools.lru_cache(32)
def _real_member_paths(path: str, version: Version) -> frozenset[str]:
    """Where the members of all a file's images lie. `version` is only part of the cache's key."""
    tifffile = import_optional("tifffile", "tiff", path)
    with tifffile.TiffFile(path) as file:
        return frozenset(list_members(file))
