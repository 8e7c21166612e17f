"""Which of a source's attributes still hold for a result, and the attributes that Tilewright adds.

- The CRS, `coordinates`, `grid_mapping` and `AREA_OR_POINT` always hold.
- Statistics, such as `actual_range`, hold while the values are all the source's: after `copy`, `transpose` or a
  widening `cast`.
- `flag_*` also hold after steps that only pick among the values, such as `select`, the rank filters, and `downsample`
  unless it takes the mean.
- Units, scale, offset, valid range and all others also hold after steps that keep the units, such as smoothing,
  resampling and a mean.
"""

import json
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.base64_float import encode_base64_float
from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import AxisNames, Metadata
from tilewright.storage.conventions.axes import enclosing_image, is_image_level
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE, NODATA_ATTRIBUTES, masked_value, not_a_time
from tilewright.storage.conventions.packing import PACKING_ATTRIBUTES, UNPACKED_DTYPE_ATTRIBUTE
from tilewright.storage.conventions.raster_attributes import without_stale_storage
from tilewright.storage.stores.store import Store

# The attribute that marks an array or a group as Tilewright's output, and holds its state.
TILEWRIGHT_ATTRIBUTE = "tilewright"
# The attribute that says that the values name classes or labelled objects, so they must not be averaged.
CATEGORICAL_ATTRIBUTE = "categorical"

# The attributes that say what stored values stand for.
_DECODING_ATTRIBUTES = (*NODATA_ATTRIBUTES, "scale_factor", "add_offset", "units", "calendar")
# The attributes that, by the CF conventions, speak of the stored numbers of packed data.
_STORED_UNIT_ATTRIBUTES = (*PACKING_ATTRIBUTES, "valid_min", "valid_max", "valid_range")
_NO_UNITS = ("", "1", "-", "none", "n/a", "na", "unitless", "dimensionless", "flag", "class", "category")
# The attributes that say where the pixels are, which no change to their values affects.
_SPATIAL_ATTRIBUTE = re.compile(
    r"_CRS|AREA_OR_POINT|coordinates|grid_mapping|crs|crs_wkt|spatial_ref|esri_pe_string|transform|GeoTransform"
    r"|gcps|rpcs|zarr_conventions|(proj|spatial):.*|pixel_size(_units)?"
)
_STATISTIC_ATTRIBUTE = re.compile(
    r"actual_(range|min|max)|(data_)?(min|max|mean)|statistics(_.*)?|histogram|flag_.*", re.IGNORECASE
)


def is_categorical(store: Store, metadata: Metadata) -> bool:
    """Whether an array holds labels: integers that are marked so, or that are part of an OME-Zarr label image."""
    if metadata.layout.dtype.kind not in "iu":
        return False
    return metadata.attributes.get(CATEGORICAL_ATTRIBUTE) is True or "image-label" in enclosing_image(store).ome


def has_flags(attributes: Document) -> bool:
    """Whether an array holds CF flags or classes. A quantity with units may only list its special values that way."""
    is_quantity = str(attributes.get("units", "")).strip().lower() not in _NO_UNITS
    return not is_quantity and ("flag_values" in attributes or "flag_masks" in attributes)


def apply_image_conventions(store: Store, metadata: Metadata, image_axes: AxisNames | None) -> Metadata:
    """A source's metadata, changed so that xarray's rule for no-data does not apply to an OME-Zarr image.

    By that rule, the fill value of a Zarr 2 array with named axes means missing. But an image's fill value is a dark
    pixel, though its writer may have named the axes for xarray.
    `image_axes` is set if the source is given as a whole image, rather than as one of its levels.
    """
    layout = metadata.layout
    rank = len(layout.shape)
    if image_axes is not None:  # The result is an image too, whose group names the axes.
        if len(image_axes) != rank:
            raise RefusedError(f"{store} has {rank} axes, but its image lists {len(image_axes)}. Mend its metadata.")
        return replace(metadata, names=None)
    if layout.zarr_format == 2 and metadata.names and not layout.fill_value and is_image_level(store, rank):
        return replace(metadata, layout=replace(layout, fill=None))
    return metadata


