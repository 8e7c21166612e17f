"""Finds where a raster lies on Earth, as GDAL, rioxarray, the CF conventions and Tilewright's outputs state it."""

import json
from typing import Any
from xml.etree import ElementTree

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import TRANSFORM, is_number
from tilewright.storage.conventions.dataset import find_variable
from tilewright.storage.conventions.raster_attributes import MASK, moved
from tilewright.storage.export.image import Image, import_library

# x = a * column + b * row + c, and y = d * column + e * row + f, for the corners of pixels.
Transform = tuple[float, ...]

_CRS_ATTRIBUTES = ("_CRS", "crs_wkt", "spatial_ref", "proj:wkt2", "proj:projjson", "proj:code", "proj:epsg", "crs")
_GDAL_SIDECAR = "pam.aux.xml"
_TOLERANCE = 0.01  # How far a coordinate may lie from a regular grid, in pixels, besides its own rounding.
_CRS_REMEDY = "Give it with --crs, such as --crs EPSG:32618."


def is_georeferenced(image: Image) -> bool:
    """Whether an image has a CRS, a transform, control points or coordinates of longitude, or had GDAL's mask."""
    attributes = _attributes(image)
    if find_control(image) or MASK in attributes:
        return True
    if _stated_crs(image, attributes) or _has_unreadable_crs(attributes) or _stated_transform(attributes):
        return True
    name = image.array.axes[image.plane_axes[1]]
    columns = image.companion(name)
    if columns is None:
        return False
    return str(name).lower() in ("lon", "longitude") or str(columns.attributes.get("units")).startswith("degree")


def find_crs(image: Image, given: str | None) -> Any:
    """The CRS that is `given`, or else the image's, as rasterio's object. None if it has none."""
    rasterio = import_library("rasterio")
    attributes = _attributes(image)
    stated = given or _stated_crs(image, attributes)
    if not stated:
        if _has_unreadable_crs(attributes):
            raise RefusedError(f"The CRS of {image.store} has no EPSG code or WKT, so it would be lost. {_CRS_REMEDY}")
        return None
    text = str(stated).strip()
    code = text.removeprefix("http://www.opengis.net/def/crs/EPSG/0/")
    if code.isdecimal():
        text = f"EPSG:{code}"
    try:
        # GDAL would take any other text for a file to open or a URL to fetch, and a store is only data.
        with rasterio.Env():
            if text.startswith("{"):
                return rasterio.crs.CRS.from_dict(json.loads(text))
            if "[" in text:
                return rasterio.crs.CRS.from_wkt(text)
            if text.startswith("+"):
                return rasterio.crs.CRS.from_proj4(text)
            authority, _, code = text.partition(":")
            if not (authority.replace("_", "").isalnum() and code.isalnum()):
                raise ValueError("it is no code, WKT or PROJ string")
            return rasterio.crs.CRS.from_authority(authority.upper(), code)
    except ValueError as error:
        whose = "--crs" if given else f"the CRS of {image.store}"
        raise RefusedError(f"Cannot read {whose}, {text[:80]!r}: {str(error).rstrip('.')}. {_CRS_REMEDY}") from None


def find_control(image: Image) -> Document:
    """The control points and RPCs of the image's box, as far as it has them."""
    row, column = image.plane_axes
    return moved(image.attributes, (1, 1), (image.box.start[row], image.box.start[column]))


def find_transform(image: Image, crs: Any) -> Transform | None:
    """The transform of the image's box, or None if it has none.

    Coordinates outrank a stated transform, which xarray leaves as it was when it cuts or resamples a raster.
    """
    stated = _stated_transform(_attributes(image))
    row, column = image.plane_axes
    top, left = image.box.start[row], image.box.start[column]
    if stated:
        a, b, c, d, e, f = stated
        stated = a, b, c + a * left + b * top, d, e, f + d * left + e * top
        if b or d:  # It is rotated, which no coordinate along one axis can express.
            return stated
    across = _edge_and_step(image, column, crs, (stated[2], stated[0]) if stated else None)
    down = _edge_and_step(image, row, crs, (stated[5], stated[4]) if stated else None)
    if across is None or down is None:
        return None
    return across[1], 0.0, across[0], 0.0, down[1], down[0]


