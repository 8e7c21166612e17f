"""What a TIFF's tags say about its axes."""

import importlib
from typing import Any

# tifffile's letter for the axis of stage positions, in each kind of series that has one.
_POSITION_CODES = {"mmstack": "R", "ndtiff": "R", "lsm": "P"}


def axis_names(series: Any, *, is_geotiff: bool) -> list[str]:
    """The names of an image's axes, in the file's order. Of two that would have one name, the last keeps it."""
    names: list[str] = []
    for axis, (code, long_name) in reversed(list(enumerate(zip(series.axes, series.dims, strict=True)))):
        name = _axis_name(code, long_name, series.axes, is_geotiff)
        names.append(f"dim_{axis}" if name in names else name)
    return names[::-1]


def with_full_names(series: Any, names: list[str]) -> list[str]:
    """The names of a series' axes, with `position` for stage positions, and words where tifffile gives letters."""
    position = _POSITION_CODES.get(series.kind)
    words = importlib.import_module("tifffile").TIFF.AXES_NAMES
    return [
        "position" if code == position else words.get(name, name) for code, name in zip(series.axes, names, strict=True)
    ]


def _axis_name(code: str, long_name: str, all_codes: str, is_geotiff: bool) -> str:
    """The name for an axis that tifffile knows by a letter, and in its older versions by a word too."""
    if code == "S":  # The samples of a pixel.
        if is_geotiff:
            return "band"
        return "rgb" if "C" in all_codes else "c"
    if code in "IQ" and "Z" not in all_codes:  # Pages that the file does not explain are taken for slices.
        return "z"
    return code.lower() if code in "TCZYX" else long_name
