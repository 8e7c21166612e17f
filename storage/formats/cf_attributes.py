"""The CF attributes of a NetCDF, HDF5 or N5 array that say what its values mean, in the form that Zarr has them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.base64_float import encode_base64_float
from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE, can_represent
from tilewright.storage.conventions.packing import PACKING_ATTRIBUTES, UNPACKED_DTYPE_ATTRIBUTE

_SCALING = ("scale_factor", "add_offset")
_MISSING = (FILL_VALUE_ATTRIBUTE, "missing_value")
VALUE_ATTRIBUTES = (*PACKING_ATTRIBUTES, *_MISSING, UNPACKED_DTYPE_ATTRIBUTE)
_HDF4_CALIBRATION = ("calibrated_nt", "scale_factor_err", "add_offset_err")  # HDF4 writes them with its scale.


class ValueAttributes(NamedTuple):
    """What an array states about its values."""

    attributes: Document
    fill: float | None  # A stored value that means missing, if there is one.


def dataset_value_attributes(stated: Mapping[str, Any], dtype: np.dtype[Any], source: str) -> ValueAttributes:
    """The packing, missing values and unit of an HDF5 or N5 dataset.

    No reader defines what they mean there, so what is in doubt is refused. A missing value is rounded to the
    dataset's type, since h5py and JSON store a plain number as a double.
    """
    for name in PACKING_ATTRIBUTES:
        if misspelt := [other for other in stated if other != name and str(other).lower() == name.lower()]:
            raise RefusedError(
                f"{source} has {misspelt[0]}, so its values may be packed by another rule than the CF conventions'. "
                f"Rename it {name} if that rule holds, or else save the unpacked values and give those."
            )
    rounded = {}
    for name in _MISSING:
        markers = np.ravel(stated.get(name, ())).tolist()
        if not all(isinstance(marker, int | float) and _can_occur(marker, dtype, stated) for marker in markers):
            raise RefusedError(f"{source} has the {name} {markers}, which {dtype.name} cannot hold. Correct it.")
        rounded[name] = np.array(markers, dtype).tolist() if dtype.kind == "f" else markers
    known = {name: stated[name] for name in (*PACKING_ATTRIBUTES, *_HDF4_CALIBRATION) if name in stated}
    values = value_attributes(known | rounded, dtype, source)
    if isinstance(units := stated.get("units"), str | bytes):
        values.attributes["units"] = decode_text(units)
    return values


def value_attributes(stated: Mapping[str, Any], dtype: np.dtype[Any], source: str) -> ValueAttributes:
    """The packing and missing values of an array, as xarray reads them from NetCDF and writes them to Zarr 3."""
    attributes = _packing(stated, dtype, source)
    fills, others = (_markers(stated, name, source) for name in _MISSING)
    fills = [marker for marker in fills if _can_occur(marker, dtype, stated)]
    if not fills and dtype.kind == "f" and any(map(math.isnan, others)):
        fills = [math.nan]  # Only _FillValue has a form for it in JSON.
    others = [marker for marker in [*others, *fills[1:]] if not math.isnan(marker)]
    if others:
        attributes["missing_value"] = others if len(others) > 1 else others[0]
    if not fills:
        exact = (marker for marker in others if can_represent(dtype, marker) and dtype.type(marker).item() == marker)
        return ValueAttributes(attributes, next(exact, None))
    if dtype.kind == "f":
        attributes[FILL_VALUE_ATTRIBUTE] = encode_base64_float(fills[0])
        return ValueAttributes(attributes, fills[0])
    fill = attributes[FILL_VALUE_ATTRIBUTE] = np.array(int(fills[0])).astype(dtype).item()  # 255 is int8's -1.
    return ValueAttributes(attributes, fill)


def decode_text(text: str | bytes) -> str:
    """An attribute's text, as the netCDF4 library reads it."""
    data = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    return data.decode(errors="replace").replace("\0", "")


def _packing(stated: Mapping[str, Any], dtype: np.dtype[Any], source: str) -> Document:
    """The attributes that unpack the values. Refuses those that the CF conventions' rule would apply wrongly."""
    numbers = {name: np.ravel(stated[name]) for name in _SCALING if name in stated}
    for name, number in numbers.items():
        if number.size != 1 or number.dtype.kind not in "iuf" or not np.isfinite(number[0]):
            raise RefusedError(f"{source} has the {name} {number.tolist()}, which is not one number. Correct it.")
    attributes: Document = {name: number.item() for name, number in numbers.items()}
    if attributes.get("add_offset") and (marks := [name for name in _HDF4_CALIBRATION if name in stated]):
        raise RefusedError(
            f"{source} has {marks[0]}, so it may be packed as in HDF4, which subtracts add_offset before scaling. "
            f"Restate add_offset as a number to add after scaling, and delete {' and '.join(marks)}."
        )
    is_single = "scale_factor" in numbers and all(number.dtype.str[1:] == "f4" for number in numbers.values())
    if is_single and not ("add_offset" in numbers and dtype.kind in "iu" and dtype.itemsize == 4):
        attributes[UNPACKED_DTYPE_ATTRIBUTE] = "float32"
    if "_Unsigned" in stated:
        flag = np.ravel(stated["_Unsigned"]).tolist()
        if len(flag) != 1 or not isinstance(flag[0], str | bytes):
            raise RefusedError(f"{source} has the _Unsigned {flag}. Change it to the text true or false.")
        attributes["_Unsigned"] = decode_text(flag[0])
    return attributes


def _markers(stated: Mapping[str, Any], name: str, source: str) -> list[float]:
    """The numbers in an attribute for missing values. Text marks nothing, but is refused if it spells a number."""
    markers = np.ravel(stated.get(name, ())).tolist()
    if any(isinstance(marker, str) and any(map(str.isdigit, marker)) for marker in markers):
        raise RefusedError(f"{source} has the {name} {markers} as text, which marks no value. Store it as a number.")
    return [marker for marker in markers if isinstance(marker, int | float)]


def _can_occur(marker: float, dtype: np.dtype[Any], stated: Mapping[str, Any]) -> bool:
    """Whether an array can hold this value, as stored or with the sign that `_Unsigned` gives it."""
    if "_Unsigned" in stated and dtype.kind in "iu":
        return any(can_represent(np.dtype(f"{kind}{dtype.itemsize}"), marker) for kind in "iu")
    return can_represent(dtype, marker)
