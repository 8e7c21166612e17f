"""The reader of GeoTIFFs, and of other TIFFs that have something which only GDAL understands.

`files.py` finds the sidecars, and `pages.py` checks that the files are whole. `bands.py` says
which values the array has, and `attributes.py` which attributes. `remote.py` reads a file at a URL.
"""

import functools
import os
from collections.abc import Hashable
from typing import Any, ClassVar

from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import ArrayFile, FileStamps, choose_chunks
from tilewright.storage.formats.geotiff.attributes import metadata_attributes, page_fill, raster_attributes
from tilewright.storage.formats.geotiff.bands import Bands
from tilewright.storage.formats.geotiff.files import LocalFiles, RasterFiles, is_sidecar
from tilewright.storage.formats.geotiff.gdal_access import open_raster, raising_logged_damage
from tilewright.storage.formats.geotiff.pages import VALUE_TAGS, index_blocks, is_for_gdal, is_one_raster, open_pages
from tilewright.storage.formats.reading import Reading


class GeoTiff(ArrayFile):
    """A raster as GDAL reads it, with the axes `band`, `y` and `x`. One with a single band has just the last two."""

    stored_values: ClassVar[bool] = False

    def __init__(self, path: str, inner_path: str = "", files: RasterFiles | None = None) -> None:
        """`files` is given for a raster that is not a local file."""
        self.path = path
        self.files = files = files or LocalFiles(path)
        if inner_path not in ("", "0"):
            raise RefusedError(f"{path} has one image, so there is no {inner_path} in it. Give {path} itself.")
        self._blocks = index_blocks(files, files.name)
        files.require_sound_sidecars()
        with files.for_gdal() as gdal_path, open_raster(gdal_path, path) as raster:
            _require_usable_mask(files, raster)
            self._bands = Bands.of(raster, stored_values=self.stored_values)
            self.attributes = raster_attributes(raster, self._bands) | metadata_attributes(raster)
            shape, block = (raster.count, *raster.shape), raster.block_shapes[0]
        image = self._blocks[0]
        if image.is_compressed:  # GDAL shows a long strip as rows, but must decode it from its start.
            block = image.shape
        rank = 3 if shape[0] > 1 else 2
        self.shape, self.names = shape[-rank:], ("band", "y", "x")[-rank:]
        self.read_unit = (shape[0] if image.has_every_band else 1, *block)[-rank:]
        self.dtype = self._bands.dtype
        self.fill = self._bands.nodata or 0
        self.chunks = choose_chunks(self.shape, self.read_unit, self.dtype.itemsize, self.names)

    def read(self, box: Box) -> NDArray[Any]:
        bands = box.slices()[0] if len(self.shape) == 3 else slice(0, 1)
        window = Box(box.start[-2:], box.stop[-2:])
        blocks = self._blocks if self._bands.applies_mask else self._blocks[:1]
        extents = [extent for each in blocks for extent in each.extents(bands, window)]
        # Each read opens the file, which is quick without the georeferencing in its tags.
        with (
            self.files.for_gdal(extents) as gdal_path,
            open_raster(gdal_path, self.path, GEOREF_SOURCES="PAM") as raster,
            raising_logged_damage(),
        ):
            return self._bands.read(raster, bands, window, self.path).reshape(box.shape)

    def file_stamps(self, layer: int) -> FileStamps:
        own, *sidecars = versions = self.files.versions.values()
        stamps = (own.size, own.stamp, *((sidecar.size, sidecar.stamp) for sidecar in sidecars))
        return FileStamps(stamps, sum(version.ctime for version in versions) % (1 << 64))

    @staticmethod
    def state_of(path: str) -> Hashable:
        return tuple(LocalFiles(path).versions.items())

    @staticmethod
    def is_backed_by(source: str, path: str) -> bool:
        return path == source or is_sidecar(source, path)


class StoredGeoTiff(GeoTiff):
    """A raster's numbers as they are stored, with no mask or scale applied."""

    stored_values = True


def geotiff_class(reading: Reading) -> type[GeoTiff]:
    """The class that reads a raster in this way."""
    return StoredGeoTiff if reading.stored_values else GeoTiff


