"""A folder of TIFF files, stacked along a new first axis."""

import functools
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import ArrayFile, chunks_for
from tilewright.storage.formats.tiff import TiffImage
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.store import Version

_CHANNEL = re.compile(r"(?<![a-z])(c|ch|channel)[-_]?\d{1,3}(?!\d)", re.IGNORECASE)


def slice_names(folder: str) -> list[str]:
    """In natural order: 2 comes before 10."""

    def order(name: str) -> tuple[list[str | int], str]:
        return [int(part) if i % 2 else part.lower() for i, part in enumerate(re.split(r"(\d+)", name))], name

    return sorted((n for n in os.listdir(folder) if n.lower().endswith(TiffImage.suffixes) and n[0] != "."), key=order)


def _require_one_channel(folder: str, names: list[str]) -> None:
    """Microscopes export z0_ch0, z0_ch1, z1_ch0 and so on. Stacked, their channels would pass for slices."""
    planes: dict[str, str] = {}
    twins = [(first, name) for name in names if (first := planes.setdefault(_CHANNEL.sub("", name), name)) != name]
    if twins and len(planes) > 1:
        raise RefusedError(
            f"{folder} seems to hold several channels, such as {' and '.join(twins[0])}, which one stack would mix. "
            "Put each channel's files, or links to them, in a folder of its own."
        )


@functools.lru_cache(512)
def _slice(path: str, version: Version) -> TiffImage:
    return TiffImage(path, alone=True)


class TiffStack(ArrayFile):
    """A chunk's version comes from its own files, so replacing one slice recomputes only what it touches."""

    def __init__(self, path: str, inner: str = "") -> None:
        super().__init__(path)
        self._files = slice_names(path)
        _require_one_channel(path, self._files)
        first = self._open(self._files[0])
        within = first.names or ()
        self.shape, self.dtype, self.fill = (len(self._files), *first.shape), first.dtype, first.fill
        self.names = (next(name for name in ("z", "t", "file") if name not in within), *within)
        self.chunks = chunks_for(self.shape, (1, *first.unit), self.dtype.itemsize, self.names)
        # Each file may lie elsewhere on Earth.
        self.attributes = {k: v for k, v in first.attributes.items() if k == "_FillValue"}

    def _version_of(self, name: str) -> Version:
        return version_of(os.stat(f"{self.path}/{name}"))

    def _open(self, name: str) -> TiffImage:
        try:
            return _slice(f"{self.path}/{name}", self._version_of(name))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(f"{name}: {error}") from None

    def origin(self, layer: int) -> tuple[object, int]:
        names = self._files[layer * self.chunks[0] : (layer + 1) * self.chunks[0]]
        versions = {name: self._version_of(name) for name in names}
        ctimes = sum(version.ctime for version in versions.values()) % (1 << 64)
        return [(name, version.size, version.stamp) for name, version in versions.items()], ctimes

    @staticmethod
    def reads_folder(path: str) -> bool:
        return bool(slice_names(path))

    @staticmethod
    def consists_of(source: str, path: str) -> bool:
        return os.path.dirname(path) == source and path.lower().endswith(TiffImage.suffixes)

    def is_current(self) -> bool:
        first = self._open(self._files[0]) if slice_names(self.path) == self._files else None
        return bool(first and (first.shape, first.dtype) == (self.shape[1:], self.dtype) and self._alike(first))

    def _alike(self, image: TiffImage) -> bool:
        return repr(image.attributes.get("_FillValue")) == repr(self.attributes.get("_FillValue"))

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(box.shape, self.dtype)
        for plane, name in enumerate(self._files[box.start[0] : box.stop[0]]):
            image = self._open(name)
            if (image.shape, image.dtype) != (self.shape[1:], self.dtype):
                raise ValueError(
                    f"{name} is {format_shape(image.shape)} {image.dtype}, "
                    f"but {self._files[0]} is {format_shape(self.shape[1:])} {self.dtype}"
                )
            if not self._alike(image):
                raise ValueError(f"{name} and {self._files[0]} have different no-data values")
            try:
                values[plane] = image.read(Box(box.start[1:], box.stop[1:]))
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"{name}: {error}") from None
        return values
