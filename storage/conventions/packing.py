"""Packed data: stored numbers that stand for physical values, by CF's scale, offset and `_Unsigned`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document

PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
# A reader states "float32" here if xarray unpacks its file to that. Zarr's attributes have no such type.
UNPACKED_DTYPE_ATTRIBUTE = "tilewright:unpacked_dtype"


@dataclass(frozen=True)
class Packing:
    """How stored numbers become physical values: they are taken as `count_dtype`, scaled, and then shifted."""

    count_dtype: np.dtype[Any]  # The stored type, with the sign that `_Unsigned` gives it.
    scale: float = 1.0
    offset: float = 0.0
    in_float32: bool = False  # The scale and offset are applied in float32, and not in float64.

    @property
    def is_scaled(self) -> bool:
        """Whether the physical values differ from the counts."""
        return (self.scale, self.offset) != (1, 0)

    def count_of(self, value: float) -> float:
        """The count that stands for a physical value, before it is rounded."""
        return (value - self.offset) / self.scale

    def physical_dtype(self, *, has_missing: bool) -> np.dtype[Any]:
        """The type in which xarray shows the values."""
        if self.is_scaled:
            return np.dtype(np.float32 if self.in_float32 else np.float64)
        return np.result_type(np.float32, self.count_dtype) if has_missing else self.count_dtype


def packing_of(attributes: Document, dtype: np.dtype[Any], source: object) -> Packing | None:
    """How an array is packed, or None if its stored numbers are its values. `source` names it in a refusal."""
    if dtype.kind not in "iuf":
        return None
    packing = Packing(
        count_dtype(attributes, dtype),
        _number(attributes, "scale_factor", 1.0, source),
        _number(attributes, "add_offset", 0.0, source),
        in_float32=attributes.get(UNPACKED_DTYPE_ATTRIBUTE) == "float32",
    )
    return packing if packing.is_scaled or packing.count_dtype != dtype else None


def count_dtype(attributes: Document, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A stored type with the sign that the attribute `_Unsigned` gives it."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype


def _number(attributes: Document, name: str, default: float, source: object) -> float:
    """A scale or an offset, which some writers put in a list of one."""
    stated = attributes.get(name)
    if stated is None:
        return default
    value = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
    if isinstance(value, int | float) and math.isfinite(value) and (value or name != "scale_factor"):
        return float(value)
    raise RefusedError(
        f"{source} has the {name} {stated!r}, with which its values cannot be unpacked. "
        "Correct that attribute, or add --stored-values to take the numbers as they are."
    )
