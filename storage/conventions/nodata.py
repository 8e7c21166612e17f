"""The values that mark missing data, as xarray and GDAL read them.

NaT is missing too, in the dates and durations that xarray stores as int64. --nodata takes a stored number in any
spelling that GDAL takes, such as -3.40282e+38 for the least float32, or 1.#QNAN.

Only steps that leave the values as they are, such as `copy` and `select`, keep several no-data values.
"""

import contextlib
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.base64_float import decode_base64_float
from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.conventions.packing import count_dtype

FILL_VALUE_ATTRIBUTE = "_FillValue"
NODATA_ATTRIBUTES = (FILL_VALUE_ATTRIBUTE, "missing_value", "nodata")  # Any of them may state the no-data value.
_PRINTED_PRECISION = 5e-6  # C prints six digits by default.


def masked_value(metadata: Metadata) -> float | None:
    """The value that xarray and GDAL read as missing. In Zarr 2 with named axes, that is the fill value itself."""
    layout = metadata.layout
    is_real = layout.dtype.kind in "iuf"
    value = metadata.attributes.get(FILL_VALUE_ATTRIBUTE)
    if is_real and layout.zarr_format == 2 and metadata.names is not None and layout.fill is not None:
        value = layout.fill_value.item()
    elif is_real and value is None and "_CRS" in metadata.attributes and layout.fill_value:
        value = layout.fill_value.item()  # GDAL's Zarr 3, which has 0 if there is none.
    return _attribute_number(value)


def _attribute_number(value: Any) -> float | None:
    """The number that an attribute states, if it does. In Zarr 3, xarray stores a float as base64."""
    if isinstance(value, str):
        return decode_base64_float(value)
    return value if isinstance(value, int | float) else None


def nodata_values(metadata: Metadata) -> tuple[float, ...]:
    """Every stored value that marks missing data in an array, as far as its type can represent them.

    They are the masked value and each `missing_value`. Without those, it is the attribute `nodata` or a fill of NaN.
    """
    attributes = metadata.attributes
    listed = [item for name in (FILL_VALUE_ATTRIBUTE, "missing_value") for item in _as_list(attributes.get(name))]
    if values := _representable(metadata, [masked_value(metadata), *map(_attribute_number, listed)]):
        return values
    stated = attributes.get("nodata")
    fallbacks = [float(stated) if stated in ("NaN", "Infinity", "-Infinity") else stated]
    fill = metadata.layout.fill_value
    if fill != fill:  # It is NaN.
        fallbacks.append(math.nan)
    return _representable(metadata, fallbacks)[:1]


def not_a_time(metadata: Metadata) -> int | None:
    """The number by which xarray marks a missing date or duration without stating it, if the array holds such."""
    attributes = metadata.attributes
    is_time = " since " in str(attributes.get("units")) or str(attributes.get("dtype")).startswith("timedelta64")
    return spare_integer(metadata.layout.dtype) if is_time and metadata.layout.dtype == np.int64 else None


def nodata_of(metadata: Metadata) -> float | None:
    """An array's first no-data value, or None if it has none."""
    return next(iter(nodata_values(metadata)), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _representable(metadata: Metadata, candidates: Sequence[Any]) -> tuple[float, ...]:
    """The distinct numbers among these that an array can store, each with the sign that it is stored with."""
    dtype = metadata.layout.dtype
    counts = count_dtype(metadata.attributes, dtype)
    distinct: dict[str, float] = {}
    for value in candidates:
        if not isinstance(value, int | float):
            continue
        if not can_represent(dtype, value) and can_represent(counts, value):
            value = np.array(value, counts).astype(dtype).item()
        if can_represent(dtype, value):
            distinct.setdefault(str(dtype.type(value)), value)  # As text, since NaN does not equal itself.
    values = list(distinct.values())
    # Wherever there is a no-data value, NaN is missing too.
    return (*values[:1], *(value for value in values[1:] if not math.isnan(value)))


def parse_nodata(given: float | str, metadata: Metadata) -> tuple[float, ...]:
    """The no-data values that --nodata gives an array. It takes the spellings that GDAL does."""
    text = str(given).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text == "none":
        return ()
    dtype = metadata.layout.dtype
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = _parse_number(text) if isinstance(given, str | int | np.integer) else float(given)
        if values := _representable(metadata, [*_extremes_near(number, dtype), number]):
            return values
    raise RefusedError(f"--nodata takes `none` or a value of {dtype}, the source's type, not {given!r}.")


def _parse_number(text: str) -> float:
    """A number in lower case, which may be NaN or infinity as C on Windows prints them."""
    if re.fullmatch(r"[+-]?(1\.#(qnan|snan|ind)0*|nan\(\w*\))", text):
        return math.nan
    if infinity := re.fullmatch(r"([+-]?)1\.#inf0*", text):
        return float(f"{infinity[1]}inf")
    if re.fullmatch(r"[+-]?1\.79769\d*e\+?0?308", text):  # The largest float64, which may be rounded up past itself.
        return math.copysign(sys.float_info.max, float(text))
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)


def _extremes_near(number: float, dtype: np.dtype[Any]) -> list[float]:
    """The least or greatest value of a type, if a number is that value printed with too few digits."""
    if dtype.kind == "f" and dtype.itemsize >= 4:
        extremes: list[float] = [float(np.finfo(dtype).min), float(np.finfo(dtype).max)]
    elif dtype.kind in "iu" and dtype.itemsize == 8 and isinstance(number, float):
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        return []
    return [extreme for extreme in extremes if math.isclose(number, extreme, rel_tol=_PRINTED_PRECISION)]


def with_nodata(metadata: Metadata, values: Sequence[float]) -> Metadata:
    """The metadata as if the array had stated these no-data values, in place of its own."""
    layout = metadata.layout
    if layout.zarr_format == 2 and metadata.names is not None:
        layout = replace(layout, fill=np.array(values[0], layout.dtype).tobytes() if values else None)
    attributes = {key: item for key, item in metadata.attributes.items() if key not in NODATA_ATTRIBUTES}
    if values:
        attributes[FILL_VALUE_ATTRIBUTE] = values[0]
    if values[1:]:
        attributes["missing_value"] = list(values[1:])
    return Metadata(layout, metadata.names, attributes)


def as_stored(value: float, dtype: np.dtype[Any]) -> float:
    """A no-data value as pixels of this type hold it. In float32, 1e20 is another number than in float64."""
    return float(dtype.type(value)) if dtype.kind == "f" and float(dtype.type(value)) != value else value


def with_exact_nodata(metadata: Metadata) -> Metadata:
    """The metadata with its no-data values as its pixels hold them, since a reader may compare the two in float64."""
    dtype = metadata.layout.dtype

    def exact(stated: Any) -> Any:
        if isinstance(stated, list):
            return [exact(item) for item in stated]
        value = _attribute_number(stated)
        if value is None or not math.isfinite(value) or not can_represent(dtype, value):
            return stated
        return stated if as_stored(value, dtype) == value else as_stored(value, dtype)

    attributes = {key: exact(item) if key in NODATA_ATTRIBUTES else item for key, item in metadata.attributes.items()}
    return replace(metadata, attributes=attributes)


def spare_integer(dtype: np.dtype[Any]) -> int:
    """The value of an integer type that data is least likely to need: its least if signed, and else its greatest."""
    return int(np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max)


def can_represent(dtype: np.dtype[Any], value: float) -> bool:
    """Whether an integer type has exactly this value, or a floating-point type something near it."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return not math.isfinite(value) or bool(np.isfinite(dtype.type(value)))
    return dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0