def _edge_and_step(image: Image, axis: int, crs: Any, stated: tuple[float, float] | None) -> tuple[float, float] | None:
    """Where the box begins along an axis, and the size of a pixel. The `stated` two hold if its coordinate agrees."""
    coordinate = image.coordinate(axis)
    if coordinate is None or coordinate[0].dtype.kind not in "iuf":
        return stated
    stored, attributes = coordinate
    name = image.axis_name(axis)
    values = stored.astype(np.float64)
    rounding = float(np.finfo(stored.dtype).eps) if stored.dtype.kind == "f" else 0.0
    units = str(attributes.get("units", "")).lower()
    if units.startswith(("rad", "microrad")):
        raise RefusedError(f"The coordinate {name} of {image.store} is in {units}, not in a CRS's unit. Convert it.")
    if units.startswith(("km", "kilomet")) and crs and crs.is_projected:
        values *= 1000 / crs.linear_units_factor[1]
    start, stop = image.box.start[axis], image.box.stop[axis]
    centres = values[start:stop]

    def fits(edge: float, step: float) -> bool:
        errors = np.abs(edge + step * (np.arange(len(centres)) + 0.5) - centres)
        return bool(step and (errors <= _TOLERANCE * abs(step) + rounding * np.abs(centres).max()).all())

    if stated and fits(*stated):
        return stated
    span = centres if len(centres) > 1 else values[max(start - 1, 0) : stop + 1]
    if len(span) > 1:
        step = float(span[-1] - span[0]) / (len(span) - 1)
        if fits(edge := float(centres[0]) - step / 2, step):
            return edge, step
    raise RefusedError(
        f"The coordinate {name} of {image.store} does not give the one pixel size that a GeoTIFF has. "
        "Resample it to an even grid, or use --format ome-tiff, which has no place on Earth."
    )


def _attributes(image: Image) -> Document:
    """The image's attributes, and those of its grid mapping."""
    named = str(image.attributes.get("grid_mapping") or "").split()
    mapping = image.companion(named[0].rstrip(":") if named else "spatial_ref")  # That is rioxarray's default.
    return image.attributes | (mapping.attributes if mapping else {})


def _stated_crs(image: Image, attributes: Document) -> str | None:
    """The text of the CRS, in whichever form the image has it."""
    for name in _CRS_ATTRIBUTES:
        value = attributes.get(name)
        if name == "_CRS" and isinstance(value, dict):
            value = value.get("wkt") or value.get("url") or value.get("projjson")
        if value:
            return json.dumps(value) if isinstance(value, dict) else str(value)
    variable = find_variable(image.store)
    if variable and (sidecar := variable.store.get(_GDAL_SIDECAR)):
        try:
            arrays = ElementTree.fromstring(sidecar).findall("Array")
        except ElementTree.ParseError as error:
            path = variable.store.path(_GDAL_SIDECAR)
            raise RefusedError(f"{path} is not valid XML ({error}). Restore that file.") from None
        for array in arrays:
            if f"/{variable.name} " in f"{array.get('name')} " and (text := array.findtext("SRS")):
                return text
    return None


def _has_unreadable_crs(attributes: Document) -> bool:
    """Whether a CRS is stated by its parameters alone, as a CF grid mapping or in an older output's GeoTIFF keys."""
    keys = attributes.get("geotiff_keys")
    return "grid_mapping_name" in attributes or (isinstance(keys, dict) and "GTModelTypeGeoKey" in keys)


def _stated_transform(attributes: Document) -> Transform | None:
    """The transform of the whole array that the attributes state, if any does."""
    for name in (TRANSFORM, "proj:transform", "GeoTransform", "transform"):
        value = attributes.get(name)
        if name == "transform" and "crs" not in attributes:  # The word has other uses.
            continue
        if isinstance(value, str):
            try:
                value = [float(word) for word in value.replace(",", " ").split()]
            except ValueError:
                continue
        if isinstance(value, list) and len(value) in (6, 9) and all(map(is_number, value)):
            order = (1, 2, 0, 4, 5, 3) if name == "GeoTransform" else range(6)  # GDAL puts each offset first.
            a, b, c, d, e, f = (float(value[place]) for place in order)
            if name == TRANSFORM and attributes.get("spatial:registration") == "node":  # It locates centres.
                c, f = c - (a + b) / 2, f - (d + e) / 2
            return a, b, c, d, e, f
    return None
