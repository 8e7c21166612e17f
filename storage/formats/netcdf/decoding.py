"""The NetCDF variables that are presented in another type than they are stored in: text, and some coordinates."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import none_if_invalid
from tilewright.core.grid import Box
from tilewright.storage.conventions.packing import UNPACKED_DTYPE_ATTRIBUTE
from tilewright.storage.formats.cf_attributes import VALUE_ATTRIBUTES, value_attributes
from tilewright.storage.formats.netcdf.header import NetcdfVariable


def joined_characters(variable: NetcdfVariable) -> NetcdfVariable:
    """An array of characters as one of strings, which are bytes unless it states their encoding."""
    attributes = dict(variable.attributes)
    encoding = attributes.pop("_Encoding", None)
    length = variable.shape[-1]
    joined = np.dtype(f"S{max(length, 1)}")

    def read(box: Box) -> NDArray[Any]:
        strings = np.zeros(box.shape, joined)
        if length:
            characters = variable.read(Box((*box.start, 0), (*box.stop, length)))
            strings = np.ascontiguousarray(characters).view(joined).reshape(box.shape)
        return np.strings.decode(strings, encoding).astype(object) if encoding else strings

    return replace(
        variable,
        dimensions=variable.dimensions[:-1],
        shape=variable.shape[:-1],
        dtype=np.dtype(object) if encoding else joined,
        attributes=attributes,
        read_unit=variable.read_unit[:-1],
        read=read,
    )


def unpacked_coordinate(variable: NetcdfVariable) -> NetcdfVariable:
    """A coordinate that xarray unpacks to float32, in that type. Any other is returned as it is.

    From Zarr it would be unpacked to float64, and a result would then not align with its source.
    """
    stated = variable.attributes
    values = none_if_invalid(lambda: value_attributes(stated, variable.dtype, ""))  # It is refused when it is opened.
    if values is None or UNPACKED_DTYPE_ATTRIBUTE not in values.attributes or variable.dtype.kind not in "iuf":
        return variable
    kind = {"true": "u", "false": "i"}.get(values.attributes.get("_Unsigned", ""))

    def read(box: Box) -> NDArray[Any]:
        stored = variable.read(box)
        is_fill = stored == (np.nan if values.fill is None else values.fill)
        if kind and stored.dtype.kind != "f":
            stored = stored.astype(f"{kind}{stored.itemsize}")
        is_missing = is_fill | np.isin(stored, values.attributes.get("missing_value", ()))
        unpacked = stored.astype(np.float32) * stated["scale_factor"] + stated.get("add_offset", 0)
        return np.where(is_missing, np.float32(np.nan), unpacked)

    attributes = {name: value for name, value in stated.items() if name not in VALUE_ATTRIBUTES}
    return replace(variable, dtype=np.dtype(np.float32), attributes=attributes, read=read)
