"""The base class of the formats that an array can be exported in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilewright.storage.export.image import Values, import_library
from tilewright.storage.export.spool import TILE_SIDE, Spool

# Counts so many more tiles as written. It is called often, with 0 too, and raises if the export is to stop.
Advance = Callable[[int], None]

_MAX_CLASSIC_BYTES = (1 << 32) - (64 << 20)  # A larger file must be a BigTIFF. The margin is for metadata.
_DIRECTORY_BYTES = 1024  # More than the tags of one plane take.


@dataclass(frozen=True)
class FileFormat(ABC):
    """All that a file of one format will say about an image. Two are equal if they would say the same."""

    name: ClassVar[str]  # As --format has it.
    title: ClassVar[str]
    deflate_level: ClassVar[int]  # For the spool's tiles.

    values: Values
    plane_order: tuple[int, ...]  # The array's axes other than rows and columns, the slowest first.
    notes: tuple[str, ...]  # What the user should know, such as what the file cannot keep.

    @property
    @abstractmethod
    def axes(self) -> dict[str, int]:
        """The length of each of the file's axes, by name."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that the file is meant to have."""
        return self.values.dtype

    @property
    def tile_side(self) -> int:
        """The side of the file's tiles."""
        return TILE_SIDE

    @abstractmethod
    def write(self, spool: Spool, release: Callable[[], None], folder: str, advance: Advance) -> str:
        """Makes the file in a scratch folder, and returns its path. `release` frees the spool's disk space."""


def tiff_writer(path: str, spool: Spool, *, ome: bool, more_bytes: int = 0) -> Any:
    """A tifffile writer for a new file that has room for a spool's tiles, and `more_bytes`."""
    size = more_bytes + spool.size + 16 * spool.tile_count + _DIRECTORY_BYTES * spool.planes * len(spool.shapes)
    return import_library("tifffile").TiffWriter(path, bigtiff=size > _MAX_CLASSIC_BYTES, ome=ome)


def write_level(tiff: Any, spool: Spool, level: int, planes: tuple[int, ...], advance: Advance, **options: Any) -> None:
    """Copies one level's tiles into a TIFF as they are. `planes` are the lengths of the axes before the rows."""

    def tiles() -> Iterator[bytes]:
        for data in spool.compressed_tiles(level):
            advance(1)
            yield data

    tiff.write(
        tiles(),
        shape=(*planes, *spool.shapes[level]),
        dtype=spool.dtype,
        tile=spool.tile,
        compression="adobe_deflate",
        photometric="minisblack",
        subfiletype=1 if level else 0,
        software="Tilewright",
        **options,
    )