def geotiff_reader(path: str, reading: Reading) -> type[GeoTiff] | None:
    """The class that reads a local TIFF through GDAL, or None if the file is left to tifffile.

    GDAL reads a file of one image that has GeoTIFF's or GDAL's tags, a mask, or a sidecar that tells it something. An
    OME or ImageJ image needs a place on Earth, a mask or such a sidecar. Other TIFFs take just their no-data value,
    scale, units and place from GDAL.
    """
    if reading.format_1 or not _is_raster(path, GeoTiff.state_of(path), reading.stored_values):
        return None
    return geotiff_class(reading)


@functools.lru_cache(512)
def _is_raster(path: str, state: Hashable, stored_values: bool) -> bool:
    """Whether a TIFF is one raster for GDAL. `state` is only part of the cache's key."""
    files = LocalFiles(path)
    try:
        with open_pages(files, files.name) as file:
            has_sidecars = has_telling_sidecars(files)
            if not (has_sidecars or is_for_gdal(file)):
                return False
            if is_one_raster(file, has_sidecars=has_sidecars):
                return True
            if not stored_values:
                _require_plain_images(file, files)
            return False
    except (RefusedError, OSError, MemoryError):
        raise
    except Exception:  # The file is damaged. Its reader will say how.
        return bool(files.sidecars)


def has_telling_sidecars(files: RasterFiles) -> bool:
    """Whether GDAL learns anything from a TIFF's sidecars. They may hold just statistics, or be unrelated."""
    if not files.sidecars or files.mask_name:
        return bool(files.mask_name)
    files.require_sound_sidecars()

    def describe(**options: str) -> str:
        with files.for_gdal() as gdal_path, open_raster(gdal_path, files.path, **options) as raster:
            return repr(raster_attributes(raster, Bands.of(raster)))

    return describe() != describe(GEOREF_SOURCES="INTERNAL")


def _require_plain_images(file: Any, files: LocalFiles) -> None:
    """Refuses a TIFF that tifffile is to read, if one no-data value and scale cannot say what GDAL sees in an image."""
    pages = [page.aspage() for page in file.pages]
    distinct = {
        (page.shape, *map(page.tags.valueof, VALUE_TAGS)): page
        for page in pages
        if not (page.is_reduced or page.is_mask) and any(tag in page.tags for tag in VALUE_TAGS)
    }
    meanings: dict[object, str] = {}  # By the shape of the page, since those of one shape make one image.
    is_plain = not any(page.is_mask for page in pages)
    with files.for_gdal() as path:
        with open_raster(path, path) as raster, open_raster(path, path, GEOREF_SOURCES="INTERNAL") as bare:
            is_plain &= repr(Bands.of(raster)) == repr(Bands.of(bare))  # Or a sidecar changes the values' meaning.
        for page in (pages[0], *distinct.values()):
            with open_raster(f"GTIFF_DIR:off:{page.offset}:{path}", path, GEOREF_SOURCES="INTERNAL") as raster:
                bands = Bands.of(raster)
            is_same = meanings.setdefault(page.shape, repr(bands)) == repr(bands)
            has_wrong_gaps = not all(page.databytecounts) and repr(page_fill(page)) != repr(bands.nodata or 0)
            is_plain &= is_same and not has_wrong_gaps and not (bands.mask_kind or bands.applies_scales)
    if not is_plain:
        name = os.path.basename(path)
        raise RefusedError(
            f"{path} is not a single raster, and has masks, scales or no-data values that are read only from one. "
            f"Take a page out with `gdal_translate GTIFF_DIR:1:{name} page.tif`, or add --stored-values."
        )


def _require_usable_mask(files: RasterFiles, raster: Any) -> None:
    """Refuses a `.msk` file that GDAL would pass over, or read in part."""
    if name := files.mask_name:
        try:
            index_blocks(files, name)
            with (
                files.for_gdal() as gdal_path,
                open_raster(f"{os.path.dirname(gdal_path)}/{name}", files.path_of(name)) as mask,
            ):
                if mask.shape != raster.shape:
                    raise ValueError(f"it is {format_shape(mask.shape)}, not {format_shape(raster.shape)}")
        except (RefusedError, OSError, MemoryError):
            raise
        except Exception as error:  # tifffile raises many kinds.
            raise files.damaged_sidecar(name, error) from None
