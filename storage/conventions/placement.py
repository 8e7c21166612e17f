"""Where an image's voxels lie, in the terms of OME-Zarr: its axes, and the size and centre of its first voxel."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Axis, Regrid, is_number
from tilewright.storage.conventions.axes import OTHER, ImageLevel, axis_type, enclosing_image, find_image_level
from tilewright.storage.conventions.axis_spellings import is_placeholder
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.units import ome_unit
from tilewright.storage.stores.store import Store

MICROMETRE = 1e-6  # In metres.
# The units of length that jobs of checkpoint format 1 knew, when they chose their pyramids' levels.
_FORMAT_1_UNITS = ("angstrom", "nanometer", "micrometer", "millimeter", "centimeter", "meter", "kilometer")
_FORMAT_1_SYMBOLS = ("Å", "nm", "µm", "mm", "cm", "m", "km")


@dataclass(frozen=True)
class Transform:
    """OME-Zarr's coordinate transformations, with a value for each axis."""

    scale: tuple[float, ...]  # The size of a voxel.
    translation: tuple[float, ...]  # The centre of the first voxel.
    states_translation: bool = True  # If not, that is 0 and is left out.

    @classmethod
    def from_ome(cls, transformations: list[Document] | None, rank: int) -> "Transform":
        """Parses a list of "coordinateTransformations". What it leaves out is the identity."""
        values = {}
        for transformation in transformations or ():
            if len(transformation) > 1:  # An identity has nothing but its type.
                kind = transformation["type"]
                values[kind] = tuple(map(float, transformation[kind]))
        transform = cls(values.get("scale", (1.0,) * rank), values.get("translation", (0.0,) * rank))
        if not len(transform.scale) == len(transform.translation) == rank:
            raise ValueError(f"it does not have {rank} values")
        return transform

    def to_ome(self) -> list[Document]:
        """The list of "coordinateTransformations" that states this transform."""
        scale = {"type": "scale", "scale": list(self.scale)}
        translation = {"type": "translation", "translation": list(self.translation)}
        return [scale, translation] if self.states_translation else [scale]

    def on_result_axes(self, regrid: Regrid) -> "Transform":
        """The same values for the axes that a result keeps, and the identity for its new ones."""
        return Transform(
            regrid.map_axes(self.scale, lambda axis: 1.0), regrid.map_axes(self.translation, lambda axis: 0.0)
        )

    def regridded(self, regrid: Regrid) -> "Transform":
        """The transform of a result's grid. The first voxel's corner moves only by each axis's shift."""
        old = self.on_result_axes(regrid)
        scale = tuple(size / axis.scale for size, axis in zip(old.scale, regrid.axes, strict=True))
        translation = tuple(
            centre + (new_size - old_size) / 2 + old_size * axis.shift
            for centre, old_size, new_size, axis in zip(old.translation, old.scale, scale, regrid.axes, strict=True)
        )
        return Transform(scale, translation)


