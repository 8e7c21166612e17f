"""A Cloud-Optimized GeoTIFF. GDAL lays it out, from a plain TIFF that has the same bands and overviews."""

import errno
import json
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.errors import RefusedError
from tilewright.storage.export import cog_process
from tilewright.storage.export.file_format import Advance, FileFormat, tiff_writer, write_level
from tilewright.storage.export.georeference import Transform, find_crs, find_transform
from tilewright.storage.export.image import Image, Values, import_library, require_one_long_axis
from tilewright.storage.export.spool import Spool
from tilewright.storage.formats.tiff import TiffImage
from tilewright.storage.formats.virtual_zarr import VirtualZarr

_SUBSTITUTE_TYPES = {"bool": "uint8", "float16": "float32"}
_MAX_BANDS = 65535
_MAX_BLOCK_BYTES = 16 << 20  # A block holds every band, so with many its sides are shorter.
_MIN_BLOCK_SIDE = 16
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Cog(FileFormat):
    """A Cloud-Optimized GeoTIFF, with a band for each plane."""

    name: ClassVar[str] = "cog"
    title: ClassVar[str] = "Cloud-Optimized GeoTIFF"
    deflate_level: ClassVar[int] = 1  # GDAL compresses the tiles again.

    shape: tuple[int, ...]
    crs: str | None  # As WKT.
    transform: Transform | None
    band_names: list[str | None]
    colours: list[str] | None  # What each band shows, in GDAL's words.

    @classmethod
    def of(cls, image: Image, given_crs: str | None) -> "Cog":
        """The file for an image. `given_crs` is what --crs says."""
        import_library("tifffile")
        others = image.other_axes
        require_one_long_axis(image, others, "a GeoTIFF's bands")
        bands = math.prod(image.box.shape[axis] for axis in others)
        if bands > _MAX_BANDS:
            raise RefusedError(f"A GeoTIFF has up to {_MAX_BANDS:,} bands, not {bands:,}. Select some with --region.")
        names: list[str | None] = [None] * bands
        colours = image.attributes.get("COLOR_INTERPRETATION") or _colours_of_tiff(image)
        if others:
            axis = max(others, key=lambda axis: (image.box.shape[axis], axis == image.array.channel))
            names = [channel.get("label") for channel in image.channels(axis)]
            is_for_each_band = isinstance(colours, list) and len(colours) == image.array.shape[axis]
            colours = colours[image.box.slices()[axis]] if colours and is_for_each_band else None
        crs = find_crs(image, given_crs)
        transform = find_transform(image, crs)
        notes = []
        if crs is None:
            notes.append(f"{image.store} states no CRS, so the file has none. --crs gives it one.")
        elif not _is_expressible(crs):
            raise RefusedError(f"A GeoTIFF cannot state the CRS {crs.to_proj4()}. Reproject {image.store} first.")
        if transform is None:
            notes.append(f"{image.store} has no transform or coordinates, so the file has no place on Earth.")
        return cls(
            Values.of(image, _SUBSTITUTE_TYPES),
            tuple(others),
            tuple(notes),
            (bands, *image.plane_shape),
            None if crs is None else crs.to_wkt(version="WKT2_2019"),
            transform,
            names,
            [str(colour).lower() for colour in colours] if others and colours else None,
        )

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(("band", "y", "x"), self.shape, strict=True))

    @property
    def tile_side(self) -> int:
        side = super().tile_side
        while side > _MIN_BLOCK_SIDE and side * side * self.shape[0] * self.values.dtype.itemsize > _MAX_BLOCK_BYTES:
            side //= 2
        return side

    def write(self, spool: Spool, release: Callable[[], None], folder: str, advance: Advance) -> str:
        plain, path = os.path.join(folder, "plain.tif"), os.path.join(folder, "cog.tif")
        bands = (spool.planes,) if spool.planes > 1 else ()
        with tiff_writer(plain, spool, ome=False) as tiff:
            for level in range(len(spool.shapes)):
                options = {
                    "planarconfig": "separate" if bands else None,
                    "extratags": self.values.gdal_tags([] if level else self.band_names),
                }
                write_level(tiff, spool, level, bands, lambda count: advance(0), metadata=None, **options)
        release()
        task = {"plain": plain, "path": path, "block": self.tile_side}
        _run_gdal(task | {"crs": self.crs, "transform": self.transform, "colours": self.colours}, spool, advance)
        _require_whole(path, len(spool.shapes))
        return path


def _colours_of_tiff(image: Image) -> list[str] | None:
    """What each band shows, if the source is itself a TIFF. Refuses one whose values would lose their meaning."""
    store = image.store
    if not isinstance(store, VirtualZarr) or store.reader_class is not TiffImage or store.inner_path:
        return None
    rasterio = import_library("rasterio")
    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(store.file, driver="GTiff") as raster:
            has_mask_band = [rasterio.enums.MaskFlags.per_dataset] in raster.mask_flag_enums
            scalings = set(zip(raster.scales, raster.offsets, strict=True))
            colours = [colour.name for colour in raster.colorinterp]
    except rasterio.errors.RasterioIOError:  # Then it means nothing to GDAL that could be lost.
        return None
    if has_mask_band or len(scalings) > 1:
        lost = "a mask band" if has_mask_band else "a scale or offset for each band"
        raise RefusedError(f"{store} has {lost}, which would be lost. Convert it with `gdal_translate -of COG`.")
    return colours


def _is_expressible(crs: Any) -> bool:
    """Whether GeoTIFF's keys can state a CRS. GDAL would put any other in a file beside the TIFF."""
    rasterio = import_library("rasterio")
    with warnings.catch_warnings(action="ignore"), rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as file:
        file.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8", crs=crs).close()
        with file.open() as made:
            return bool(made.crs)


def _run_gdal(task: dict[str, object], spool: Spool, advance: Advance) -> None:
    """Has GDAL make the file. It does so in a process of its own, since its one long call cannot be interrupted."""
    path = str(task["path"])
    with open(f"{path}.json", "w") as file:
        json.dump(task, file)
    # With -P, the modules beside the program hide no library. In its own group it gets no Ctrl-C, which is ours.
    command = [sys.executable, "-P", cog_process.__file__, file.name]
    with open(f"{path}.log", "w+", errors="replace") as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)
        with process:
            shown = 0
            try:
                while process.returncode is None:
                    try:
                        process.wait(_POLL_SECONDS)
                    except subprocess.TimeoutExpired:
                        written = os.path.getsize(path) if os.path.exists(path) else 0
                        estimate = min(spool.tile_count * written // spool.size, spool.tile_count - 1)
                        advance(max(estimate - shown, 0))
                        shown = max(estimate, shown)
            finally:
                process.kill()
        if process.returncode:
            log.seek(0)
            cause = (log.read().strip().splitlines() or [f"it ended with status {process.returncode}"])[-1]
            raise OSError(errno.EIO, f"GDAL failed: {cause}")
    advance(spool.tile_count - shown)


def _require_whole(path: str, levels: int) -> None:
    """Fails unless a file has every block of every level. GDAL does not report each write that fails."""
    size = os.path.getsize(path)
    tifffile = import_library("tifffile")
    try:
        with tifffile.TiffFile(path) as tiff:
            is_whole = len(tiff.pages) == levels and all(
                offset and count and offset + count <= size
                for page in tiff.pages
                for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)
            )
    except ValueError:
        is_whole = False
    if not is_whole:
        raise OSError(errno.EIO, "GDAL left the file incomplete")
