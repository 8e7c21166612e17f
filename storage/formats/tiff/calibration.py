"""What a microscope's TIFF says about the size of its pixels and the names of its channels."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import is_number
from tilewright.storage.conventions.units import unit_symbol

# The attribute of OME-XML's Pixels element that has the step along each axis.
_OME_SIZE_FIELDS = {"t": "TimeIncrement", "z": "PhysicalSizeZ", "y": "PhysicalSizeY", "x": "PhysicalSizeX"}
_OME_HEAD_CHARACTERS = 1 << 16  # Enough of the XML for its first image's sizes and channels.
# The symbol for each value of the tag ResolutionUnit. The last two are those of DNG, which tifffile writes too.
_RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "µm"}
# Programs write these resolutions when they know none.
_DEFAULT_PIXELS_PER_UNIT = {"in": (1, 72, 96), "cm": (1, 72, 72 / 2.54, 96 / 2.54)}
_NO_UNITS = ("", "pixel", "pixels", "px")
_FORMAT_1_SPELLINGS = ("um", "micron", "microns", r"\u00B5m", r"\u00C5")  # The units that it gave a symbol.
_MICRO_MANAGER_TAG = 51123

_Steps = dict[str, tuple[Any, str]]  # A size and a unit for each axis, as the file has them.


class _Stated(NamedTuple):
    """What one kind of metadata says."""

    steps: _Steps
    channel_names: Any = None


def read_calibration(file: Any, series: Any, axes: Sequence[str]) -> Document:
    """The attributes for an image's pixel size, time step and channels' names. `axes` names the series' axes.

    Each comes from the first kind of metadata that states it.

    For sizes the order is OME-XML, Micro-Manager's summary, ImageJ's calibration, LSM's, MetaMorph's, Aperio's, and the
    resolution tags. Names come from the first four. Units become OME-XML's symbols, and no size is converted.
    """
    kinds = [_from_ome(file, series), _from_micro_manager(file, series, axes)]
    steps = _valid(kinds[1].steps) | _valid(kinds[0].steps)
    if not file.is_micromanager:  # Its other metadata has made-up sizes where the microscope is not calibrated.
        kinds += [_from_imagej(file, series, axes), _from_lsm(file, series, axes), _from_metamorph(file)]
        kinds += [_from_aperio(series), _from_resolution_tags(file, series)]
    for kind in kinds[2:]:
        has_plane = "x" in steps or "y" in steps
        steps = {axis: step for axis, step in _valid(kind.steps).items() if axis == "t" or not has_plane} | steps
    attributes = _size_attributes({axis: (size, unit_symbol(unit)) for axis, (size, unit) in steps.items()})
    count = series.shape[axes.index("c")] if "c" in axes else 1
    for _, names in kinds:
        if isinstance(names, list) and len(names) == count and any(names):
            return attributes | {"channel_names": [str(name) for name in names]}
    return attributes


def read_format_1_calibration(file: Any, series: Any, axes: Sequence[str]) -> Document:
    """The pixel size that a job of checkpoint format 1 knew, from which the levels of its pyramid follow."""
    steps: _Steps = {}
    if series.kind == "ome":
        steps = _from_ome(file, series).steps
    elif series.kind == "imagej":
        steps = _imagej_steps(file.imagej_metadata or {}, series, axes)
    return _size_attributes(
        {
            axis: (size, unit_symbol(unit) if unit in _FORMAT_1_SPELLINGS else unit)
            for axis, (size, unit) in _valid(steps).items()
        }
    )


def _valid(steps: _Steps) -> _Steps:
    """The steps that are positive numbers. Programs write 0 for one that they do not know."""
    valid: _Steps = {}
    for axis, (size, unit) in steps.items():
        with contextlib.suppress(TypeError, ValueError):
            if is_number(float(size)) and float(size) > 0:
                valid[axis] = float(size), str(unit)
    return valid


def _size_attributes(steps: _Steps) -> Document:
    axes = [axis for axis in "tzyx" if axis in steps]
    sizes, units = ({axis: steps[axis][part] for axis in axes} for part in (0, 1))
    return {"pixel_size": sizes, "pixel_size_units": units} if axes else {}


def _from_ome(file: Any, series: Any) -> _Stated:
    pixels = _ome_pixels(file, series)
    if pixels is None:
        return _Stated({})
    steps = {
        axis: (pixels.get(field), pixels.get(f"{field}Unit", "s" if axis == "t" else "µm"))
        for axis, field in _OME_SIZE_FIELDS.items()
    }
    return _Stated(steps, [each.get("Name") or each.get("Fluor") or "" for each in pixels.iterfind("{*}Channel")])


def _ome_pixels(file: Any, series: Any) -> ElementTree.Element | None:
    """The element of the OME-XML that describes a series.

    Where the XML did not make the series, as for a slice of a folder, that is the first, if all have the same sizes.
    """
    if series.kind == "ome":
        return ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")[int(file.series.index(series))]
    page = file.pages.first
    if not page.is_ome:
        return None
    sizes = set(re.findall(r"""(PhysicalSize[XYZ](?:Unit)?)=["']([^"']*)""", page.description))
    if len(sizes) != len(dict(sizes)):
        return None
    parser: Any = ElementTree.XMLPullParser(["start"])
    try:
        parser.feed(page.description[:_OME_HEAD_CHARACTERS])
        return next((element for _, element in parser.read_events() if element.tag.endswith("}Pixels")), None)
    except ElementTree.ParseError:
        return None


def _from_micro_manager(file: Any, series: Any, axes: Sequence[str]) -> _Stated:
    """What the summary of an acquisition says, and the metadata of its first plane."""
    plane = series.keyframe.tags.valueof(_MICRO_MANAGER_TAG)
    if not isinstance(plane, dict):
        return _Stated({})
    header = file.micromanager_metadata if series.kind in ("mmstack", "ndtiff") else None
    summary = (header or {}).get("Summary") or {}
    size = plane.get("PixelSizeUm") or summary.get("PixelSize_um")
    steps: _Steps = {"y": (size, "µm"), "x": (size, "µm")}
    if "z" in axes:
        # The step is negative for a stack taken downwards.
        steps["z"] = str(summary.get("z-step_um")).removeprefix("-"), "µm"
    if "t" in axes and not summary.get("CustomIntervals_ms"):
        steps["t"] = summary.get("Interval_ms"), "ms"
    return _Stated(steps, summary.get("ChNames"))


def _from_imagej(file: Any, series: Any, axes: Sequence[str]) -> _Stated:
    imagej = file.imagej_metadata or {}
    if not imagej:
        return _Stated({})
    steps = _imagej_steps(imagej, series, axes)
    if "x" in steps and unit_symbol(steps["x"][1]) == "in" and _is_default(steps["x"][0], "in"):
        steps = {axis: step for axis, step in steps.items() if axis == "t"}  # ImageJ took it over from another file.
    return _Stated(steps, _imagej_channel_names(imagej) if series.kind == "imagej" else None)


def _imagej_steps(imagej: Document, series: Any, axes: Sequence[str]) -> _Steps:
    """ImageJ leaves out a spacing of 1, and the unit of an image that is not calibrated."""
    steps = {"t": (imagej.get("finterval"), str(imagej.get("tunit", "s")))}
    unit = str(imagej.get("unit", ""))
    if unit.lower() not in _NO_UNITS:
        steps["z"] = imagej.get("spacing", 1), str(imagej.get("zunit", unit))
        steps |= {axis: (_pixel_length(series, axis), str(imagej.get(f"{axis}unit", unit))) for axis in "yx"}
    return {axis: step for axis, step in steps.items() if axis in axes}


def _imagej_channel_names(imagej: Document) -> list[str] | None:
    """The labels of the planes, if each channel has one of its own throughout."""
    labels, count = imagej.get("Labels"), imagej.get("channels")
    if not isinstance(labels, list) or not isinstance(count, int) or count < 2 or len(labels) % count:
        return None
    labels = [str(label).partition("\n")[0].strip() for label in labels]
    names = labels[:count]
    is_own = len(set(names)) == count and labels == names * (len(labels) // count)
    return names if is_own and not re.match(r"c:\d+/\d+", names[0]) else None  # Bio-Formats only counts them.


def _from_lsm(file: Any, series: Any, axes: Sequence[str]) -> _Stated:
    """What a Zeiss LSM file says. Its lengths are in metres."""
    if series.kind != "lsm":
        return _Stated({})
    info = file.lsm_metadata
    steps: _Steps = {axis: (f"{info.get(f'VoxelSize{axis.upper()}', 0) * 1e6:.15g}", "µm") for axis in "zyx"}
    steps["t"] = info.get("TimeIntervall"), "s"
    names = (info.get("ChannelColors") or {}).get("ColorNames")
    return _Stated({axis: step for axis, step in steps.items() if axis in axes}, names)


def _from_aperio(series: Any) -> _Stated:
    """The microns per pixel in the description of an Aperio slide's full resolution."""
    is_scan = series.kind == "svs" and series.name == "Baseline"
    match = re.search(r"\|\s*MPP\s*=\s*([^|\s]+)", series.keyframe.description) if is_scan else None
    return _Stated({axis: (match[1].replace(",", "."), "µm") for axis in "yx"} if match else {})


def _from_metamorph(file: Any) -> _Stated:
    try:
        plane = (file.metaseries_metadata or {}).get("PlaneInfo", {})
    except ElementTree.ParseError:  # It writes users' notes into its XML as they are. The pixels do not depend on it.
        plane = {}
    unit = str(plane.get("spatial-calibration-units", ""))
    if not plane.get("spatial-calibration-state") or unit.lower() in _NO_UNITS:
        return _Stated({})
    return _Stated({axis: (plane.get(f"spatial-calibration-{axis}"), unit) for axis in "yx"})


def _from_resolution_tags(file: Any, series: Any) -> _Stated:
    """What TIFF's own tags say. Those of a map give the size of its print, and not of a pixel on the ground.

    72 or 96 dpi, or one pixel to the inch or centimetre, is a program's default and gives no size.
    """
    unit = _RESOLUTION_UNITS.get(series.keyframe.tags.valueof("ResolutionUnit"))
    lengths = {axis: _pixel_length(series, axis) for axis in "yx"}
    if unit is None or file.is_geotiff or any(_is_default(length, unit) for length in lengths.values()):
        return _Stated({})
    return _Stated({axis: (length, unit) for axis, length in lengths.items()})


def _pixel_length(series: Any, axis: str) -> float:
    """The length of a pixel by the tag XResolution or YResolution, or 0 if that is absent."""
    with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):
        pixels, length = series.keyframe.tags.valueof(f"{axis.upper()}Resolution")
        return float(length / pixels)
    return 0.0


def _is_default(length: float, unit: str) -> bool:
    return any(abs(length * pixels - 1) < 1e-3 for pixels in _DEFAULT_PIXELS_PER_UNIT.get(unit, ()))