@dataclass(frozen=True)
class Placement:
    """The axes and physical coordinates of one resolution of an image."""

    axes: tuple[Document, ...]  # As OME-Zarr has them: a name, and perhaps a type and a unit.
    level_transform: Transform  # The transform of this resolution alone.
    image_transform: Transform | None = None  # The transform that all the image's resolutions share, applied second.

    @classmethod
    def of_level(cls, level: ImageLevel) -> "Placement":
        """The placement that an OME-Zarr image states for one of its levels."""
        rank = len(level.axes)
        try:
            of_dataset = level.dataset.get("coordinateTransformations")
            of_multiscale = level.multiscale.get("coordinateTransformations")
            level_transform = Transform.from_ome(of_dataset, rank)
            image_transform = Transform.from_ome(of_multiscale, rank) if of_multiscale else None
        except (LookupError, TypeError, ValueError) as error:
            raise RefusedError(f"Cannot read the image's scale and translation ({error!r}). Mend them.") from None
        return cls(tuple(level.axes), level_transform, image_transform)

    @classmethod
    def of_array(cls, store: Store, metadata: Metadata, *, format_1: bool = False) -> "Placement":
        """The placement of any array: as the image around it says, or else as its own attributes do."""
        rank = len(metadata.layout.shape)
        if level := find_image_level(store, rank) or (None if format_1 else _find_level_of_0_6(store, rank)):
            return cls.of_level(level)
        sizes = _dict_or_empty(metadata.attributes.get("pixel_size"))
        units = _dict_or_empty(metadata.attributes.get("pixel_size_units"))
        axes, scale = [], []
        for name in metadata.names or (None,) * rank:
            axis: Document = {"name": name}
            size = float(sizes[name]) if is_number(sizes.get(name)) else 1.0
            unit = ome_unit(units.get(name))
            if unit and (not format_1 or units[name] in _FORMAT_1_SYMBOLS):
                axis["unit"] = unit.ome_name
                size *= unit.ome_multiple
            axes.append(axis)
            scale.append(size)
        return cls(tuple(axes), Transform(tuple(scale), (0.0,) * rank))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the axes."""
        return tuple(axis["name"] for axis in self.axes)

    @property
    def types(self) -> tuple[str, ...]:
        """The types of the axes, once `typed` has given each one."""
        return tuple(axis["type"] for axis in self.axes)

    def regridded(self, regrid: Regrid) -> "Placement":
        """The placement of the result that `regrid` leads to."""
        axes = regrid.map_axes(self.axes, lambda axis: {"name": axis.name})
        image_transform = self.image_transform.on_result_axes(regrid) if self.image_transform else None
        # Channels lie nowhere, so taking some of them moves nothing.
        in_place = tuple(
            Axis(axis.origin) if axis.picks and own.get("type", axis_type(own["name"])) == "channel" else axis
            for axis, own in zip(regrid.axes, axes, strict=True)
        )
        placement = Placement(axes, self.level_transform.regridded(replace(regrid, axes=in_place)), image_transform)
        for number, axis in enumerate(regrid.axes):
            if axis.size:
                placement = placement._with_size(number, axis.size)
        return placement

    @property
    def micrometres(self) -> tuple[float | None, ...]:
        """The size of a voxel along each axis that has a unit of length."""
        shared = self.image_transform.scale if self.image_transform else (1.0,) * len(self.axes)
        units = (ome_unit(axis.get("unit")) for axis in self.axes)
        return tuple(
            abs(size * factor) * (unit.size / MICROMETRE) if unit and unit.quantity == "length" else None
            for size, factor, unit in zip(self.level_transform.scale, shared, units, strict=True)
        )

    def _with_size(self, number: int, micrometres: float) -> "Placement":
        """This placement with another size of a voxel along one axis. A unit of length that it has stays."""
        axes, scale = list(self.axes), list(self.level_transform.scale)
        if stated := self.micrometres[number]:
            scale[number] = abs(scale[number]) * micrometres / stated
        else:
            axes[number] = axes[number] | {"unit": "micrometer"}
            scale[number] = micrometres / ((self.image_transform.scale[number] if self.image_transform else 1) or 1)
        return replace(self, axes=tuple(axes), level_transform=replace(self.level_transform, scale=tuple(scale)))

    def typed(self, array: ArrayDescription, *, format_1: bool = False) -> "Placement":
        """This placement of `array`, with a name and a type for each axis.

        An axis such as dim_0 counts as one with no name if it is not space, as in a TIFF that does not explain it.
        """
        unused_names = [name for name in "tczyx" if name not in self.names]
        axes = list(self.axes)
        for position in reversed(range(len(axes))):  # So that unnamed axes become x, y, z and so on, from the last.
            name, kind = axes[position]["name"], array.types[position]
            is_unexplained = kind == OTHER and is_placeholder(name) and "type" not in axes[position] and not format_1
            if is_unexplained and (other_names := [each for each in unused_names if each in "tc"]):
                name = other_names[-1]
                unused_names.remove(name)
                kind = axis_type(name)
            elif not name and unused_names:
                name = unused_names.pop()
                kind = axis_type(name)
            elif not name:
                name, kind = f"dim_{position}", "other"
            elif array.spatial[position] and kind not in ("time", "channel"):
                kind = "space"
            axes[position] = axes[position] | {"name": name, "type": axes[position].get("type") or kind}
        return replace(self, axes=tuple(axes))

    def downsampling_factors(self, shape: Shape, *, format_1: bool = False) -> Shape:
        """For each axis, 2 if a pyramid's next level halves it, and otherwise 1.

        It halves the spatial axes that bring its voxels closest to cubes.
        """
        image_scale = self.image_transform.scale if self.image_transform else (1.0,) * len(shape)
        # Sizes with no unit count as metres, so that slices at an unknown distance are left alone. If the plane's
        # unit is the unknown one, that would halve nothing but the slices.
        has_plane_unit = any(axis.get("unit") for axis in self.axes[-2:])
        voxel_sizes = []  # Infinite for an axis that cannot be halved.
        for axis, size, factor, length in zip(self.axes, self.level_transform.scale, image_scale, shape, strict=True):
            if axis["type"] == "space" and length > 1:
                unit = None if format_1 and axis.get("unit") not in _FORMAT_1_UNITS else ome_unit(axis.get("unit"))
                voxel_sizes.append(abs(size * factor) * (unit.size if unit and (has_plane_unit or format_1) else 1.0))
            else:
                voxel_sizes.append(math.inf)
        limit = math.sqrt(2) * min(voxel_sizes)  # A larger size is nearer to the doubled finest if it is left alone.
        return tuple(2 if size <= limit < math.inf else 1 for size in voxel_sizes)


def _find_level_of_0_6(store: Store, rank: int) -> ImageLevel | None:
    """What an image of OME-Zarr 0.6 says of an array that is one of its levels, in the terms of version 0.4."""
    ome, path = enclosing_image(store)
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
        for multiscale in ome["multiscales"]:
            systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
            for dataset in multiscale["datasets"]:
                (transformation,) = dataset["coordinateTransformations"]
                output = transformation["output"]
                axes = systems[output["name"] if isinstance(output, dict) else output]
                if dataset["path"] == path and len(axes) == rank:
                    parts = transformation.get("transformations", [transformation])
                    stated = {"coordinateTransformations": [part for part in parts if part["type"] != "identity"]}
                    axes = [
                        {key: axis[key] for key in ("type", "unit") if key in axis} | {"name": axis["name"]}
                        for axis in axes
                    ]
                    return ImageLevel(axes, {}, stated)
    return None


def _dict_or_empty(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
