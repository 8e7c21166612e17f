"""The reader of a folder of TIFF slices."""

import functools
import math
import os
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, count_chunks, ravel, unravel
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.axes import axis_type
from tilewright.storage.formats.array_file import ArrayFile, FileStamps, choose_chunks
from tilewright.storage.formats.geotiff.reader import GeoTiff, geotiff_reader
from tilewright.storage.formats.geotiff.slices import (
    place_attributes,
    require_same_place,
    slices_described_by,
    value_attributes,
    with_sidecars,
)
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.formats.slices.axes import infer_grid
from tilewright.storage.formats.slices.grid import SliceGrid
from tilewright.storage.formats.slices.numbers import natural_key
from tilewright.storage.formats.tiff.reader import TiffImage
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.store import Version

_SIZE_TOLERANCE = 1e-3  # The share by which the pixel sizes of slices may differ, since writers round them.


class TiffStack(ArrayFile):
    """A folder of TIFF files, stacked along a new leading axis for each thing that their names count.

    A chunk's version comes from its own files, so replacing one slice recomputes only what it touches.
    """

    reading: ClassVar[Reading] = DEFAULT_READING

    def __init__(self, path: str, inner_path: str = "") -> None:
        super().__init__(path)
        self._listing = self._list_files()
        grid = self._arrange(self._listing)
        self._files = grid.files
        self._grid = grid.shape
        self.layer_axes = len(grid.shape)
        first = self._open(self._files[0])
        self.shape = (*grid.shape, *first.shape)
        self.dtype = first.dtype
        self.fill = first.fill
        self._place = {} if self.reading.format_1 else place_attributes(first.attributes)
        # Rasters of one place are days or bands, and so no slices of a volume.
        stacked = ("file",) if self._place and grid.axes == ("",) else grid.axes
        self.names = self._axis_names(stacked, first.names or ())
        if self.layer_axes == 1:  # Its chunks are the same whatever the axis is, so that jobs keep their layout.
            roles = [_unexplained_axis(first.names or ())]
        else:  # Chunks grow along slices and time, and along other axes as little as along channels.
            roles = [name if name in ("z", "t") else "c" for name in self.names[: self.layer_axes]]
        read_unit = (1,) * self.layer_axes + first.read_unit
        self.chunks = choose_chunks(self.shape, read_unit, self.dtype.itemsize, [*roles, *(first.names or ())])
        self._ends = self._end_attributes()
        self._require_same_place(self._files[-1], self._ends[1])
        self.attributes = self._meaning(first.attributes) | self._place
        self.attributes |= self._calibration(grid)

    def _list_files(self) -> list[str]:
        return _slice_names(self.path)

    def _arrange(self, files: list[str]) -> SliceGrid:
        return infer_grid(self.path, files)

    def _axis_names(self, stacked: tuple[str, ...], within: tuple[str, ...]) -> tuple[str, ...]:
        """The names of all the axes, from those that the files' names give and those within a file."""
        within = beside_channels(stacked, within)
        if len(stacked) == 1 and stacked[0] in ("", *within):
            return _unexplained_axis(within) if stacked[0] in ("", "z") else "file", *within
        taken = {"", *within}
        names = []
        for axis, name in enumerate(stacked):
            names.append(f"file_{axis}" if name in taken else name)
            taken.add(name)
        return *names, *within

    def _end_attributes(self) -> list[Document]:
        """The attributes of the first slice and of the last. If that cannot be read, its own tiles will say so."""
        first = self._open(self._files[0]).attributes
        try:
            return [first, self._open(self._files[-1]).attributes]
        except ValueError:
            return [first, first]

    def _calibration(self, grid: SliceGrid) -> Document:
        """The attributes for the channels' names, and for the pixel size if the first and last slices agree on it."""
        first, last = self._ends
        names = self.names or ()
        attributes: Document = {}
        if any(axis_type(name) == "channel" for name in names[: self.layer_axes]):
            channel_names = grid.channel_names
        else:
            channel_names = (
                first.get("channel_names") if first.get("channel_names") == last.get("channel_names") else None
            )
        if channel_names:
            attributes["channel_names"] = channel_names
        if not _sizes_differ(first, last):
            within = names[self.layer_axes :]  # A file cannot know which of its fellows were kept.
            for key in ("pixel_size", "pixel_size_units"):
                if kept := {axis: value for axis, value in first.get(key, {}).items() if axis in within}:
                    attributes[key] = kept
        return attributes

    def read(self, box: Box) -> NDArray[Any]:
        split = self.layer_axes
        files = self._files_in(Box(box.start[:split], box.stop[:split]))
        region = Box(box.start[split:], box.stop[split:])
        values = np.empty((len(files), *region.shape), self.dtype)
        for plane, name in enumerate(files):
            image = self._open(name)
            if not self._has_same_shape_and_type(image):
                raise ValueError(
                    f"{name} is {format_shape(image.shape)} {image.dtype}, "
                    f"but {self._files[0]} is {format_shape(self.shape[split:])} {self.dtype}"
                )
            if not self._has_same_meaning(image):
                raise ValueError(f"{name} and {self._files[0]} have different no-data values, masks, scales or units")
            self._require_same_place(name, image.attributes)
            if _sizes_differ(self.attributes, image.attributes):
                raise ValueError(f"{name} and {self._files[0]} have different pixel sizes")
            try:
                values[plane] = image.read(region)
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"{name}: {error}") from None
        return values.reshape(box.shape)

    def file_stamps(self, layer: int) -> FileStamps:
        chunks = self.chunks[: self.layer_axes]
        box = Box.single(unravel(layer, count_chunks(self._grid, chunks))).scaled(chunks).clipped(self._grid)
        versions = {name: self._slice_version(name) for name in self._files_in(box)}
        ctime_sum = sum(version.ctime for version in versions.values()) % (1 << 64)
        return FileStamps([(name, version.size, version.stamp) for name, version in versions.items()], ctime_sum)

    @classmethod
    def reader_for(cls, path: str, reading: Reading) -> type[ArrayFile]:
        if reading.format_1:
            return Format1TiffStack
        return StoredTiffStack if reading.stored_values else cls

    @staticmethod
    def reads_folder(path: str) -> bool:
        return bool(_slice_names(path))

    @staticmethod
    def is_backed_by(source: str, path: str) -> bool:
        suffixes = TiffImage.suffixes
        return os.path.dirname(path) == source and (
            path.lower().endswith(suffixes) or bool(slices_described_by(path, suffixes))
        )

    def is_current(self) -> bool:
        """Whether there are the same slices, and those that describe the array still say the same."""
        if self._list_files() != self._listing:
            return False
        first = self._open(self._files[0])
        return self._has_same_shape_and_type(first) and repr(self._end_attributes()) == repr(self._ends)

    def _files_in(self, box: Box) -> list[str]:
        return [self._files[ravel(index, self._grid)] for index in box.indices()]

    def _slice_version(self, name: str) -> Version:
        version = version_of(os.stat(path := f"{self.path}/{name}"))
        return version if self.reading.format_1 else with_sidecars(path, version)

    def _open(self, name: str) -> TiffImage | GeoTiff:
        """The reader of one slice, as its file is now. Damage is a ValueError that names the slice."""
        try:
            return _open_slice(f"{self.path}/{name}", self._slice_version(name), self.reading)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(f"{name}: {error}") from None

    def _has_same_shape_and_type(self, image: ArrayFile) -> bool:
        return (image.shape, image.dtype) == (self.shape[self.layer_axes :], self.dtype)

    def _require_same_place(self, name: str, attributes: Document) -> None:
        if not self.reading.format_1:
            require_same_place((name, self._files[0]), attributes, self._place, self.shape)

    def _has_same_meaning(self, image: ArrayFile) -> bool:
        # They are compared as text, so that NaN equals NaN.
        return repr(self._meaning(image.attributes)) == repr(self._meaning(self.attributes))

    def _meaning(self, attributes: Document) -> Document:
        kept = value_attributes(attributes)
        return {key: kept[key] for key in kept if key == "_FillValue" or not self.reading.format_1}


