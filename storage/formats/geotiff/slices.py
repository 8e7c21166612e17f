"""What a stack of TIFF slices needs for those that GDAL reads."""

import importlib
import os

import numpy as np
import xxhash

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import TRANSFORM
from tilewright.storage.conventions.attributes import CATEGORICAL_ATTRIBUTE
from tilewright.storage.conventions.raster_attributes import CONTROL_POINTS, MASK, RPCS
from tilewright.storage.formats.geotiff.files import files_beside, is_sidecar, sidecar_names
from tilewright.storage.stores.store import Version

_VALUE_ATTRIBUTES = ("_FillValue", "scale_factor", "add_offset", "units", MASK, CATEGORICAL_ATTRIBUTE)
_PLACE_ATTRIBUTES = (
    *("_CRS", "crs", "proj:code", "proj:wkt2", "spatial:dimensions", TRANSFORM, "transform"),
    *(CONTROL_POINTS, RPCS, "AREA_OR_POINT"),
)
_TOLERANCE = 0.02  # How far apart the corners of two slices may lie, in pixels.


def value_attributes(attributes: Document) -> Document:
    """Those of a slice's attributes that say what its values stand for. All the slices must agree on them."""
    return {key: attributes[key] for key in _VALUE_ATTRIBUTES if key in attributes}


def place_attributes(attributes: Document) -> Document:
    """The attributes that say where a slice lies on Earth, if it has a place there."""
    is_placed = attributes.keys() & {"_CRS", TRANSFORM, CONTROL_POINTS}
    return {key: attributes[key] for key in _PLACE_ATTRIBUTES if key in attributes} if is_placed else {}


def require_same_place(names: tuple[str, str], first: Document, second: Document, shape: tuple[int, ...]) -> None:
    """Raises ValueError unless two slices, with these names and attributes, lie on one grid."""
    if not _have_same_crs(first, second):
        difference = "CRSs"
    elif first.get(CONTROL_POINTS) != second.get(CONTROL_POINTS):
        difference = "control points"
    elif not _have_same_transform(first.get(TRANSFORM), second.get(TRANSFORM), shape):
        difference = "transforms"
    else:
        return
    raise ValueError(
        f"{names[0]} and {names[1]} have different {difference}, so they make no stack. Warp them to one grid with "
        "gdalwarp, or give a glob and an output with {name} to process each by itself"
    )


def _have_same_crs(first: Document, second: Document) -> bool:
    one, other = (each.get("_CRS", {}).get("wkt") for each in (first, second))
    if one == other or not (one and other):
        return bool(one == other)
    parse = importlib.import_module("rasterio").crs.CRS.from_wkt
    return bool(parse(one) == parse(other))


def _have_same_transform(one: list[float] | None, other: list[float] | None, shape: tuple[int, ...]) -> bool:
    if one == other or one is None or other is None:
        return one == other
    matrix, difference = np.reshape(one, (2, 3)), np.subtract(one, other).reshape(2, 3)
    return bool((np.abs(difference) @ (shape[-1], shape[-2], 1) <= _TOLERANCE * np.abs(matrix[:, :2]).sum(1)).all())


def with_sidecars(path: str, version: Version) -> Version:
    """A slice's version, made to change with its sidecars too."""
    sidecars = files_beside(path, sidecar_names(os.path.basename(path)))
    if not sidecars:
        return version
    versions = [version, *sidecars.values()]
    stamp = xxhash.xxh3_64_intdigest(ascii([(each.size, each.stamp) for each in versions]).encode())
    return Version(version.size, stamp, sum(each.ctime for each in versions) % (1 << 64))


def slices_described_by(path: str, suffixes: tuple[str, ...]) -> list[str]:
    """The paths of the TIFFs that a file is, or would be, a sidecar of."""
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        return []
    stems = [name[:end] for end, character in enumerate(name) if character in "._"]
    tiffs = files_beside(path, [stem + suffix for stem in stems for suffix in suffixes])
    return [f"{folder}/{tiff}" for tiff in tiffs if is_sidecar(f"{folder}/{tiff}", path)]
