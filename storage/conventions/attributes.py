"""What an array's metadata says about its axes and values, in the conventions of OME-Zarr and xarray."""

import base64
import contextlib
import errno
import json
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError, UnreadableError
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Document, Metadata, Names, read_document
from tilewright.storage.stores.store import Store

CATEGORICAL = "categorical"  # An attribute: the values name classes or objects, so they must not be averaged.
_TYPES = {"t": "time"} | dict.fromkeys(("c", "ch", "channel", "channels", "band", "bands", "rgb"), "channel")
_FILL = "_FillValue"
_DECODING = (_FILL, "missing_value", "nodata", "scale_factor", "add_offset", "units", "calendar")
# Where the cells are, which no step changes.
_PLACE = re.compile(
    r"_CRS|AREA_OR_POINT|coordinates|grid_mapping|crs|crs_wkt|spatial_ref|esri_pe_string|transform|GeoTransform"
    r"|zarr_conventions|(proj|spatial):.*|pixel_size(_units)?"
)
_STATISTIC = re.compile(r"actual_(range|min|max)|(data_)?(min|max|mean)|statistics(_.*)?|histogram|flag_.*", re.I)


@dataclass(frozen=True)
class Effect:
    """What a job's steps do to the values."""

    keeps_meaning: bool = True  # Units and scale still hold.
    keeps_values: bool = True
    binary: bool = False
    categorical: bool = False


def group_attributes(store: Store, *, optional: bool = False) -> Document | None:
    """None if it is no group. An optional one may also be damaged, or closed to this user."""
    try:
        if document := read_document(store, "zarr.json"):
            attributes = document.get("attributes") or {} if document.get("node_type") == "group" else None
            return attributes if isinstance(attributes, dict) else None
        return None if read_document(store, ".zgroup") is None else read_document(store, ".zattrs") or {}
    except UnreadableError as error:
        # A user may have access to the array alone. But an outage must not change what its axes mean.
        closed = getattr(error.__cause__, "errno", None) in (errno.EACCES, errno.EPERM, errno.EISDIR, errno.EPROTO)
        if not (optional and closed):
            raise
    except RefusedError:
        if not optional:
            raise
    return None


def _image_around(store: Store) -> tuple[Document, str]:
    """The OME-Zarr metadata of the group that an array may be a level of, and the array's path there."""
    above, name = store.split()
    attributes = group_attributes(above, optional=True)
    if attributes is not None and not {"ome", "multiscales"} & set(attributes):  # A level may be "scale0/image".
        above, parent = above.split()
        attributes, name = group_attributes(above, optional=True), f"{parent}/{name}"
    ome = (attributes or {}).get("ome", attributes)
    return ome if isinstance(ome, dict) else {}, name


def ome_level(store: Store, rank: int) -> tuple[list[Document], Document, Document] | None:
    """If this array is a level of an OME-Zarr image: its axes, its multiscale, and its entry there."""
    ome, name = _image_around(store)
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        for image in ome["multiscales"]:
            for level in image["datasets"]:
                if len(image["axes"]) == rank and level["path"] == name:
                    axes = [{"name": axis} if isinstance(axis, str) else dict(axis) for axis in image["axes"]]
                    return axes, image, level
    return None


def _ome_axes(store: Store, rank: int) -> list[Document]:
    found = ome_level(store, rank)
    return found[0] if found else [{}] * rank


def is_image_level(store: Store, rank: int) -> bool:
    return ome_level(store, rank) is not None


def is_categorical(store: Store, metadata: Metadata) -> bool:
    if metadata.layout.dtype.kind not in "iu":
        return False
    return metadata.attributes.get(CATEGORICAL) is True or "image-label" in _image_around(store)[0]


def as_meant(store: Store, metadata: Metadata, image_axes: Names | None) -> Metadata:
    """An image's fill value is a dark pixel, though its writer may have named the axes for xarray."""
    layout = metadata.layout
    if image_axes is not None:  # The result is an image too, whose group names the axes.
        if len(image_axes) != (rank := len(layout.shape)):
            raise RefusedError(f"{store} has {rank} axes, but its image lists {len(image_axes)}. Mend its metadata.")
        return replace(metadata, names=None)
    if (
        layout.zarr_format == 2
        and metadata.names
        and not layout.fill_value
        and is_image_level(store, len(layout.shape))
    ):
        return replace(metadata, layout=replace(layout, fill=None))
    return metadata


def axis_names(store: Store, metadata: Metadata) -> Names:
    return metadata.names or tuple(axis.get("name") for axis in _ome_axes(store, len(metadata.layout.shape)))


def axis_type(name: str | None) -> str:
    word = str(name).lower()
    return "time" if "time" in word.split("_") else _TYPES.get(word, "space")


def axis_types(store: Store, names: Names) -> tuple[str, ...]:
    """Time, channel or space. A stated type outranks a name."""
    stated = zip(_ome_axes(store, len(names)), names, strict=True)
    return tuple(str(axis.get("type") or axis_type(name)) for axis, name in stated)


