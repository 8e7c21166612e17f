"""Rewrites a source's OME-Zarr metadata and OME-XML so that they describe a result."""

import itertools
import posixpath
import re
from typing import Any

import numpy as np

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import without_grid
from tilewright.storage.conventions.axes import multiscale_axes
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement

COLLECTION_KEY = "bioformats2raw.layout"  # The attribute that marks a group as a collection of images.

# The attributes that OME-Zarr defines.
_OME_KEYS = ("multiscales", "omero", "image-label", "plate", "well", "series", COLLECTION_KEY)
# OME-XML's name for each of NumPy's types that it can state.
_PIXEL_TYPES = {
    **{name: name for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")},
    "bool": "bit",
    "float32": "float",
    "float64": "double",
    "complex64": "complex",
    "complex128": "double-complex",
}
# The colours of channels, in Fiji's order. A channel that is named as a colour gets that one.
_COLOURS = {
    "red": "FF0000",
    "green": "00FF00",
    "blue": "0000FF",
    "gray": "FFFFFF",
    "cyan": "00FFFF",
    "magenta": "FF00FF",
    "yellow": "FFFF00",
}
_PIXELS_TAG = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")
_TYPE_ATTRIBUTE = re.compile(rb"""(?<=\s)Type=["'][^"']*["']""")
_SIGNIFICANT_BITS_ATTRIBUTE = re.compile(rb"""\sSignificantBits=["']\d+["']""")


def image_attributes(source: Document, output: OutputDescription) -> Document:
    """The attributes of an output image's group, from those of the source's. Both are as version 0.4 has them."""
    multiscale = _output_multiscale(source["multiscales"][0], output)
    array = output.array
    attributes = {key: value for key, value in source.items() if array.source_units and key != "omero"}
    if array.from_source.changes:
        attributes = without_grid(attributes)
    if not array.source_values:
        attributes.pop("image-label", None)
    if array.categorical:
        attributes.setdefault("image-label", {})
    if output.is_label_image:  # Display settings would make viewers draw it as intensities.
        inherited = attributes.get("image-label")
        label = (inherited if isinstance(inherited, dict) else {}) | {"source": {"image": "../../"}}
        return {"image-label": label, "multiscales": [multiscale]}
    if omero := _inherited_omero(source.get("omero", output.omero), output) or _named_channels(output):
        attributes["omero"] = omero
    return attributes | {"multiscales": [multiscale]}


def _inherited_omero(omero: Any, output: OutputDescription) -> Any:
    """The source's display settings as they hold for the output. None if its channels may be others."""
    array, regrid = output.array, output.array.from_source
    channels = output.source_channels
    if channels is None or any(axis.origin is None for axis in regrid.axes):
        return None
    if not isinstance(omero, dict):
        return omero
    if not channels.is_unchanged:
        kept = channels.taken(omero["channels"]) if isinstance(omero.get("channels"), list) else None
        if kept is None:
            return None
        omero = omero | {"channels": kept}
    if isinstance(defaults := omero.get("rdefs"), dict) and None in regrid.result_axes:
        gone = {f"default{name}" for name in "ZT" if name.lower() not in array.axes}
        omero = omero | {"rdefs": {key: 0 if key in gone else value for key, value in defaults.items()}}
    if not array.source_units:
        window = _display_window(output)
        omero = omero | {"channels": [channel | {"window": window} for channel in omero.get("channels", [])]}
    for name, axis in zip(array.axes, regrid.axes, strict=True):
        key, defaults = f"default{str(name).upper()}", omero.get("rdefs")  # The plane that a viewer shows first.
        if isinstance(defaults, dict) and isinstance(defaults.get(key), int):
            plane = axis.span(defaults[key], defaults[key] + 1)[0]
            omero = omero | {"rdefs": defaults | {key: min(plane, axis.length - 1) if axis.length else plane}}
    return omero


def _named_channels(output: OutputDescription) -> Document | None:
    """Display settings that give the channels their names, or None if they have none.

    Each channel must have a colour: the one that it is named as, or else the next in Fiji's order. A lone one is white.
    """
    names = output.channel_names
    if not names:
        return None
    colours = itertools.cycle(_COLOURS.values() if len(names) > 1 else ["FFFFFF"])
    channels = [
        {"label": name, "color": _COLOURS.get(name.lower(), colour), "window": _display_window(output), "active": True}
        for name, colour in zip(names, colours, strict=False)
    ]
    return {"channels": channels}


def _output_multiscale(source: Document, output: OutputDescription) -> Document:
    """The output's entry of "multiscales". It has the source's full resolution, and none of its lower ones."""
    axes = multiscale_axes(source)
    full_resolution = source["datasets"][0]
    path = full_resolution["path"].removeprefix("./")
    unit_scale = {"coordinateTransformations": [{"type": "scale", "scale": [1.0] * len(axes)}]}
    # These two say how the source's lower resolutions were made.
    multiscale = {key: value for key, value in source.items() if key not in ("type", "metadata")}
    multiscale["axes"] = axes
    multiscale["datasets"] = [unit_scale | full_resolution | {"path": path}]
    if output.placement:
        if not output.placement.image_transform:
            multiscale.pop("coordinateTransformations", None)
        multiscale |= _placement_fields(output, output.placement, path)
    return multiscale


def _placement_fields(output: OutputDescription, placement: Placement, path: str) -> Document:
    """The fields of a multiscale that place the full resolution, which is at `path`, and the pyramid beside it."""
    placements = {path: placement}
    for level in output.levels:
        placements[posixpath.join(posixpath.dirname(path), level.name)] = level.placement
    datasets = [
        {"path": level_path, "coordinateTransformations": level_placement.level_transform.to_ome()}
        for level_path, level_placement in placements.items()
    ]
    fields: Document = {"axes": list(placement.axes), "datasets": datasets}
    if output.levels:
        fields["type"] = output.method
    if placement.image_transform:
        fields["coordinateTransformations"] = placement.image_transform.to_ome()
    return fields


def _display_window(output: OutputDescription) -> Document:
    """A display window for values that are not known yet: 0 to 1 for floats and masks, or else the type's range."""
    dtype = output.metadata.layout.dtype
    if dtype.kind in "iu" and not output.array.binary:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = 0, 1
    return {"min": low, "max": high, "start": low, "end": high}


def with_ome_version(attributes: Document, zarr_format: int) -> Document:
    """A group's attributes in the version of OME-Zarr that goes with a Zarr format.

    Zarr 2 goes with 0.4, which has a version in each part. Zarr 3 goes with 0.5, which has one, and a namespace.
    """
    ome = {key: _with_part_version(value, zarr_format) for key, value in attributes.items() if key in _OME_KEYS}
    others = {key: value for key, value in attributes.items() if key not in _OME_KEYS}
    if zarr_format != 3 or not ome:
        return others | ome
    if "plate" in ome:  # Readers of plates still look for a version here.
        ome["plate"]["version"] = "0.5"
    return others | {"ome": {"version": "0.5", **ome}}


def _with_part_version(part: Any, zarr_format: int) -> Any:
    """One of OME-Zarr's attributes, with the version 0.4 in it for Zarr 2, and with none for Zarr 3."""
    if isinstance(part, list):
        return [_with_part_version(item, zarr_format) for item in part]
    if not isinstance(part, dict):
        return part
    unversioned = {key: value for key, value in part.items() if key != "version"}
    return unversioned | {"version": "0.4"} if zarr_format == 2 else unversioned


def retype_ome_xml(xml: bytes, dtypes: list[str], *, keeps_units: bool) -> bytes | None:
    """OME-XML with the pixel types of the results, one for each image, or None if it cannot state them.

    It cannot state 64-bit integers or float16.
    """
    if not set(dtypes) <= set(_PIXEL_TYPES):
        return None
    if len(set(dtypes)) > 1 and len(_PIXELS_TAG.findall(xml)) != len(dtypes):  # There is no telling which has which.
        return None
    remaining_dtypes = itertools.cycle(dtypes)

    def retype(match: re.Match[bytes]) -> bytes:
        tag = _TYPE_ATTRIBUTE.sub(f'Type="{_PIXEL_TYPES[next(remaining_dtypes)]}"'.encode(), match[0])
        return tag if keeps_units else _SIGNIFICANT_BITS_ATTRIBUTE.sub(b"", tag)

    return _PIXELS_TAG.sub(retype, xml)
