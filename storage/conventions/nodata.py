"""The value that marks missing data, as xarray and GDAL read it."""

import base64
import contextlib
import math
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.storage.arrays.metadata import Metadata

FILL_VALUE = "_FillValue"


def masked_value(metadata: Metadata) -> float | None:
    """The value that xarray and GDAL read as missing. In Zarr 2 that is the fill value itself."""
    layout, value = metadata.layout, metadata.attributes.get(FILL_VALUE)
    if (
        layout.zarr_format == 2
        and metadata.names is not None
        and layout.fill is not None
        and layout.dtype.kind in "iuf"
    ):
        value = layout.fill_value.item()
    elif value is None and "_CRS" in metadata.attributes and layout.fill_value and layout.dtype.kind in "iuf":
        value = layout.fill_value.item()  # GDAL's Zarr 3, which has 0 if there is none.
    elif isinstance(value, str):  # In Zarr 3, xarray stores a float as base64.
        with contextlib.suppress(ValueError, struct.error):
            (value,) = struct.unpack("<d", base64.b64decode(value, validate=True))
    return value if isinstance(value, int | float) else None


def nodata_of(metadata: Metadata) -> float | None:
    attributes, fill = metadata.attributes, metadata.layout.fill_value
    named = attributes.get("nodata")
    named = float(named) if isinstance(named, str) and named in ("NaN", "Infinity", "-Infinity") else named
    candidates = masked_value(metadata), attributes.get("missing_value"), named
    stated = (value for value in (*candidates, math.nan if fill != fill else None) if isinstance(value, int | float))
    return next((value for value in stated if holds(metadata.layout.dtype, value)), None)


def with_nodata(metadata: Metadata, value: float | None) -> Metadata:
    """As if the array had stated this no-data value, in place of its own."""
    layout, stated = metadata.layout, {} if value is None else {FILL_VALUE: value}
    if layout.zarr_format == 2 and metadata.names is not None:
        layout = replace(layout, fill=None if value is None else np.array(value, layout.dtype).tobytes())
    kept = {
        key: each for key, each in metadata.attributes.items() if key not in (FILL_VALUE, "missing_value", "nodata")
    }
    return Metadata(layout, metadata.names, kept | stated)


def holds(dtype: np.dtype[Any], value: float) -> bool:
    """Whether a real type has this value, or for a floating one something near it."""
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0
