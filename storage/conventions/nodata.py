"""The value that marks missing data, as xarray and GDAL read it."""

import base64
import contextlib
import math
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.storage.arrays.metadata import Metadata

FILL_VALUE_ATTRIBUTE = "_FillValue"
NODATA_ATTRIBUTES = (FILL_VALUE_ATTRIBUTE, "missing_value", "nodata")  # Any of them may state the no-data value.


def masked_value(metadata: Metadata) -> float | None:
    """The value that xarray and GDAL read as missing. In Zarr 2 with named axes, that is the fill value itself."""
    layout = metadata.layout
    is_real = layout.dtype.kind in "iuf"
    value = metadata.attributes.get(FILL_VALUE_ATTRIBUTE)
    if is_real and layout.zarr_format == 2 and metadata.names is not None and layout.fill is not None:
        value = layout.fill_value.item()
    elif is_real and value is None and "_CRS" in metadata.attributes and layout.fill_value:
        value = layout.fill_value.item()  # GDAL's Zarr 3, which has 0 if there is none.
    elif isinstance(value, str):  # In Zarr 3, xarray stores a float as base64.
        with contextlib.suppress(ValueError, struct.error):
            (value,) = struct.unpack("<d", base64.b64decode(value, validate=True))
    return value if isinstance(value, int | float) else None


def nodata_of(metadata: Metadata) -> float | None:
    """An array's no-data value, or None if it states none that its type can represent.

    It is the first of: the masked value, the attributes `missing_value` and `nodata`, and a fill value of NaN.
    """
    nodata_attribute = metadata.attributes.get("nodata")
    if isinstance(nodata_attribute, str) and nodata_attribute in ("NaN", "Infinity", "-Infinity"):
        nodata_attribute = float(nodata_attribute)
    candidates = [masked_value(metadata), metadata.attributes.get("missing_value"), nodata_attribute]
    fill = metadata.layout.fill_value
    if fill != fill:  # It is NaN.
        candidates.append(math.nan)
    for value in candidates:
        if isinstance(value, int | float) and can_represent(metadata.layout.dtype, value):
            return value
    return None


def with_nodata(metadata: Metadata, value: float | None) -> Metadata:
    """The metadata as if the array had stated this no-data value, in place of its own."""
    layout = metadata.layout
    if layout.zarr_format == 2 and metadata.names is not None:
        layout = replace(layout, fill=None if value is None else np.array(value, layout.dtype).tobytes())
    attributes = {key: item for key, item in metadata.attributes.items() if key not in NODATA_ATTRIBUTES}
    if value is not None:
        attributes[FILL_VALUE_ATTRIBUTE] = value
    return Metadata(layout, metadata.names, attributes)


def can_represent(dtype: np.dtype[Any], value: float) -> bool:
    """Whether an integer type has exactly this value, or a floating-point type something near it."""
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0
