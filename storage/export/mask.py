"""Gives a raster that was widened for its missing pixels its own type back, with a mask band or alpha.

Pixels under the mask are 0. If that would lose anything, the file keeps the wide type and a no-data value, as an
OME-TIFF does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box
from tilewright.storage.conventions.raster_attributes import MASK
from tilewright.storage.export.image import Image, Values
from tilewright.storage.export.spool import Spool

_FILE_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64")
_ALPHA_TYPES = ("uint8", "uint16")  # GDAL takes no other alpha band for a mask.
_ALPHA_BAND_COUNTS = (2, 4)


@dataclass(frozen=True)
class Mask:
    """The way that a GeoTIFF marks missing pixels without a no-data value."""

    dtype: np.dtype[Any]  # The file's type.
    nodata: float  # What marks them in the array.
    in_alpha: bool  # Whether the last band is the mask. If not, the file gets a mask band.

    @classmethod
    def of(cls, image: Image, values: Values, colours: list[str] | None) -> "Mask | None":
        """The mask that an image's source had, if it says so. `colours` are those of the bands that are exported."""
        stated = image.attributes.get(MASK)
        if not isinstance(stated, dict) or stated.get("dtype") not in _FILE_TYPES or values.nodata is None:
            return None
        has_alpha = colours is not None and len(colours) in _ALPHA_BAND_COUNTS and colours[-1] == "alpha"
        in_alpha = has_alpha and stated.get("kind") == "alpha" and stated["dtype"] in _ALPHA_TYPES
        return cls(np.dtype(stated["dtype"]), values.nodata, in_alpha)

    def narrow(self, wide: Spool, bands: Spool, mask: Spool, check_interrupt: Callable[[], None]) -> bool:
        """Fills the spools of the bands and of the mask from that of the array's values.

        Returns False if that would lose anything: a value is beyond the type, or bands are missing in different places.
        """
        for level, shape in enumerate(wide.shapes):
            for index in Box.whole(wide.grid(level)[1:]).indices():
                check_interrupt()
                box = Box.single(index).scaled(wide.tile).clipped(shape)
                tile = self._narrow_tile(np.stack([wide.read(level, plane, box) for plane in range(wide.planes)]))
                if tile is None:
                    return False
                narrow, is_valid = tile
                for plane, values in enumerate(narrow):
                    bands.put(level, (plane, *index), values)
                if not self.in_alpha:
                    mask.put(level, (0, *index), is_valid)
        return True

    def _narrow_tile(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]] | None:
        """A tile of every band in the file's type, and which of its pixels are valid."""
        is_missing = (values == self.nodata) | (values != values)
        masked = is_missing[:-1] if self.in_alpha else is_missing
        if (masked != masked[0]).any() or (is_missing[-1] & ~masked[0]).any():
            return None
        is_valid = ~masked[0]
        values = np.where(is_valid, values, 0)
        with np.errstate(all="ignore"):
            narrow = values.astype(self.dtype)
        if not np.array_equal(narrow, values):
            return None
        if self.in_alpha:  # A filter may have made a valid pixel transparent, which would read as missing.
            narrow[-1] = np.maximum(narrow[-1], is_valid)
        return narrow, is_valid