def spatial_axes(types: Sequence[str]) -> tuple[bool, ...]:
    """False for time and channel, but an array is never left with no axis."""
    spatial = tuple(kind not in ("time", "channel") for kind in types)
    return spatial if any(spatial) else (True,) * len(types)


def _masked_value(metadata: Metadata) -> float | None:
    """The value that xarray and GDAL read as missing. In Zarr 2 that is the fill value itself."""
    layout, value = metadata.layout, metadata.attributes.get(_FILL)
    if (
        layout.zarr_format == 2
        and metadata.names is not None
        and layout.fill is not None
        and layout.dtype.kind in "iuf"
    ):
        value = layout.fill_value.item()
    elif value is None and "_CRS" in metadata.attributes and layout.fill_value and layout.dtype.kind in "iuf":
        value = layout.fill_value.item()  # GDAL's Zarr 3, which has 0 if there is none.
    elif isinstance(value, str):  # In Zarr 3, xarray stores a float as base64.
        with contextlib.suppress(ValueError, struct.error):
            (value,) = struct.unpack("<d", base64.b64decode(value, validate=True))
    return value if isinstance(value, int | float) else None


def nodata(metadata: Metadata) -> float | None:
    attributes, fill = metadata.attributes, metadata.layout.fill_value
    named = attributes.get("nodata")
    named = float(named) if isinstance(named, str) and named in ("NaN", "Infinity", "-Infinity") else named
    candidates = _masked_value(metadata), attributes.get("missing_value"), named
    stated = (value for value in (*candidates, math.nan if fill != fill else None) if isinstance(value, int | float))
    return next((value for value in stated if holds(metadata.layout.dtype, value)), None)


def with_nodata(metadata: Metadata, value: float | None) -> Metadata:
    """As if the array had stated this no-data value, in place of its own."""
    layout, stated = metadata.layout, {} if value is None else {_FILL: value}
    if layout.zarr_format == 2 and metadata.names is not None:
        layout = replace(layout, fill=None if value is None else np.array(value, layout.dtype).tobytes())
    kept = {key: each for key, each in metadata.attributes.items() if key not in (_FILL, "missing_value", "nodata")}
    return Metadata(layout, metadata.names, kept | stated)


def holds(dtype: np.dtype[Any], value: float) -> bool:
    """Whether a real type has this value, or for a floating one something near it."""
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0


def inherit(source: Metadata, layout: Layout, missing: float | None, effect: Effect) -> Metadata:
    """An output's metadata, such that readers take the same cells for missing as in the source, or none.

    `missing` is the value that those cells now have.
    """
    keeps_meaning = effect.keeps_meaning
    attributes = {
        key: value
        for key, value in source.attributes.items()
        if _PLACE.fullmatch(key) or effect.keeps_values or (keeps_meaning and not is_statistic(key))
    }
    attributes.pop(CATEGORICAL, None)
    attributes |= {CATEGORICAL: True} if effect.categorical else {}
    masked = _masked_value(source) if keeps_meaning else missing
    if missing is not None and not keeps_meaning:  # So that chunks with no data are left out.
        layout = replace(layout, fill=np.array(missing, layout.dtype).tobytes())
    named = source.names is not None and None not in source.names
    if layout.zarr_format == 2 and named and layout.dtype.kind in "iuf":
        attributes.pop(_FILL, None)
        with np.errstate(all="ignore"):
            fill = layout.fill_value if masked is None else np.array(masked).astype(layout.dtype)
        layout = replace(layout, fill=fill.tobytes() if fill == masked or fill != fill else None)
    elif masked is not None and not (keeps_meaning and source.layout.zarr_format == 3 and _FILL not in attributes):
        as_text = layout.zarr_format == 3 and layout.dtype.kind == "f"
        attributes[_FILL] = base64.b64encode(struct.pack("<d", masked)).decode() if as_text else masked
    return Metadata(layout, source.names, portable(attributes))


def is_statistic(attribute: str) -> bool:
    """Whether it tells which values occur, so that any change to them makes it untrue."""
    return bool(_STATISTIC.fullmatch(attribute))


def portable(attributes: Document) -> Document:
    """Without the bare NaN and Infinity that Python writes, which are not JSON. They become text."""

    def spelled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spelled(each) for key, each in value.items()}
        if isinstance(value, list):
            return [spelled(each) for each in value]
        return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value

    result: Document = spelled(attributes)
    for key in (_FILL, "missing_value"):  # xarray would compare the values with that text.
        if isinstance(attributes.get(key), float) and isinstance(result[key], str):
            result.setdefault("nodata", result.pop(key))
    return result


def placing(metadata: Metadata) -> Document:
    """The attributes that say where the cells are."""
    return {name: value for name, value in metadata.attributes.items() if _PLACE.fullmatch(name)}


def decoding(metadata: Metadata) -> Document:
    """The attributes that say what stored values stand for."""
    return {name: metadata.attributes[name] for name in _DECODING if name in metadata.attributes}
