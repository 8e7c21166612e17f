"""Unsigned integer keys that sort as an array's values do, so that values can be ranked by counting their keys."""

from typing import Any

import numpy as np

from tilewright.tasks.compute.arrays import Array, DType, array_module


def to_keys(values: Array) -> Array:
    """The key of each value. It is as wide as the value, but a 64-bit one has the upper half of its float64's key."""
    if values.dtype.itemsize == 8:
        values = values.astype(np.float64)
    unsigned = np.dtype(f"u{values.dtype.itemsize}")
    bits, sign = values.view(unsigned), _sign_bit(unsigned)
    if values.dtype.kind == "f":  # Negative floats sort backwards, so all their bits are flipped.
        bits = array_module(values).where(bits >= sign, ~bits, bits | sign)
    elif values.dtype.kind == "i":
        bits = bits ^ sign
    return (bits >> np.uint64(32)).astype(np.uint32) if unsigned.itemsize == 8 else bits


def from_keys(keys: Any, dtype: DType) -> Any:
    """The values of `dtype` that have these keys, on the host. For a 64-bit type they are float64, cut toward zero."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits, sign = keys.astype(unsigned), _sign_bit(unsigned)
    if dtype.itemsize == 8:
        dtype = np.dtype(np.float64)
        bits = bits << np.uint64(32)
        bits[bits < sign] |= np.uint64(0xFFFFFFFF)  # A negative value's bits are flipped, so these become zeros.
    if dtype.kind == "b":
        return bits.view(np.uint8)
    if dtype.kind == "f":
        bits = np.where(bits >= sign, bits ^ sign, ~bits)
    elif dtype.kind == "i":
        bits = bits ^ sign
    return bits.view(dtype)


def _sign_bit(unsigned: DType) -> Any:
    return unsigned.type(1 << (8 * unsigned.itemsize - 1))
