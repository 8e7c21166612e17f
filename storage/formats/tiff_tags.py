"""What a TIFF's tags say about its axes and its pixels' size."""

from typing import Any
from xml.etree import ElementTree

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import is_number
from tilewright.storage.formats.geotiff_attributes import page_attributes

# The attribute of OME-XML's Pixels element that has the step along each axis.
_OME_SIZE_FIELDS = {"t": "TimeIncrement", "z": "PhysicalSizeZ", "y": "PhysicalSizeY", "x": "PhysicalSizeX"}
# OME's symbols for ImageJ's units. ImageJ writes what is not ASCII as an escape.
_IMAGEJ_UNITS = {
    "um": "µm",
    "micron": "µm",
    "microns": "µm",
    r"\u00B5m": "µm",
    r"\u00C5": "Å",
    "sec": "s",
    "msec": "ms",
}


def axis_names(series: Any, *, is_geotiff: bool) -> list[str]:
    """The names of an image's axes, in the file's order. Of two that would have one name, the last keeps it."""
    names: list[str] = []
    for axis, (code, long_name) in reversed(list(enumerate(zip(series.axes, series.dims, strict=True)))):
        name = _axis_name(code, long_name, series.axes, is_geotiff)
        names.append(f"dim_{axis}" if name in names else name)
    return names[::-1]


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
    """The Zarr attributes for an image: its no-data value, scale and offset, georeferencing and pixel size."""
    tags = series.keyframe.tags
    attributes = page_attributes(series.keyframe)
    if series.kind == "ome":
        attributes |= _ome_pixel_sizes(file.ome_metadata, file.series.index(series))
    elif series.kind == "imagej":
        attributes |= _imagej_pixel_sizes(file.imagej_metadata or {}, tags, axis_names(series, is_geotiff=False))
    return attributes


def _ome_pixel_sizes(xml: str, image_number: int) -> Document:
    """The attributes for the pixel size and time step that OME-XML states for one of its images."""
    pixels = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")[image_number]
    fields = {axis: field for axis, field in _OME_SIZE_FIELDS.items() if pixels.get(field)}
    sizes = {axis: float(pixels.attrib[field]) for axis, field in fields.items()}
    units = {axis: pixels.get(f"{field}Unit", "s" if axis == "t" else "µm") for axis, field in fields.items()}
    return {"pixel_size": sizes, "pixel_size_units": units} if sizes else {}


def _imagej_pixel_sizes(imagej: Document, tags: Any, axes: list[str]) -> Document:
    """The attributes for the pixel size and time step that ImageJ states.

    ImageJ leaves out a spacing of 1, and the unit of an image that is not calibrated.
    """
    steps = {"t": (imagej.get("finterval", 0), imagej.get("tunit", "s"))}  # A size and a unit for each axis.
    default_unit = imagej.get("unit", "pixel")
    if default_unit not in ("pixel", "pixels"):
        steps["z"] = imagej.get("spacing", 1), imagej.get("zunit", default_unit)
        for axis in "yx":
            pixels, length = tags.valueof(f"{axis.upper()}Resolution", (0, 0))
            steps[axis] = (length / pixels if pixels else 0), imagej.get(f"{axis}unit", default_unit)
    sizes, units = {}, {}
    for axis, (size, unit) in steps.items():
        if axis in axes and is_number(size) and size > 0:
            sizes[axis] = float(size)
            units[axis] = _IMAGEJ_UNITS.get(unit, unit)
    return {"pixel_size": sizes, "pixel_size_units": units} if sizes else {}
