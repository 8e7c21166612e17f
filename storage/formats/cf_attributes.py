"""What the CF attributes of an HDF5 or N5 dataset say about its values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE, can_represent

_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_unsigned")  # In lower case, since writers differ.
_MISSING_ATTRIBUTES = (FILL_VALUE_ATTRIBUTE, "missing_value")


def value_attributes(stated: Mapping[str, Any], dtype: np.dtype[Any], source: str) -> Document:
    """The Zarr attributes for a dataset's no-data value and unit. Refuses values that would need more decoding."""
    if packing := [name for name in stated if str(name).lower() in _PACKING_ATTRIBUTES]:
        raise RefusedError(
            f"{source} holds packed values, since it has {' and '.join(packing)}, and those are not unpacked. "
            "Save the unpacked values as Zarr, and give that."
        )
    attributes: Document = {}
    missing = [value for name in _MISSING_ATTRIBUTES if name in stated for value in np.ravel(stated[name]).tolist()]
    if missing:
        are_valid = all(isinstance(value, int | float) and can_represent(dtype, value) for value in missing)
        if not are_valid or len(distinct := np.unique(np.array(missing, dtype))) > 1:
            raise RefusedError(
                f"{source} marks missing data with {missing}, which is not one value of {dtype.name}. "
                "Save it as Zarr with one _FillValue, and give that."
            )
        attributes[FILL_VALUE_ATTRIBUTE] = distinct.item()
    if isinstance(units := stated.get("units"), bytes):
        units = units.decode(errors="replace")
    if isinstance(units, str):
        attributes["units"] = str(units)
    return attributes
