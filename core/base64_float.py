"""A float as the base64 of a little-endian double, which is how xarray stores `_FillValue` in Zarr 3."""

import base64
import struct


def encode_base64_float(value: float) -> str:
    """The text for this value."""
    return base64.b64encode(struct.pack("<d", value)).decode()


def decode_base64_float(text: str) -> float | None:
    """The value that a text stands for, or None if it is some other text."""
    try:
        return float(struct.unpack("<d", base64.b64decode(text, validate=True))[0])
    except (ValueError, struct.error):
        return None
