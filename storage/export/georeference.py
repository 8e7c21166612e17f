"""Turns the place on Earth that an array states into what a GeoTIFF holds: a CRS, a transform or control points.

The CRS comes from a grid mapping, or else from `_CRS`, `proj:` attributes, `crs` or GDAL's pam.aux.xml. The transform
comes from the coordinates. Without them, or if it is rotated, it is a grid mapping's `GeoTransform`, or else
`spatial:transform` or `proj:transform`. A region shifts the transform, control points and RPCs.
"""

import json
import math
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.grids.crs import StatedCrs, as_code, grid_mapping_wkt
from tilewright.storage.conventions.grids.stated_grid import Transform
from tilewright.storage.conventions.raster_attributes import CONTROL_POINTS, MASK, moved
from tilewright.storage.conventions.units import parse_unit
from tilewright.storage.export.image import Image, import_library

_TOLERANCE = 0.01  # How far a coordinate may lie from a regular grid, in pixels, besides its own rounding.
_CRS_REMEDY = "Give it with --crs, such as --crs EPSG:32618."


def is_georeferenced(image: Image) -> bool:
    """Whether an image has a CRS, a transform, control points or coordinates of longitude, or had GDAL's mask."""
    grid = image.grid
    if find_control(image) or MASK in image.attributes or grid.crs or grid.corner_transform or _has_bare_keys(image):
        return True
    columns = grid.coordinate(image.plane_axes[1])
    return columns is not None and (columns.is_longitude or columns.unit.startswith("degree"))


def file_crs(image: Image, given: str | None) -> Any:
    """The CRS that is `given`, or else the image's, as rasterio's object. None if it has none."""
    rasterio = import_library("rasterio")
    if given:
        text = as_code(given)
    elif stated := image.grid.crs:
        text = _crs_text(image, stated)
    elif _has_bare_keys(image):
        raise RefusedError(f"The CRS of {image.store} has no EPSG code or WKT, so it would be lost. {_CRS_REMEDY}")
    else:
        return None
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


def _crs_text(image: Image, stated: StatedCrs) -> str:
    """A CRS as text. A CF grid mapping of bare parameters is taken to be in metres, as rioxarray does."""
    if isinstance(stated.spelling, str):
        return stated.spelling
    columns = image.grid.coordinate(image.plane_axes[1])
    unit = parse_unit(columns.unit if columns else "")
    is_metres = not (columns and columns.unit) or unit.quantity == "angle" or unit == parse_unit("m")
    has_offsets = any(np.any(stated.spelling.get(key)) for key in ("false_easting", "false_northing"))
    if not is_metres and (has_offsets or unit.quantity != "length"):  # Writers differ in the unit of those offsets.
        raise RefusedError(f"The grid mapping of {image.store} is not in metres, and has no WKT. {_CRS_REMEDY}")
    import_library("pyproj")
    return grid_mapping_wkt(stated)


def _has_bare_keys(image: Image) -> bool:
    """Whether an output of checkpoint format 1 has a CRS in GeoTIFF's keys, which only GDAL could read."""
    keys = image.attributes.get("geotiff_keys")
    return isinstance(keys, dict) and "GTModelTypeGeoKey" in keys


def find_control(image: Image) -> Document:
    """The control points and RPCs of the image's box, as far as it has them."""
    row, column = image.plane_axes
    stated = image.attributes | {CONTROL_POINTS: image.grid.gcps}
    return moved(stated, (1, 1), (image.box.start[row], image.box.start[column]))


def find_transform(image: Image, crs: Any) -> Transform | None:
    """The transform of the image's box, or None if it has none.

    Coordinates outrank a stated transform, which xarray leaves as it was when it cuts or resamples a raster.
    """
    stated = image.grid.corner_transform
    if image.grid.gcps and not stated:  # rioxarray's coordinates then only count the pixels.
        return None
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
    coordinate = image.grid.coordinate(axis)
    if coordinate is None or coordinate.values.dtype.kind != "f":
        return stated
    name, unit = image.axis_name(axis), parse_unit(coordinate.unit)
    if unit.quantity == "angle" and unit.size != 1:
        raise RefusedError(
            f"The coordinate {name} of {image.store} is in {coordinate.unit}, not in a CRS's unit. Convert it."
        )
    factor = unit.size / crs.linear_units_factor[1] if unit.quantity == "length" and crs and crs.is_projected else 1
    if math.isclose(factor, 1, rel_tol=1e-5):  # Writers say feet for a US survey's feet too.
        factor = 1
    values, rounding = coordinate.values * factor, 2 * coordinate.rounding * factor
    start, stop = image.box.start[axis], image.box.stop[axis]
    centres = values[start:stop]

    def fits(edge: float, step: float) -> bool:
        errors = np.abs(edge + step * (np.arange(len(centres)) + 0.5) - centres)
        return bool(step and (errors <= _TOLERANCE * abs(step) + rounding).all())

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
