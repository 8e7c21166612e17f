"""What a TIFF's tags say about its axes and its place on Earth."""

from typing import Any
from xml.etree import ElementTree

from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.nodata import can_represent

# The numbers of GeoTIFF's and GDAL's tags.
_PIXEL_SCALE_TAG = 33550
_TIE_POINTS_TAG = 33922
_TRANSFORMATION_TAG = 34264
_GDAL_METADATA_TAG = 42112
_GDAL_NODATA_TAG = 42113

# Values of GeoTIFF's keys.
_USER_DEFINED_CRS = 32767
_RASTER_PIXEL_IS_POINT = 2
_MODEL_TYPE_GEOGRAPHIC = 2

# The attribute that each role in GDAL's metadata becomes.
_GDAL_ROLES = {"scale": "scale_factor", "offset": "add_offset", "unittype": "units"}
# tifffile's letter for the axis of stage positions, in each kind of series that has one.
_POSITION_CODES = {"mmstack": "R", "ndtiff": "R", "lsm": "P"}


def axis_names(series: Any, *, is_geotiff: bool) -> list[str]:
    """The names of an image's axes, in the file's order. Of two that would have one name, the last keeps it."""
    names: list[str] = []
    for axis, (code, long_name) in reversed(list(enumerate(zip(series.axes, series.dims, strict=True)))):
        name = _axis_name(code, long_name, series.axes, is_geotiff)
        names.append(f"dim_{axis}" if name in names else name)
    return names[::-1]


def with_positions_named(series: Any, names: list[str]) -> list[str]:
    """The names of a series' axes, with `position` for that of stage positions."""
    code = _POSITION_CODES.get(series.kind)
    return ["position" if own == code else name for own, name in zip(series.axes, names, strict=True)]


def _axis_name(code: str, long_name: str, all_codes: str, is_geotiff: bool) -> str:
    """The name for an axis that tifffile knows by a letter and by a word."""
    if code == "S":  # The samples of a pixel.
        if is_geotiff:
            return "band"
        return "rgb" if "C" in all_codes else "c"
    if code in "IQ" and "Z" not in all_codes:  # Pages that the file does not explain are taken for slices.
        return "z"
    return code.lower() if code in "TCZYX" else long_name


def read_attributes(file: Any, series: Any) -> Document:
    """The Zarr attributes for an image: its no-data value, scale and offset, and georeferencing."""
    tags = series.keyframe.tags
    attributes = _gdal_scaling(tags.valueof(_GDAL_METADATA_TAG))
    if text := tags.valueof(_GDAL_NODATA_TAG):
        nodata = float(text.replace(",", "."))
        if can_represent(series.dtype, nodata):
            if series.dtype.kind != "f":
                nodata = int(text if text.isdecimal() else nodata)  # A float would round a long integer.
            attributes["_FillValue"] = nodata
    if file.is_geotiff:
        attributes |= _georeferencing(file.geotiff_metadata or {}, tags)
    return attributes


def _gdal_scaling(xml: str | None) -> Document:
    """The attributes for GDAL's scale, offset and unit, where all bands agree."""
    items = list(ElementTree.fromstring(xml)) if xml else []
    attributes: Document = {}
    for role, name in _GDAL_ROLES.items():
        values = {item.text or "" for item in items if item.get("role") == role}
        if len(values) == 1:
            value = values.pop()
            attributes[name] = value if name == "units" else float(value)
    return attributes


def _georeferencing(geo_keys: Document, tags: Any) -> Document:
    """The attributes for a GeoTIFF's CRS, and for its transform if it has one."""
    attributes = _crs_attributes(geo_keys)
    transform = _affine_transform(geo_keys, tags)
    if transform is not None:
        attributes |= {"spatial:dimensions": ["y", "x"], "spatial:transform": transform}
    return attributes


def _crs_attributes(geo_keys: Document) -> Document:
    is_geographic = geo_keys.get("GTModelTypeGeoKey") == _MODEL_TYPE_GEOGRAPHIC
    code = int(geo_keys.get("GeographicTypeGeoKey" if is_geographic else "ProjectedCSTypeGeoKey", 0))
    if 0 < code < _USER_DEFINED_CRS:
        return {"_CRS": {"url": f"http://www.opengis.net/def/crs/EPSG/0/{code}"}, "proj:code": f"EPSG:{code}"}
    # Only PROJ could write out a CRS that has no EPSG code, so its keys are kept as they are.
    json_types = (int, float, str, list, tuple)
    return {"geotiff_keys": {str(key): value for key, value in geo_keys.items() if isinstance(value, json_types)}}


def _affine_transform(geo_keys: Document, tags: Any) -> list[float] | None:
    """The transform in rasterio's order: x = a * column + b * row + c, and y = d * column + e * row + f."""
    matrix = tags.valueof(_TRANSFORMATION_TAG)
    scale = tags.valueof(_PIXEL_SCALE_TAG)
    tie_points = tags.valueof(_TIE_POINTS_TAG)  # The first is column, row, plane, x, y, z.
    if scale is not None and tie_points is not None:
        a, b, c = scale[0], 0, tie_points[3] - tie_points[0] * scale[0]
        d, e, f = 0, -scale[1], tie_points[4] + tie_points[1] * scale[1]
    elif matrix is not None:
        a, b, _, c, d, e, _, f = matrix[:8]  # Two rows of four. The third column is for z.
    else:
        return None
    if geo_keys.get("GTRasterTypeGeoKey") == _RASTER_PIXEL_IS_POINT:  # A transform locates corners, not centres.
        c -= (a + b) / 2
        f -= (d + e) / 2
    return [float(coefficient) for coefficient in (a, b, c, d, e, f)]
