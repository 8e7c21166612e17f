"""The reader and the store of the TIFF slices that a pattern matches."""

import os

from tilewright.core.errors import RefusedError
from tilewright.storage.formats.geotiff.slices import slices_described_by
from tilewright.storage.formats.reading import Reading
from tilewright.storage.formats.slices.grid import SliceGrid
from tilewright.storage.formats.slices.pattern import SlicePattern, split_pattern
from tilewright.storage.formats.slices.reader import TiffStack, beside_channels
from tilewright.storage.formats.tiff.reader import TiffImage
from tilewright.storage.formats.virtual_zarr import VirtualZarr


class TiffPattern(TiffStack):
    """The TIFF files that a pattern matches, stacked along the axes that it names."""

    def __init__(self, path: str, inner_path: str = "") -> None:
        """`path` is the folder in which the pattern begins, and `inner_path` the pattern."""
        self._pattern = SlicePattern(path, inner_path)
        super().__init__(path)

    def _list_files(self) -> list[str]:
        return self._pattern.files()

    def _arrange(self, files: list[str]) -> SliceGrid:
        return self._pattern.grid(files)

    def _axis_names(self, stacked: tuple[str, ...], within: tuple[str, ...]) -> tuple[str, ...]:
        within = beside_channels(stacked, within)
        if taken := [name for name in stacked if name in within]:
            raise RefusedError(
                f"{self._pattern} names the axis {taken[0]}, but each of its files has the axes {', '.join(within)}. "
                "Give it another name."
            )
        return *stacked, *within


class StoredTiffPattern(TiffPattern):
    """The files of a pattern, whose GeoTIFFs have no mask or scale applied."""

    reading = Reading(stored_values=True)


class PatternStore(VirtualZarr):
    """The store of a pattern. Only the matching files belong to it, so an output may lie beside them."""

    def contains_path(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.root}/") or self.is_backed_by(path)

    def is_backed_by(self, path: str) -> bool:
        return any(
            map(
                SlicePattern(self.file, self.inner_path).matches, [path, *slices_described_by(path, TiffImage.suffixes)]
            )
        )


def open_pattern(path: str, reading: Reading) -> VirtualZarr | None:
    """The store of the pattern at an absolute path, or None if that is no pattern."""
    folder, pattern = split_pattern(path)
    if not pattern:
        return None
    if not os.path.isdir(folder):
        raise RefusedError(f"Nothing matches {path}, since there is no folder {folder}. Check the path.")
    return PatternStore.from_file(StoredTiffPattern if reading.stored_values else TiffPattern, folder, pattern)
