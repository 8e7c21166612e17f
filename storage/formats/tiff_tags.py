"""What a TIFF's tags say about its axes, its place on Earth and its pixels' size."""

from typing import Any
from xml.etree import ElementTree

from tilewright.storage.arrays.metadata import Document
from tilewright.storage.arrays.regrid import is_number
from tilewright.storage.conventions.nodata import holds

_PIXEL_SCALE, _TIE_POINTS, _MATRIX, _GDAL_METADATA, _NO_DATA = 33550, 33922, 34264, 42112, 42113
_USER_DEFINED, _PIXEL_IS_POINT, _GEOGRAPHIC = 32767, 2, 2
_IMAGEJ_UNITS = dict.fromkeys(("um", "micron", "microns", r"\u00B5m"), "µm") | {
    r"\u00C5": "Å",
    "sec": "s",
    "msec": "ms",
}


def axis_names(series: Any, *, geographic: bool) -> list[str]:
    """Pages that the file does not explain are taken for slices."""
    names: list[str] = []
    for letter, word in reversed(list(zip(series.axes, series.dims, strict=True))):
        if letter == "S":
            name = "band" if geographic else "rgb" if "C" in series.axes else "c"
        elif letter in "IQ" and "Z" not in series.axes:
            name = "z"
        else:
            name = letter.lower() if letter in "TCZYX" else word
        names.append(f"dim_{len(series.axes) - len(names) - 1}" if name in names else name)
    return names[::-1]


def attributes(file: Any, series: Any) -> Document:
    tags = series.keyframe.tags
    found = _packing(tags.valueof(_GDAL_METADATA))
    if (text := tags.valueof(_NO_DATA)) and holds(series.dtype, value := float(text.replace(",", "."))):
        found["_FillValue"] = value if series.dtype.kind == "f" else int(text if text.isdecimal() else value)
    if file.is_geotiff:
        found |= _georeferencing(file.geotiff_metadata or {}, tags)
    if series.kind == "ome":
        found |= _pixel_sizes(file.ome_metadata, file.series.index(series))
    elif series.kind == "imagej":
        found |= _calibration(file.imagej_metadata or {}, tags, axis_names(series, geographic=False))
    return found


def _packing(xml: str | None) -> Document:
    """GDAL's scale, offset and unit, where all bands agree."""
    items = list(ElementTree.fromstring(xml)) if xml else []
    found: Document = {}
    for role, name in {"scale": "scale_factor", "offset": "add_offset", "unittype": "units"}.items():
        if len(values := {item.text or "" for item in items if item.get("role") == role}) == 1:
            found[name] = values.pop() if name == "units" else float(values.pop())
    return found


def _georeferencing(keys: Document, tags: Any) -> Document:
    found: Document = {}
    kind = "GeographicTypeGeoKey" if keys.get("GTModelTypeGeoKey") == _GEOGRAPHIC else "ProjectedCSTypeGeoKey"
    if 0 < (code := int(keys.get(kind, 0))) < _USER_DEFINED:
        found |= {"_CRS": {"url": f"http://www.opengis.net/def/crs/EPSG/0/{code}"}, "proj:code": f"EPSG:{code}"}
    else:  # Only PROJ could spell it, so it is kept as it was given.
        found["geotiff_keys"] = {str(k): v for k, v in keys.items() if isinstance(v, int | float | str | list | tuple)}
    matrix, scale, ties = (tags.valueof(tag) for tag in (_MATRIX, _PIXEL_SCALE, _TIE_POINTS))
    if scale is not None and ties is not None:
        a, b, c, d, e, f = scale[0], 0, ties[3] - ties[0] * scale[0], 0, -scale[1], ties[4] + ties[1] * scale[1]
    elif matrix is not None:
        a, b, _, c, d, e, _, f = matrix[:8]
    else:
        return found
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:  # A transform locates corners.
        c, f = c - (a + b) / 2, f - (d + e) / 2
    return found | {"spatial:dimensions": ["y", "x"], "spatial:transform": [float(n) for n in (a, b, c, d, e, f)]}


def _pixel_sizes(xml: str, image: int) -> Document:
    pixels = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")[image]
    fields = {"t": "TimeIncrement", "z": "PhysicalSizeZ", "y": "PhysicalSizeY", "x": "PhysicalSizeX"}
    stated = {axis: field for axis, field in fields.items() if pixels.get(field)}
    sizes = {axis: float(pixels.attrib[field]) for axis, field in stated.items()}
    units = {axis: pixels.get(f"{field}Unit", "s" if axis == "t" else "µm") for axis, field in stated.items()}
    return {"pixel_size": sizes, "pixel_size_units": units} if sizes else {}


def _calibration(stated: Document, tags: Any, axes: list[str]) -> Document:
    """ImageJ leaves out a spacing of 1, and the unit of an image that is not calibrated."""
    found = {"t": (stated.get("finterval", 0), stated.get("tunit", "s"))}
    if (unit := stated.get("unit", "pixel")) not in ("pixel", "pixels"):
        found["z"] = stated.get("spacing", 1), stated.get("zunit", unit)
        for axis in "yx":
            cells, length = tags.valueof(f"{axis.upper()}Resolution", (0, 0))
            found[axis] = cells and length / cells, stated.get(f"{axis}unit", unit)
    sizes = {axis: float(size) for axis, (size, _) in found.items() if axis in axes and is_number(size) and size > 0}
    units = {axis: _IMAGEJ_UNITS.get(found[axis][1], found[axis][1]) for axis in sizes}
    return {"pixel_size": sizes, "pixel_size_units": units} if sizes else {}
