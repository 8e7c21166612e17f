"""Finds an array's coordinate reference system, and tells whether two spellings mean the same one."""

import contextlib
import functools
import json
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError, install_command
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.datasets.dataset import find_variable, read_gdal_sidecar
from tilewright.storage.stores.store import Store

_ATTRIBUTES = (
    *("_CRS", "crs_wkt", "spatial_ref", "proj:wkt2", "proj:projjson", "proj:code", "proj:epsg"),
    *("esri_pe_string", "crs", "epsg_code", "proj4"),
)
_EPSG_URL = "http://www.opengis.net/def/crs/EPSG/0/"
_SURE = 90  # PROJ's confidence in a code whose definition is the same, and whose name is much the same.


@dataclass(frozen=True)
class StatedCrs:
    """A CRS as an array spells it."""

    store: Store
    spelling: str | Document  # A code, WKT, PROJJSON or a PROJ string; or else the attributes of a CF grid mapping.


def find_crs(store: Store, attributes: Document, grid_mapping: Document) -> StatedCrs | None:
    """The CRS in an array's attributes, in those of its grid mapping, or in GDAL's sidecar file."""
    for stated in (grid_mapping, attributes):  # rioxarray updates the first, and leaves the others as they were.
        for name in _ATTRIBUTES:
            value = stated.get(name)
            if name == "_CRS" and isinstance(value, dict):
                value = value.get("wkt") or value.get("url") or value.get("projjson")
            if value:
                return StatedCrs(store, json.dumps(value) if isinstance(value, dict) else as_code(str(value)))
        if stated is grid_mapping and "grid_mapping_name" in stated:
            return StatedCrs(store, {key: value for key, value in stated.items() if key != "GeoTransform"})
    in_sidecar = None if store.is_virtual else _sidecar_crs(store)
    return StatedCrs(store, in_sidecar) if in_sidecar else None


def as_code(text: str) -> str:
    """The text of a CRS, in which a bare number or the URL of an EPSG code becomes that code."""
    code = text.strip().removeprefix(_EPSG_URL)
    return f"EPSG:{code}" if code.isdecimal() else text.strip()


def grid_mapping_wkt(stated: StatedCrs) -> str:
    """The WKT for a CF grid mapping of bare parameters. It needs pyproj."""
    import pyproj

    with warnings.catch_warnings(action="ignore"):
        return str(_parse(pyproj, stated).to_wkt())


def crs_unit(stated: StatedCrs) -> str:
    """The name of the unit of a CRS's coordinates, such as metre or degree."""
    pyproj = _import_pyproj(f"Finding the unit of the CRS of {stated.store}")
    with warnings.catch_warnings(action="ignore"):
        return str(_parse(pyproj, stated).axis_info[0].unit_name)


def _sidecar_crs(store: Store) -> str | None:
    """The CRS of an array with several bands, which GDAL keeps in a file of the group."""
    variable = find_variable(store)
    if variable is None:
        return None
    arrays = read_gdal_sidecar(variable.store).findall("Array")
    texts = (array.findtext("SRS") for array in arrays if f"/{variable.name} " in f"{array.get('name')} ")
    return next(filter(None, texts), None)


def differing_crs(first: StatedCrs, second: StatedCrs) -> tuple[str, str] | None:
    """The names of two reference systems, or None if they are the same. The order of their axes does not count."""
    if first.spelling == second.spelling:
        return None
    pyproj = _import_pyproj(f"{first.store} and {second.store} do not spell their CRS alike, and comparing those")
    with warnings.catch_warnings(action="ignore"):
        one, other = _parse(pyproj, first), _parse(pyproj, second)
        if _are_same(pyproj, one, other):
            return None
        for stated, crs in ((first, other), (second, one)):
            if (converted := _in_unit_of(pyproj, stated, crs)) and _are_same(pyproj, converted, crs):
                return None
        return _name(one), _name(other)


def _import_pyproj(purpose: str) -> Any:
    """Imports pyproj, or refuses in a sentence that begins with what needs it."""
    try:
        import pyproj
    except ImportError:
        raise RefusedError(f"{purpose} needs pyproj. Run {install_command('tiff')}.") from None
    return pyproj


def _parse(pyproj: Any, stated: StatedCrs) -> Any:
    """The horizontal part of a CRS, as pyproj's object."""
    spelling = stated.spelling
    try:
        crs = pyproj.CRS.from_cf(spelling) if isinstance(spelling, dict) else pyproj.CRS.from_user_input(spelling)
        crs = pyproj.CRS(crs).to_2d()
    except (pyproj.exceptions.CRSError, LookupError, TypeError, ValueError):
        raise RefusedError(
            f"Cannot read the CRS of {stated.store}, {str(spelling)[:80]!r}. State it as an EPSG code or as WKT."
        ) from None
    return crs.source_crs if crs.is_bound else crs


def _in_unit_of(pyproj: Any, stated: StatedCrs, crs: Any) -> Any:
    """A CF grid mapping, which states no unit, in that of a projection in feet. None for any other pair."""
    metres = crs.axis_info[0].unit_conversion_factor if crs.is_projected else 1
    if not isinstance(stated.spelling, dict) or metres == 1:
        return None
    offsets = {key: float(stated.spelling.get(key, 0)) * metres for key in ("false_easting", "false_northing")}
    return pyproj.CRS(pyproj.CRS.from_cf(stated.spelling | offsets, cartesian_cs=crs.coordinate_system))


def _are_same(pyproj: Any, one: Any, other: Any) -> bool:
    """Whether two systems give places the same coordinates. CF and PROJ strings leave out names, and round numbers."""
    if one.equals(other, ignore_axis_order=True):
        return True
    codes = [_code(crs) for crs in (one, other)]
    if all(codes):
        if codes[0] == codes[1]:
            return True
        if len({pyproj.CRS.from_epsg(code).datum.name for code in codes}) > 1:
            return False
    if one.geodetic_crs is None or other.geodetic_crs is None or one.is_geographic != other.is_geographic:
        return False
    places = np.meshgrid(np.arange(-175.0, 180, 10), np.arange(-85.0, 90, 10))
    base = pyproj.crs.GeographicCRS(datum=one.datum.to_json_dict())
    try:
        here, there = (
            np.array(pyproj.Transformer.from_crs(base, crs, always_xy=True).transform(*places)) for crs in (one, other)
        )
    except pyproj.exceptions.ProjError:
        return False
    # A projection magnifies any rounding far from where it is meant for.
    is_compared = np.isfinite(here).all(axis=0) & np.isfinite(there).all(axis=0)
    agrees = np.isclose(here, there, rtol=1e-6, atol=1e-5 if one.is_geographic else 1.0).all(axis=0)[is_compared]
    return bool(agrees.size and agrees.mean() > 0.9)


@functools.lru_cache(maxsize=64)
def _code(crs: Any) -> int | None:
    """The EPSG code of a CRS. The search is slow, and the many arrays of one run mostly share theirs."""
    code: int | None = crs.to_epsg(_SURE)
    return code


def _name(crs: Any) -> str:
    """What a message calls a CRS."""
    if code := _code(crs):
        return f"EPSG:{code} ({crs.name})"
    with contextlib.suppress(RuntimeError):  # pyproj's errors are such. Not every CRS has a PROJ string.
        return str(crs.to_proj4() or crs.name)
    return str(crs.name)
