"""The attributes in which an array keeps what a GeoTIFF says, and how they follow a change of grid."""

from tilewright.storage.arrays.documents import Document

# Ground control points, as {"crs": WKT, "points": [{"row", "col", "x", "y", "z", "id", "info"}]}.
CONTROL_POINTS = "gcps"
RPCS = "rpcs"  # Rational polynomial coefficients, by rasterio's names.
PALETTE = "palette"  # The colour of each value from 0 on, as "rrggbbaa".
COLOURS = "COLOR_INTERPRETATION"  # What each band shows, in GDAL's words.
# Says that missing pixels were marked by a mask, as {"kind": "band" or "alpha", "dtype": the file's type}.
MASK = "tilewright:mask"

_BAND_LISTS = ("long_name", "channel_names", "band_units", "scales", "offsets", COLOURS)  # An item for each band.
_DAMAGE = (LookupError, TypeError, ValueError)


def moved(attributes: Document, scale: tuple[float, float], start: tuple[int, int] = (0, 0)) -> Document:
    """The control points and RPCs for a grid that begins at the row and column `start`, and is then rescaled.

    Those that are not in the form that Tilewright writes are left out.
    """
    result = {}
    for name, move in ((CONTROL_POINTS, _moved_points), (RPCS, _moved_rpcs)):
        try:
            result[name] = move(attributes[name], scale, start)
        except _DAMAGE:
            continue
    return result


def _moved_points(gcps: Document, scale: tuple[float, float], start: tuple[int, int]) -> Document:
    points = [
        point | {"row": (point["row"] - start[0]) * scale[0], "col": (point["col"] - start[1]) * scale[1]}
        for point in gcps["points"]
    ]
    return gcps | {"points": points}


def _moved_rpcs(rpcs: Document, scale: tuple[float, float], start: tuple[int, int]) -> Document:
    result = dict(rpcs)
    for axis, factor, first in zip(("line", "samp"), scale, start, strict=True):
        result[f"{axis}_off"] = (rpcs[f"{axis}_off"] - first + 0.5) * factor - 0.5  # RPCs count pixels' centres.
        result[f"{axis}_scale"] = rpcs[f"{axis}_scale"] * factor
    return result


def without_band_lists(attributes: Document) -> Document:
    """The attributes without those that have an item for each band."""
    return {key: value for key, value in attributes.items() if not (key in _BAND_LISTS and isinstance(value, list))}


def without_stale_storage(attributes: Document, *, keeps_type: bool) -> Document:
    """A result's attributes, without the mask's type and the palette unless it has its source's type."""
    return {key: value for key, value in attributes.items() if keeps_type or key not in (MASK, PALETTE)}