class StoredTiffStack(TiffStack):
    """A folder whose GeoTIFFs have no mask or scale applied."""

    reading = Reading(stored_values=True)


class Format1TiffStack(TiffStack):
    """A folder as a job of checkpoint format 1 read it: one stack in natural order, with no pixel size."""

    reading = Reading(format_1=True)

    def _arrange(self, files: list[str]) -> SliceGrid:
        return SliceGrid(("",), (len(files),), files)

    def _calibration(self, grid: SliceGrid) -> Document:
        return {}


@functools.lru_cache(512)
def _open_slice(path: str, version: Version, reading: Reading) -> TiffImage | GeoTiff:
    """A cached reader of one slice. `version` is only part of the cache's key, so an edited file is opened again."""
    through_gdal = geotiff_reader(path, reading)
    return through_gdal(path) if through_gdal else TiffImage(path, single_file=True)


def _slice_names(folder: str) -> list[str]:
    """The names of a folder's TIFF files, hidden ones aside, in natural order: 2 comes before 10."""
    names = [name for name in os.listdir(folder) if name.lower().endswith(TiffImage.suffixes) and name[0] != "."]
    return sorted(names, key=natural_key)


def _unexplained_axis(within: tuple[str, ...]) -> str:
    """The name of the one axis of a stack whose files have these axes, and whose names do not say what it is."""
    return next(name for name in ("z", "t", "file") if name not in within)


def beside_channels(stacked: tuple[str, ...], within: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the axes within a file. Where the files are channels, the samples of a pixel are `rgb`."""
    return (*within[:-1], "rgb") if "c" in stacked and within[-1:] == ("c",) else within


def _sizes_differ(first: Document, second: Document) -> bool:
    """Whether two sets of attributes both state the size of a pixel in its plane, and disagree."""
    sizes, other_sizes = first.get("pixel_size", {}), second.get("pixel_size", {})
    return any(
        not math.isclose(sizes[axis], other_sizes[axis], rel_tol=_SIZE_TOLERANCE)
        or first["pixel_size_units"][axis] != second["pixel_size_units"][axis]
        for axis in "yx"
        if axis in sizes and axis in other_sizes
    )
