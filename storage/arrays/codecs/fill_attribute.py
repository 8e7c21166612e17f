"""The text in which xarray stores a float as the attribute `_FillValue` in Zarr 3: base64 of a little-endian double."""

import base64
import struct


def encode_float_fill(value: float) -> str:
    """The text for this value."""
    return base64.b64encode(struct.pack("<d", value)).decode()


def decode_float_fill(text: str) -> float | None:
    """The value that a text stands for, or None if it is some other text."""
    try:
        return float(struct.unpack("<d", base64.b64decode(text, validate=True))[0])
    except (ValueError, struct.error):
        return None
