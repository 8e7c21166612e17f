"""A pyramidal OME-TIFF, written by tifffile. Each plane has its lower resolutions in SubIFDs."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tilewright.core.grid import Box
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import is_number
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.units import ome_unit
from tilewright.storage.export.file_format import Advance, FileFormat, tiff_writer, write_level
from tilewright.storage.export.image import Image, Values, import_library, require_one_long_axis
from tilewright.storage.export.spool import Spool

_SUBSTITUTE_TYPES = {"bool": "uint8", "float16": "float32", "int64": "int32", "uint64": "uint32"}
_ABSTRACT_LENGTHS = ("pixel", "reference frame")
_ANNOTATION_KEYS = {"scale": "scale_factor", "offset": "add_offset", "unittype": "units"}


class _Spacing(NamedTuple):
    """Where the pixels lie along one axis."""

    size: float
    origin: float  # The centre of the array's first pixel.
    unit: str | None


@dataclass(frozen=True)
class OmeTiff(FileFormat):
    """An OME-TIFF with the axes T, C, Z, Y and X.

    An OME-Zarr scale or `pixel_size` becomes the physical sizes and the time increment. A length with no unit is in
    `reference frame`. A translation or a region becomes each plane's position. A no-data value, scale, offset and units
    go into a map annotation, and GDAL's tags. RGB becomes three channels.
    """

    name: ClassVar[str] = "ome-tiff"
    title: ClassVar[str] = "OME-TIFF"
    deflate_level: ClassVar[int] = 6

    shape: tuple[int, ...]
    metadata: Document  # As tifffile takes it, but for the planes' positions.
    positions: dict[str, _Spacing]  # By the letter of each axis along which the file does not begin at 0.

    @classmethod
    def of(cls, image: Image, placement: Placement | None) -> "OmeTiff":
        """The file for an image. `placement` is given if that is a level of an OME-Zarr image."""
        import_library("tifffile")
        values = Values.of(image, _SUBSTITUTE_TYPES)
        groups = _group_axes(image)
        shape = tuple(math.prod(image.box.shape[axis] for axis in axes) for axes in groups.values())
        metadata: Document = {"axes": "".join(groups)}
        positions = {}
        notes = []
        for letter in "TZYX":
            if not groups[letter]:
                continue
            axis = max(groups[letter], key=image.box.shape.__getitem__)
            spacing = _spacing(image, axis, placement)
            if spacing is None:
                continue
            unit = _symbol(spacing.unit, "duration" if letter == "T" else "length")
            if unit is None or not spacing.size > 0:
                stated = f"{spacing.size:g} {spacing.unit or 'with no unit'}"
                notes.append(f"OME-TIFF cannot state the step along {image.axis_name(axis)}, which is {stated}.")
                continue
            field = "TimeIncrement" if letter == "T" else f"PhysicalSize{letter}"
            metadata |= {field: spacing.size, f"{field}Unit": unit}
            if origin := spacing.origin + image.box.start[axis] * spacing.size:
                positions[letter] = _Spacing(spacing.size, origin, unit)
        if channels := _channels(image, groups["C"]):
            metadata["Channel"] = channels
        annotations = {_ANNOTATION_KEYS[role]: str(value) for role, value in values.scaling.items()}
        if values.nodata is not None:
            annotations["_FillValue"] = str(values.nodata)
        if annotations:
            metadata["MapAnnotation"] = annotations
        return cls(values, (*groups["T"], *groups["C"], *groups["Z"]), tuple(notes), shape, metadata, positions)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip("tczyx", self.shape, strict=True))

    def write(self, spool: Spool, release: Callable[[], None], folder: str, advance: Advance) -> str:
        path = os.path.join(folder, "image.ome.tif")
        planes = self.shape[:3]
        metadata = self.metadata | ({"Plane": self._plane_positions()} if self.positions else {})
        tags = self.values.gdal_tags([None])
        with tiff_writer(path, spool, ome=True) as tiff:
            lower_levels = len(spool.shapes) - 1
            write_level(tiff, spool, 0, planes, advance, subifds=lower_levels, metadata=metadata, extratags=tags)
            for level in range(1, len(spool.shapes)):
                write_level(tiff, spool, level, planes, advance, metadata=None, extratags=tags)
        return path

    def _plane_positions(self) -> list[Document]:
        """For each plane, the time and place of its first pixel."""
        planes = []
        for t, _, z in Box.whole(self.shape[:3]).indices():
            plane: Document = {}
            for letter, (size, origin, unit) in self.positions.items():
                field = "DeltaT" if letter == "T" else f"Position{letter}"
                plane |= {field: origin + size * {"T": t, "Z": z}.get(letter, 0), f"{field}Unit": unit}
            planes.append(plane)
        return planes


def _symbol(text: str | None, quantity: str) -> str | None:
    """OME-XML's symbol for a unit of length or of duration. None if it has none."""
    text = text or "reference frame"  # If none were stated, readers would assume µm.
    if quantity == "length" and text in _ABSTRACT_LENGTHS:
        return text
    unit = ome_unit(text)
    return unit.symbol if unit and unit.quantity == quantity else None


def _group_axes(image: Image) -> dict[str, list[int]]:
    """The array's axes that make each of OME's. Those with no name become Z, C and T, from the last."""
    row, column = image.plane_axes
    groups: dict[str, list[int]] = {"T": [], "C": [], "Z": [], "Y": [row], "X": [column]}
    unnamed = []
    for axis in image.other_axes:
        if image.array.axes[axis]:
            groups[{"time": "T", "channel": "C"}.get(image.array.types[axis], "Z")].append(axis)
        else:
            unnamed.append(axis)
    for axis in reversed(unnamed):
        groups[next((letter for letter in "ZC" if not groups[letter]), "T")].insert(0, axis)
    for letter in "TZ":  # Several of channels can share one, as do the colours of each of an image's channels.
        require_one_long_axis(image, groups[letter], f"OME's axis {letter}")
    return groups


def _spacing(image: Image, axis: int, placement: Placement | None) -> _Spacing | None:
    """The spacing along an axis, or None if the source states none."""
    if placement is None:
        sizes, units = (image.attributes.get(key) for key in ("pixel_size", "pixel_size_units"))
        name = image.array.axes[axis]
        if not isinstance(sizes, dict) or not is_number(sizes.get(name)):
            return None
        unit = units.get(name) if isinstance(units, dict) else None
        return _Spacing(float(sizes[name]), 0.0, str(unit) if unit else None)
    size, origin = placement.level_transform.scale[axis], placement.level_transform.translation[axis]
    if shared := placement.image_transform:
        size, origin = size * shared.scale[axis], origin * shared.scale[axis] + shared.translation[axis]
    unit = placement.axes[axis].get("unit")
    if not unit and size == 1:  # OME-Zarr must state a scale, and has this one where none is known.
        return None
    return _Spacing(size, origin, str(unit) if unit else None)


def _channels(image: Image, axes: list[int]) -> list[Document]:
    """The name and colour of each channel, as far as they are known. It is empty if nothing is."""
    if len(axes) != 1:
        return []
    channels = []
    for known in image.channels(axes[0]):
        channel: dict[str, Any] = {"Name": known["label"]} if "label" in known else {}
        if re.fullmatch("[0-9A-Fa-f]{6}", known.get("color", "")):
            channel["Color"] = int.from_bytes(bytes.fromhex(known["color"] + "FF"), signed=True)  # RGBA.
        channels.append(channel)
    return channels if any(channels) else []
