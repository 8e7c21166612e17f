"""A Cloud-Optimized GeoTIFF. GDAL lays it out, from a plain TIFF that has the same bands and overviews."""

import errno
import json
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import is_number
from tilewright.storage.conventions.grids.stated_grid import Transform
from tilewright.storage.conventions.raster_attributes import (
    BAND_METADATA,
    COLOURS,
    CONTROL_POINTS,
    METADATA,
    PALETTE,
    RPCS,
)
from tilewright.storage.export import cog_process
from tilewright.storage.export.file_format import Advance, FileFormat, tiff_writer, write_level
from tilewright.storage.export.georeference import file_crs, find_control, find_transform
from tilewright.storage.export.image import Image, Values, import_library, printable, require_one_long_axis
from tilewright.storage.export.mask import Mask
from tilewright.storage.export.spool import Spool

log = logging.getLogger(__name__)

_SUBSTITUTE_TYPES = {"bool": "uint8", "float16": "float32"}
_MAX_BANDS = 65535
_MAX_BLOCK_BYTES = 16 << 20  # A block holds every band, so with many its sides are shorter.
_MIN_BLOCK_SIDE = 16
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Cog(FileFormat):
    """A Cloud-Optimized GeoTIFF, with a band for each plane.

    It takes back the attributes that `formats/geotiff/attributes.py` lists. The bands' names come from the coordinate
    along them, or from a list in `long_name`. A source with no CRS gives a file with none, and a warning.
    """

    name: ClassVar[str] = "cog"
    title: ClassVar[str] = "Cloud-Optimized GeoTIFF"
    deflate_level: ClassVar[int] = 1  # GDAL compresses the tiles again.

    shape: tuple[int, ...]
    crs: str | None  # As WKT.
    transform: Transform | None
    band_names: list[str | None]
    colours: list[str] | None  # What each band shows, in GDAL's words.
    palette: list[str] | None
    mask: Mask | None
    extras: Document  # What else GDAL is to set: control points, RPCs, metadata, and what differs by band.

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
        colours, band_metadata = None, image.attributes.get(BAND_METADATA)
        extras = find_control(image) | {"is_point": image.attributes.get("AREA_OR_POINT") == "Point"}
        if bands == 1 and isinstance(name := image.attributes.get("long_name"), str):
            names = [printable(name)]
        if others:
            axis = max(others, key=lambda axis: (image.box.shape[axis], axis == image.array.channel))
            names = [channel.get("label") for channel in image.channels(axis)]
            colours, band_metadata = image.for_each(COLOURS, axis), image.for_each(BAND_METADATA, axis)
            extras |= _band_scaling(image, axis)
        if not (isinstance(band_metadata, list) and len(band_metadata) == bands):
            band_metadata = []
        extras["metadata"] = [_items(each) for each in (image.attributes.get(METADATA), *band_metadata)]
        crs = file_crs(image, given_crs)
        transform = find_transform(image, crs)
        notes = []
        has_control = CONTROL_POINTS in extras or RPCS in extras
        if crs is None and not has_control:
            notes.append(f"{image.store} states no CRS, so the file has none. --crs gives it one.")
        elif crs is not None and not _is_expressible(crs):
            raise RefusedError(f"A GeoTIFF cannot state the CRS {crs.to_proj4()}. Reproject {image.store} first.")
        if transform is None and not has_control:
            notes.append(f"{image.store} has no transform or coordinates, so the file has no place on Earth.")
        values = Values.of(image, _SUBSTITUTE_TYPES)
        colours = [str(colour).lower() for colour in colours] if colours else None
        mask = Mask.of(image, values, colours)
        return cls(
            values,
            tuple(others),
            tuple(notes),
            (bands, *image.plane_shape),
            None if crs is None else crs.to_wkt(version="WKT2_2019"),
            transform,
            names,
            colours,
            _palette(image, mask.dtype if mask else values.dtype) if bands == 1 else None,
            mask,
            extras,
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

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.mask.dtype if self.mask else self.values.dtype

    def write(self, spool: Spool, release: Callable[[], None], folder: str, advance: Advance) -> str:
        plain, path = os.path.join(folder, "plain.tif"), os.path.join(folder, "cog.tif")
        values, mask = self.values, None
        with tempfile.TemporaryFile(dir=folder) as bands_file, tempfile.TemporaryFile(dir=folder) as mask_file:
            if self.mask:
                shape, side = spool.shapes[0], self.tile_side
                narrow = Spool(bands_file, spool.planes, shape, self.mask.dtype, side, self.deflate_level)
                valid = Spool(mask_file, 1, shape, np.dtype(bool), side, self.deflate_level)
                if self.mask.narrow(spool, narrow, valid, lambda: advance(0)):
                    release()
                    spool, mask = narrow, None if self.mask.in_alpha else valid
                    values = replace(values, nodata=None)
                else:
                    log.warning(f"A mask and {self.dtype} cannot hold these values, so the file is {values.dtype}.")
            self._write_plain(plain, spool, mask, values, advance)
        release()
        task = {"plain": plain, "path": path, "block": self.tile_side, "crs": self.crs, "transform": self.transform}
        task |= {"colours": self.colours, "palette": self.palette if spool.dtype == self.dtype else None}
        _run_gdal(task | self.extras, spool, advance)
        _require_whole(path, len(spool.shapes) * (2 if mask else 1))
        return path

    def _write_plain(self, path: str, spool: Spool, mask: Spool | None, values: Values, advance: Advance) -> None:
        bands = (spool.planes,) if spool.planes > 1 else ()
        with tiff_writer(path, spool, ome=False, more_bytes=mask.size if mask else 0) as tiff:
            for level in range(len(spool.shapes)):
                options = {
                    "planarconfig": "separate" if bands else None,
                    "extratags": values.gdal_tags([] if level else self.band_names),
                }
                write_level(tiff, spool, level, bands, lambda count: advance(0), metadata=None, **options)
                if mask:
                    _write_mask(tiff, mask, level, advance)


def _palette(image: Image, dtype: np.dtype[Any]) -> list[str] | None:
    """The colour of each value, if the image has a palette and a TIFF of this type can hold it."""
    palette = image.attributes.get(PALETTE)
    if not isinstance(palette, list) or dtype.name not in ("uint8", "uint16") or len(palette) > 256**dtype.itemsize:
        return None
    return palette if all(re.fullmatch("[0-9a-f]{8}", str(colour)) for colour in palette) else None


def _band_scaling(image: Image, axis: int) -> Document:
    """The units, scales and offsets of the bands that are exported, as far as the array lists one for each."""
    scaling: Document = {}
    if units := image.for_each("band_units", axis) or image.for_each("units", axis):  # The second is rioxarray's.
        scaling["units"] = [printable(unit or "") for unit in units]
    for name in ("scales", "offsets"):
        numbers = image.for_each(name, axis)
        if numbers and all(map(is_number, numbers)) and not (image.array.packing and image.array.packing.is_scaled):
            scaling[name] = numbers
    return scaling


def _items(metadata: object) -> dict[str, str]:
    """The free-form metadata of a file or a band, from its attribute."""
    return {str(key): str(value) for key, value in metadata.items()} if isinstance(metadata, dict) else {}


def _write_mask(tiff: Any, mask: Spool, level: int, advance: Advance) -> None:
    """Adds one level of a mask to a TIFF, with a bit for each pixel."""

    def tiles() -> Iterator[bytes]:
        for index in Box.whole(mask.grid(level)[1:]).indices():
            advance(0)
            yield zlib.compress(np.packbits(mask.read(level, 0, Box.single(index).scaled(mask.tile))).tobytes(), 1)

    options = {"compression": "adobe_deflate", "photometric": "mask", "subfiletype": 5 if level else 4}
    tiff.write(tiles(), shape=mask.shapes[level], dtype=bool, tile=mask.tile, metadata=None, **options)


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
    with open(f"{path}.log", "w+", errors="replace") as output:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0)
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
            output.seek(0)
            cause = (output.read().strip().splitlines() or [f"it ended with status {process.returncode}"])[-1]
            raise OSError(errno.EIO, f"GDAL failed: {cause}")
    advance(spool.tile_count - shown)


def _require_whole(path: str, pages: int) -> None:
    """Fails unless a file has every block of so many pages. GDAL does not report each write that fails."""
    size = os.path.getsize(path)
    tifffile = import_library("tifffile")
    try:
        with tifffile.TiffFile(path) as tiff:
            is_whole = len(tiff.pages) == pages and all(
                offset and count and offset + count <= size
                for page in tiff.pages
                for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)
            )
    except ValueError:
        is_whole = False
    if not is_whole:
        raise OSError(errno.EIO, "GDAL left the file incomplete")
