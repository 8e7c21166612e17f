"""The attributes for what GDAL says of a raster: its place on Earth, and its bands' names, units and colours.

- The CRS is in `_CRS` for GDAL, `crs` for rioxarray, and `proj:code` or `proj:wkt2`.
- The transform is `spatial:transform`. It locates corners, also if `AREA_OR_POINT` is `Point`.
- Control points and RPCs are `gcps` and `rpcs`.
- The bands' descriptions are `long_name` and `channel_names`. Their unit is `units`, or `band_units` if they differ.
- Colours are `COLOR_INTERPRETATION` and `palette`. A palette adds `categorical`, so that classes are not averaged.
- `tilewright:mask` tells `export` of a mask or alpha.
- Free-form metadata is `gdal_metadata` and `gdal_band_metadata`, which a result keeps whenever it keeps units.

Statistics, and metadata outside GDAL's default domain, are not kept.
"""

import contextlib
import math
import re
from typing import Any

import numpy as np

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import TRANSFORM
from tilewright.storage.conventions.attributes import CATEGORICAL_ATTRIBUTE
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE, can_represent
from tilewright.storage.conventions.raster_attributes import (
    BAND_METADATA,
    COLOURS,
    CONTROL_POINTS,
    METADATA,
    NO_TRANSFORM,
    PALETTE,
    RPCS,
)
from tilewright.storage.formats.geotiff.bands import Bands
from tilewright.storage.formats.geotiff.files import LocalFiles
from tilewright.storage.formats.geotiff.gdal_access import open_raster
from tilewright.storage.formats.geotiff.pages import has_gdal_tags

_BLACK = "000000ff"  # The colour of the entries that fill up a TIFF's palette.
# The items of metadata that tell how one file is stored, or which values it has. An export would make them untrue.
_OF_THE_FILE = re.compile(
    r"AREA_OR_POINT|NODATA_VALUES|OVR_RESAMPLING_ALG|STATISTICS_.*"
    r"|TIFFTAG_(SOFTWARE|[XY]RESOLUTION|RESOLUTIONUNIT|M..SAMPLEVALUE|IMAGEDESCRIPTION)"
    r"|_FillValue|missing_value|scale_factor|add_offset|_Unsigned|grid_mapping|coordinates|NETCDF_.*",
    re.IGNORECASE,
)


def raster_attributes(raster: Any, bands: Bands) -> Document:
    """The attributes that say what the values of a rasterio dataset mean, and where they lie."""
    attributes = bands.attributes | _units(raster) | _band_names(raster) | _colours(raster) | _place(raster)
    # These two are where rioxarray looks, in an array that has no coordinates.
    if raster.crs:
        attributes["crs"] = attributes.get("proj:code") or attributes["proj:wkt2"]
    if raster.transform.b or raster.transform.d:
        attributes["transform"] = attributes[TRANSFORM]
    points, crs = raster.gcps
    if points:
        attributes[CONTROL_POINTS] = {"crs": _wkt(crs) if crs else None, "points": [p.asdict() for p in points]}
    if raster.rpcs:
        attributes[RPCS] = raster.rpcs.to_dict()
    if area_or_point := raster.tags().get("AREA_OR_POINT"):
        attributes["AREA_OR_POINT"] = area_or_point
    return attributes


def metadata_attributes(raster: Any) -> Document:
    """The attributes for the free-form metadata of a file and of its bands."""
    of_file, *of_bands = (
        {key: value for key, value in raster.tags(band).items() if not _OF_THE_FILE.fullmatch(key)}
        for band in (0, *raster.indexes)
    )
    return ({METADATA: of_file} if of_file else {}) | ({BAND_METADATA: of_bands} if any(of_bands) else {})


def page_attributes(page: Any) -> Document:
    """The attributes for GDAL's tags in a page of tifffile's, for an image whose pixels GDAL does not read."""
    if not has_gdal_tags(page):
        return {}
    path = page.parent.filehandle.path
    with (
        LocalFiles(path).for_gdal(),
        open_raster(f"GTIFF_DIR:off:{page.offset}:{path}", path, GEOREF_SOURCES="INTERNAL") as raster,
    ):
        attributes = Bands.of(raster, stored_values=True).attributes | _units(raster)
        if page.is_geotiff:  # The tags state a transform even if it is the identity.
            has_transform = "ModelTransformationTag" in page.tags or "ModelPixelScaleTag" in page.tags
            attributes |= _place(raster) | ({TRANSFORM: list(raster.transform[:6])} if has_transform else {})
        return attributes


def page_fill(page: Any) -> float:
    """The fill of such an image: its no-data value, unless the text of that is beyond the type's range, or else 0.

    Jobs of checkpoint format 1 depend on that exception.
    """
    if "GDAL_NODATA" not in page.tags:
        return 0
    with contextlib.suppress(ValueError):
        number = float(page.tags.valueof("GDAL_NODATA").replace(",", "."))
        if page.dtype.kind == "f":
            is_beyond = float(np.finfo(page.dtype).max) < abs(number) < math.inf
        else:
            is_beyond = not can_represent(page.dtype, number)
        if is_beyond:
            return 0
    fill: float = page_attributes(page).get(FILL_VALUE_ATTRIBUTE, 0)
    return fill


def _place(raster: Any) -> Document:
    """The CRS as GDAL's Zarr driver and the geo conventions have it, and the transform in rasterio's order."""
    attributes: Document = {}
    if raster.crs:
        wkt = _wkt(raster.crs)
        identifier = raster.crs.to_dict(projjson=True).get("id", {})
        if identifier.get("authority") == "EPSG":
            url = f"http://www.opengis.net/def/crs/EPSG/0/{identifier['code']}"
            attributes = {"_CRS": {"url": url, "wkt": wkt}, "proj:code": f"EPSG:{identifier['code']}"}
        else:
            attributes = {"_CRS": {"wkt": wkt}, "proj:wkt2": wkt}
    if raster.transform[:6] != NO_TRANSFORM:
        attributes |= {"spatial:dimensions": ["y", "x"], TRANSFORM: list(raster.transform[:6])}
    return attributes


def _wkt(crs: Any) -> str:
    return str(crs.to_wkt(version="WKT2_2019"))


def _units(raster: Any) -> Document:
    units = [unit or "" for unit in raster.units]
    if len(set(units)) > 1:
        return {"band_units": units}
    return {"units": units[0]} if units[0] else {}


def _band_names(raster: Any) -> Document:
    """The bands' descriptions, where rioxarray keeps them, and as the names of channels."""
    names = [name or "" for name in raster.descriptions]
    if not any(names):
        return {}
    if len(names) == 1:
        return {"long_name": names[0]}
    return {"long_name": names, "channel_names": names} if all(names) else {"long_name": names}


def _colours(raster: Any) -> Document:
    """What the bands show. The values of a raster with a palette are classes."""
    colours = [colour.name for colour in raster.colorinterp]
    if colours[0] != "palette":
        return {COLOURS: colours} if set(colours) - {"gray", "undefined"} else {}
    palette = [bytes(colour).hex() for _, colour in sorted(raster.colormap(1).items())]
    while len(palette) > 1 and palette[-1] == _BLACK:
        palette.pop()
    is_grey_scale = "MINISWHITE" in raster.tags(ns="IMAGE_STRUCTURE")  # GDAL makes up a palette for that.
    return {PALETTE: palette} if is_grey_scale else {PALETTE: palette, CATEGORICAL_ATTRIBUTE: True}
