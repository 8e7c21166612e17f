"""Which of a source's attributes still hold for a result, and the attributes that Tilewright adds."""

import base64
import json
import math
import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Document, Metadata, Names
from tilewright.storage.conventions.axes import (
    image_around,
    is_image_level,
)
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import FILL_VALUE, masked_value
from tilewright.storage.stores.store import Store

CATEGORICAL = "categorical"  # An attribute: the values name classes or objects, so they must not be averaged.
_DECODING = (FILL_VALUE, "missing_value", "nodata", "scale_factor", "add_offset", "units", "calendar")
# Where the cells are, which no step changes.
_PLACE = re.compile(
    r"_CRS|AREA_OR_POINT|coordinates|grid_mapping|crs|crs_wkt|spatial_ref|esri_pe_string|transform|GeoTransform"
    r"|zarr_conventions|(proj|spatial):.*|pixel_size(_units)?"
)
_STATISTIC = re.compile(r"actual_(range|min|max)|(data_)?(min|max|mean)|statistics(_.*)?|histogram|flag_.*", re.I)


ATTRIBUTE = "tilewright"


def is_categorical(store: Store, metadata: Metadata) -> bool:
    if metadata.layout.dtype.kind not in "iu":
        return False
    return metadata.attributes.get(CATEGORICAL) is True or "image-label" in image_around(store)[0]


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


def inherit(source: Metadata, layout: Layout, result: ArrayDescription) -> Metadata:
    """An output's metadata, such that readers take the same cells for missing as in the source, or none."""
    keeps_meaning, missing = result.source_units, result.nodata
    attributes = {
        key: value
        for key, value in source.attributes.items()
        if _PLACE.fullmatch(key) or result.source_values or (keeps_meaning and not is_statistic(key))
    }
    attributes.pop(CATEGORICAL, None)
    attributes |= {CATEGORICAL: True} if result.categorical else {}
    masked = masked_value(source) if keeps_meaning else missing
    if missing is not None and not keeps_meaning:  # So that chunks with no data are left out.
        layout = replace(layout, fill=np.array(missing, layout.dtype).tobytes())
    named = source.names is not None and None not in source.names
    if layout.zarr_format == 2 and named and layout.dtype.kind in "iuf":
        attributes.pop(FILL_VALUE, None)
        with np.errstate(all="ignore"):
            fill = layout.fill_value if masked is None else np.array(masked).astype(layout.dtype)
        layout = replace(layout, fill=fill.tobytes() if fill == masked or fill != fill else None)
    elif masked is not None and not (keeps_meaning and source.layout.zarr_format == 3 and FILL_VALUE not in attributes):
        as_text = layout.zarr_format == 3 and layout.dtype.kind == "f"
        attributes[FILL_VALUE] = base64.b64encode(struct.pack("<d", masked)).decode() if as_text else masked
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
    for key in (FILL_VALUE, "missing_value"):  # xarray would compare the values with that text.
        if isinstance(attributes.get(key), float) and isinstance(result[key], str):
            result.setdefault("nodata", result.pop(key))
    return result


def placing(metadata: Metadata) -> Document:
    """The attributes that say where the cells are."""
    return {name: value for name, value in metadata.attributes.items() if _PLACE.fullmatch(name)}


def decoding(metadata: Metadata) -> Document:
    """The attributes that say what stored values stand for."""
    return {name: metadata.attributes[name] for name in _DECODING if name in metadata.attributes}
