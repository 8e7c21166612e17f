"""The reader of a folder of TIFF slices."""

import functools
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import ArrayFile, FileStamps, choose_chunks
from tilewright.storage.formats.tiff import TiffImage
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.store import Version

# The part of a file's name that numbers a channel, such as "ch0" or "C-12".
_CHANNEL_NUMBER = re.compile(r"(?<![a-z])(c|ch|channel)[-_]?\d{1,3}(?!\d)", re.IGNORECASE)


class TiffStack(ArrayFile):
    """A folder of TIFF files, stacked along a new first axis.

    A chunk's version comes from its own files, so replacing one slice recomputes only what it touches.
    """

    def __init__(self, path: str, inner_path: str = "") -> None:
        super().__init__(path)
        self._files = _slice_names(path)
        _require_one_channel(path, self._files)
        first = self._open(self._files[0])
        slice_axes = first.names or ()
        stack_axis = next(name for name in ("z", "t", "file") if name not in slice_axes)
        self.shape = (len(self._files), *first.shape)
        self.dtype = first.dtype
        self.fill = first.fill
        self.names = (stack_axis, *slice_axes)
        self.chunks = choose_chunks(self.shape, (1, *first.read_unit), self.dtype.itemsize, self.names)
        # Only the no-data value is kept, since each file may lie elsewhere on Earth.
        self.attributes = {key: value for key, value in first.attributes.items() if key == "_FillValue"}

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(box.shape, self.dtype)
        for plane, name in enumerate(self._files[box.start[0] : box.stop[0]]):
            image = self._open(name)
            if not self._has_same_shape_and_type(image):
                raise ValueError(
                    f"{name} is {format_shape(image.shape)} {image.dtype}, "
                    f"but {self._files[0]} is {format_shape(self.shape[1:])} {self.dtype}"
                )
            if not self._has_same_nodata(image):
                raise ValueError(f"{name} and {self._files[0]} have different no-data values")
            try:
                values[plane] = image.read(Box(box.start[1:], box.stop[1:]))
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"{name}: {error}") from None
        return values

    def file_stamps(self, layer: int) -> FileStamps:
        names = self._files[layer * self.chunks[0] : (layer + 1) * self.chunks[0]]
        versions = {name: self._slice_version(name) for name in names}
        ctime_sum = sum(version.ctime for version in versions.values()) % (1 << 64)
        return FileStamps([(name, version.size, version.stamp) for name, version in versions.items()], ctime_sum)

    @staticmethod
    def reads_folder(path: str) -> bool:
        return bool(_slice_names(path))

    @staticmethod
    def is_backed_by(source: str, path: str) -> bool:
        return os.path.dirname(path) == source and path.lower().endswith(TiffImage.suffixes)

    def is_current(self) -> bool:
        """Whether the folder has the same slices, and the first still has its shape, type and no-data value."""
        if _slice_names(self.path) != self._files:
            return False
        first = self._open(self._files[0])
        return self._has_same_shape_and_type(first) and self._has_same_nodata(first)

    def _slice_version(self, name: str) -> Version:
        return version_of(os.stat(f"{self.path}/{name}"))

    def _open(self, name: str) -> TiffImage:
        """The reader of one slice, as its file is now. Damage is a ValueError that names the slice."""
        try:
            return _open_slice(f"{self.path}/{name}", self._slice_version(name))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(f"{name}: {error}") from None

    def _has_same_shape_and_type(self, image: TiffImage) -> bool:
        return (image.shape, image.dtype) == (self.shape[1:], self.dtype)

    def _has_same_nodata(self, image: TiffImage) -> bool:
        # They are compared as text, so that NaN equals NaN.
        return repr(image.attributes.get("_FillValue")) == repr(self.attributes.get("_FillValue"))


@functools.lru_cache(512)
def _open_slice(path: str, version: Version) -> TiffImage:
    """A cached reader of one slice. `version` is only part of the cache's key, so an edited file is opened again."""
    return TiffImage(path, single_file=True)


def _slice_names(folder: str) -> list[str]:
    """The names of a folder's TIFF files, hidden ones aside, in natural order: 2 comes before 10."""
    names = [name for name in os.listdir(folder) if name.lower().endswith(TiffImage.suffixes) and name[0] != "."]
    return sorted(names, key=_natural_sort_key)


def _natural_sort_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", name)  # Text and digits alternate.
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(parts)], name


def _require_one_channel(folder: str, names: list[str]) -> None:
    """Refuses a folder whose files' names count both slices and channels.

    Microscopes export z0_ch0, z0_ch1, z1_ch0 and so on. Stacked, their channels would pass for slices.
    """
    first_of_plane: dict[str, str] = {}  # By the name without its channel's number.
    same_plane_pairs = []
    for name in names:
        first = first_of_plane.setdefault(_CHANNEL_NUMBER.sub("", name), name)
        if first != name:
            same_plane_pairs.append((first, name))
    if same_plane_pairs and len(first_of_plane) > 1:
        example = " and ".join(same_plane_pairs[0])
        raise RefusedError(
            f"{folder} seems to hold several channels, such as {example}, which one stack would mix. "
            "Put each channel's files, or links to them, in a folder of its own."
        )