def inherit_metadata(source: Metadata, layout: Layout, result: ArrayDescription) -> Metadata:
    """An output's metadata: its layout, and those of the source's attributes that still hold.

    The no-data value is stated such that readers take the same elements for missing as in the source, or none.
    """
    attributes = {key: value for key, value in source.attributes.items() if _still_holds(key, result)}
    attributes.pop(CATEGORICAL_ATTRIBUTE, None)
    if result.categorical:
        attributes[CATEGORICAL_ATTRIBUTE] = True
    if "cell_methods" in attributes:  # CF reads it as all that was done to the values, in order.
        attributes["cell_methods"] = " ".join([str(attributes["cell_methods"]), *result.cell_methods])
    attributes = without_stale_storage(attributes, keeps_type=layout.dtype == source.layout.dtype)

    has_named_axes = source.names is not None and None not in source.names
    keeps_nodata = result.source_units and result.source_nodata
    if keeps_nodata:
        nodata = masked_value(source)
        if nodata is None and layout.dtype.kind == "f" and result.nodata == not_a_time(source):
            nodata = result.nodata  # Among floats, xarray does not know that number.
    else:
        nodata = result.nodata
        if result.more_nodata:
            attributes["missing_value"] = list(result.more_nodata)
        if nodata is not None:  # So that chunks with no data are left out.
            layout = replace(layout, fill=np.array(nodata, layout.dtype).tobytes())
        elif not result.source_nodata:  # The source's fill value could be read as a no-data value.
            is_masked = layout.zarr_format == 2 and has_named_axes
            layout = replace(layout, fill=None if is_masked else bytes(layout.dtype.itemsize))

    if layout.zarr_format == 2 and has_named_axes and layout.dtype.kind in "iuf":
        attributes.pop(FILL_VALUE_ATTRIBUTE, None)
        layout = replace(layout, fill=_zarr2_fill(layout, nodata))
    elif layout.zarr_format == 2 and has_named_axes and result.is_variable:  # xarray would mask False, or a complex 0.
        if (source.layout.zarr_format, source.layout.dtype) != (2, layout.dtype):
            layout = replace(layout, fill=_zarr2_fill(layout, None))
    elif nodata is not None:
        # GDAL's Zarr 3 states the value as its fill value alone, and then so does the output.
        stated_by_fill = keeps_nodata and source.layout.zarr_format == 3 and FILL_VALUE_ATTRIBUTE not in attributes
        if not stated_by_fill:
            attributes[FILL_VALUE_ATTRIBUTE] = _encode_fill_attribute(layout, nodata)
    return Metadata(layout, source.names, json_safe(attributes))


def with_rest_missing(result: ArrayDescription, source: Metadata, *, is_image: bool) -> ArrayDescription:
    """The description of a result that is computed only in part, such that the rest reads as missing where it can.

    An image has no no-data value, and neither do labels or integers whose source has none. Their rest is the fill.
    """
    is_variable = source.names is not None and None not in source.names and not is_image
    if result.nodata is None:
        has_nan = result.dtype.kind == "f" and (is_variable or not result.source_packing)
        return replace(result, nodata=math.nan, source_nodata=False) if has_nan else result
    fill = source.layout.fill_value
    fill_is_missing = fill != fill or fill == np.array(result.nodata, result.dtype)
    return result if fill_is_missing else replace(result, source_nodata=False)


def _still_holds(attribute: str, result: ArrayDescription) -> bool:
    """Whether an attribute of the source is true of the result."""
    if attribute == UNPACKED_DTYPE_ATTRIBUTE or (attribute in NODATA_ATTRIBUTES and not result.source_nodata):
        return False
    if attribute in _STORED_UNIT_ATTRIBUTES and not result.source_packing:
        return False
    if attribute == "channel_names":  # They depend on the axes alone, so `regridded` has dropped any that are untrue.
        return True
    if _SPATIAL_ATTRIBUTE.fullmatch(attribute) or result.source_values:
        return True
    if result.flags and attribute.startswith("flag_"):
        return True
    return result.source_units and not is_statistic(attribute)


def _zarr2_fill(layout: Layout, nodata: float | None) -> bytes | None:
    """The fill value for a Zarr 2 array with named axes, which xarray reads as missing.

    It is the no-data value if the type holds that, or NaN. Any other would mask real values, so it is then null.
    """
    with np.errstate(all="ignore"):
        fill = layout.fill_value if nodata is None else np.array(nodata).astype(layout.dtype)
    return fill.tobytes() if fill == nodata or np.isnan(fill) else None


def _encode_fill_attribute(layout: Layout, nodata: float) -> float | str:
    """A no-data value as xarray stores it in `_FillValue`. In Zarr 3, a float is base64."""
    if layout.zarr_format == 3 and layout.dtype.kind == "f":
        return encode_base64_float(nodata)
    return nodata


def is_statistic(attribute: str) -> bool:
    """Whether an attribute tells which values occur, so that any change to them makes it untrue."""
    return bool(_STATISTIC_ATTRIBUTE.fullmatch(attribute))


def json_safe(attributes: Document) -> Document:
    """The attributes with NaN and Infinity as text. Python would write them bare, which is not JSON."""
    safe: Document = _non_finite_as_text(attributes)
    for key in (FILL_VALUE_ATTRIBUTE, "missing_value"):  # xarray would compare the values with that text.
        if isinstance(attributes.get(key), float) and isinstance(safe[key], str):
            safe.setdefault("nodata", safe.pop(key))
        elif isinstance(attributes.get(key), list):
            safe[key] = [item for item in safe[key] if not isinstance(item, str)]
    return safe


def _non_finite_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _non_finite_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_non_finite_as_text(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def spatial_attributes(metadata: Metadata) -> Document:
    """The attributes that say where the pixels are, such as the CRS and the pixel size."""
    return {name: value for name, value in metadata.attributes.items() if _SPATIAL_ATTRIBUTE.fullmatch(name)}


def decoding_attributes(metadata: Metadata) -> Document:
    """The attributes that say what stored values stand for, such as the scale and the no-data value."""
    return {name: metadata.attributes[name] for name in _DECODING_ATTRIBUTES if name in metadata.attributes}
