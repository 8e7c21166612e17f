"""The attributes in which an array keeps what a GeoTIFF says, and how they follow a change of grid."""

import json

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import Axis

# Ground control points, as {"crs": WKT, "points": [{"row", "col", "x", "y", "z", "id", "info"}]}.
CONTROL_POINTS = "gcps"
RPCS = "rpcs"  # Rational polynomial coefficients, by rasterio's names.
PALETTE = "palette"  # The colour of each value from 0 on, as "rrggbbaa".
COLOURS = "COLOR_INTERPRETATION"  # What each band shows, in GDAL's words.
# Says that missing pixels were marked by a mask, as {"kind": "band" or "alpha", "dtype": the file's type}.
MASK = "tilewright:mask"

METADATA = "gdal_metadata"  # The file's free-form items, such as the date of a scene.
BAND_METADATA = "gdal_band_metadata"  # Those of each band, such as its wavelength.
# The attributes that have an item for each band.
_BAND_LISTS = ("long_name", "channel_names", "band_units", "scales", "offsets", COLOURS, BAND_METADATA)
NO_TRANSFORM = (1, 0, 0, 0, 1, 0)  # What GDAL gives for a raster that has none.
_DAMAGE = (LookupError, TypeError, ValueError)


def moved(attributes: Document, scale: tuple[float, float], start: tuple[float, float] = (0, 0)) -> Document:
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


def _moved_points(gcps: Document, scale: tuple[float, float], start: tuple[float, float]) -> Document:
    points = [
        point | {"row": (point["row"] - start[0]) * scale[0], "col": (point["col"] - start[1]) * scale[1]}
        for point in gcps["points"]
    ]
    return gcps | {"points": points}


def _moved_rpcs(rpcs: Document, scale: tuple[float, float], start: tuple[float, float]) -> Document:
    result = dict(rpcs)
    for axis, factor, first in zip(("line", "samp"), scale, start, strict=True):
        result[f"{axis}_off"] = (rpcs[f"{axis}_off"] - first + 0.5) * factor - 0.5  # RPCs count pixels' centres.
        result[f"{axis}_scale"] = rpcs[f"{axis}_scale"] * factor
    return result


def points_as_geojson(gcps: Document) -> str:
    """Control points as rioxarray has them in a grid mapping."""
    features = [
        {
            "type": "Feature",
            "properties": {key: point.get(key) for key in ("id", "info", "row", "col")},
            "geometry": {"type": "Point", "coordinates": [point["x"], point["y"], point.get("z")]},
        }
        for point in gcps["points"]
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def points_of_grid_mapping(mapping: Document) -> Document | None:
    """The control points that rioxarray has put in a grid mapping, if any."""
    try:
        stated = mapping[CONTROL_POINTS]
        points = [
            {key: feature["properties"].get(key) for key in ("id", "info")}
            | {key: float(feature["properties"][key]) for key in ("row", "col")}
            | dict(zip("xyz", feature["geometry"]["coordinates"], strict=False))
            for feature in (json.loads(stated) if isinstance(stated, str) else stated)["features"]
        ]
    except (*_DAMAGE, AttributeError):
        return None
    return {"crs": mapping.get("crs_wkt"), "points": points} if points else None


def moved_grid_mapping(mapping: Document, scale: tuple[float, float], start: tuple[float, float]) -> Document:
    """What only a grid mapping can state, for a grid as `moved` takes it: control points, and a rotated transform."""
    result = {}
    if gcps := points_of_grid_mapping(mapping):
        result[CONTROL_POINTS] = points_as_geojson(_moved_points(gcps, scale, start))
    try:
        c, a, b, f, d, e = map(float, str(mapping["GeoTransform"]).split())
    except _DAMAGE:
        return result
    if b or d:
        c, f = c + a * start[1] + b * start[0], f + d * start[1] + e * start[0]
        result["GeoTransform"] = " ".join(map(str, (c, a / scale[1], b / scale[0], f, d / scale[1], e / scale[0])))
    return result


def with_bands(attributes: Document, bands: Axis | None) -> Document:
    """The attributes for what a result has of the bands. Lists with an item for each band follow them, or else go."""
    kept = dict(attributes)
    for key in _BAND_LISTS:
        if isinstance(kept.get(key), list):
            kept[key] = bands and bands.taken(kept[key])
            if kept[key] is None:
                del kept[key]
    return kept


def without_stale_storage(attributes: Document, *, keeps_type: bool) -> Document:
    """A result's attributes, without the mask's type and the palette unless it has its source's type."""
    return {key: value for key, value in attributes.items() if keeps_type or key not in (MASK, PALETTE)}
