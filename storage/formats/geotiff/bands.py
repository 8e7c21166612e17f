"""How a raster's bands are presented, so that one array with one no-data value and one scale says what GDAL does.

As in GDAL, a mask band or `.msk` file outranks a no-data value, and that outranks alpha. Alpha stays a band, and the
others are missing where it is 0. `NODATA_VALUES` counts as a mask. Floats so near the no-data value that GDAL masks
them become that value.
"""

import importlib
import math
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE, can_represent
from tilewright.storage.conventions.raster_attributes import MASK

_MAX_EXACT = 1 << 53  # float64 has every integer up to this.


@dataclass(frozen=True)
class Bands:
    """The type and no-data value of the array that stands for a raster, and how stored values become its own."""

    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    nodata: float | None
    scales: tuple[float, ...]  # Of each band.
    offsets: tuple[float, ...]
    applies_mask: bool = False  # What GDAL masks is set to `nodata`.
    applies_scales: bool = False
    mask_kind: Literal["band", "alpha"] | None = None

    @classmethod
    def of(cls, raster: Any, *, stored_values: bool = False) -> "Bands":
        """The presentation of a rasterio dataset. With `stored_values`, no number is changed."""
        stored = np.dtype("complex64" if raster.dtypes[0] == "complex_int16" else raster.dtypes[0])
        scaling = tuple(raster.scales), tuple(raster.offsets)
        flags = [{flag.name for flag in band} for band in raster.mask_flag_enums]
        values = [
            value if band == {"nodata"} else None for value, band in zip(_nodata_values(raster), flags, strict=True)
        ]
        nodata_differs = len(set(map(repr, values))) > 1  # As text, so that NaN equals NaN.
        nodata = values[0]
        if nodata_differs or nodata is None or not can_represent(stored, nodata):
            nodata = None
        elif stored.kind != "f":
            nodata = int(nodata)
        if stored_values:
            return cls(stored, stored, nodata, *scaling)

        is_masked = any(band != {"all_valid"} for band in flags)
        if nodata_differs or len(set(zip(*scaling, strict=True))) > 1:
            is_scaled = set(zip(*scaling, strict=True)) != {(1, 0)}
            dtype = np.result_type(stored, np.float64 if is_scaled else np.float32)
            return cls(stored, dtype, math.nan, *scaling, applies_mask=is_masked, applies_scales=True)
        if nodata is not None or not is_masked:
            # GDAL also masks the floats that are very near the no-data value.
            has_neighbours = stored.kind == "f" and nodata is not None and nodata != 0 and math.isfinite(nodata)
            return cls(stored, stored, nodata, *scaling, applies_mask=has_neighbours)
        dtype = stored
        if stored.kind in "iu":
            dtype = np.dtype(f"i{2 * stored.itemsize}" if stored.itemsize < 8 else "f8")
        nodata = int(np.iinfo(dtype).min) if dtype.kind == "i" else math.nan
        return cls(
            stored, dtype, nodata, *scaling, applies_mask=True, mask_kind="alpha" if "alpha" in flags[0] else "band"
        )

    @property
    def attributes(self) -> Document:
        """The attributes that say what the array's values stand for."""
        attributes: Document = {}
        if self.nodata is not None and self.dtype.kind != "c":
            attributes[FILL_VALUE_ATTRIBUTE] = self.nodata
        if self.mask_kind:
            attributes[MASK] = {"kind": self.mask_kind, "dtype": self.stored.name}
        if self.applies_scales:
            return attributes
        if len(set(zip(self.scales, self.offsets, strict=True))) > 1:
            return attributes | {"scales": list(self.scales), "offsets": list(self.offsets)}
        if (self.scales[0], self.offsets[0]) != (1, 0):
            attributes |= {"scale_factor": self.scales[0], "add_offset": self.offsets[0]}
        return attributes

    def read(self, raster: Any, bands: slice, window: Box, source: str) -> NDArray[Any]:
        """The array's values for some bands, within a box of rows and columns."""
        indexes = list(range(bands.start + 1, bands.stop + 1))
        ranges = tuple(zip(window.start, window.stop, strict=True))
        stored = raster.read(indexes, window=ranges)
        values: NDArray[Any] = stored.astype(self.dtype, copy=False)
        if self.applies_scales:
            with np.errstate(all="ignore"):
                values *= np.array(self.scales[bands])[:, None, None]
                values += np.array(self.offsets[bands])[:, None, None]
        if self.applies_mask:
            is_missing = raster.read_masks(indexes, window=ranges) == 0
            if self.mask_kind and self.stored.kind in "iu" and self.dtype.kind == "f":
                _require_exact(stored[~is_missing], source)
            values[is_missing] = self.nodata
        return values


def _nodata_values(raster: Any) -> list[float | None]:
    """The no-data value of each band."""
    if raster.dtypes[0] not in ("int64", "uint64"):
        return list(raster.nodatavals)
    # rasterio passes it through a float, but GDAL's own description of the file has every digit.
    with importlib.import_module("rasterio").MemoryFile(ext="vrt") as file:
        importlib.import_module("rasterio.shutil").copy(raster, file.name, driver="VRT")
        root = ElementTree.fromstring(file.read().decode(errors="replace"))
    texts = [band.findtext("NoDataValue") for band in root.findall("VRTRasterBand")]
    return [None if text is None else int(text) for text in texts]


def _require_exact(values: NDArray[Any], source: str) -> None:
    if values.size and max(int(values.max()), -int(values.min())) > _MAX_EXACT:
        raise RefusedError(
            f"{source} has a mask, and integers too large for float64, the only type that has room for both. "
            "Give it a no-data value instead, or add --stored-values to leave the mask out."
        )
