"""Where an image's voxels lie, in the terms of OME-Zarr: its axes, and the size and centre of its first voxel."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid, is_number
from tilewright.storage.conventions.axes import ImageLevel, axis_type, find_image_level
from tilewright.storage.stores.store import Store

# OME-Zarr's name for each symbol that the attribute `pixel_size_units` may have.
_UNIT_NAMES = {
    "Å": "angstrom",
    "nm": "nanometer",
    "µm": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
    "km": "kilometer",
    "ms": "millisecond",
    "s": "second",
}
_METRES_PER_UNIT: dict[str | None, float] = {
    "angstrom": 1e-10,
    "nanometer": 1e-9,
    "micrometer": 1e-6,
    "millimeter": 1e-3,
    "centimeter": 1e-2,
    "meter": 1.0,
    "kilometer": 1e3,
}
# The axes that an image may have, with a letter for each: t for time, s for space, and c for any other type.
_VALID_AXIS_TYPES = re.compile("t?c?sss?")
_TYPE_LETTERS = {"time": "t", "space": "s"}


@dataclass(frozen=True)
class Transform:
    """OME-Zarr's coordinate transformations, with a value for each axis."""

    scale: tuple[float, ...]  # The size of a voxel.
    translation: tuple[float, ...]  # The centre of the first voxel.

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
        return [
            {"type": "scale", "scale": list(self.scale)},
            {"type": "translation", "translation": list(self.translation)},
        ]

    def on_result_axes(self, regrid: Regrid) -> "Transform":
        """The same values for the axes that a result keeps, and the identity for its new ones."""
        return Transform(
            regrid.map_axes(self.scale, lambda axis: 1.0), regrid.map_axes(self.translation, lambda axis: 0.0)
        )

    def regridded(self, regrid: Regrid) -> "Transform":
        """The transform of a result's grid. The first voxel's corner stays where it was, so its centre moves."""
        old = self.on_result_axes(regrid)
        scale = tuple(size / axis.scale for size, axis in zip(old.scale, regrid.axes, strict=True))
        translation = tuple(
            centre + (new_size - old_size) / 2
            for centre, old_size, new_size in zip(old.translation, old.scale, scale, strict=True)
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
    def of_array(cls, store: Store, metadata: Metadata) -> "Placement":
        """The placement of any array: as the image around it says, or else as its own attributes do."""
        rank = len(metadata.layout.shape)
        if level := find_image_level(store, rank):
            return cls.of_level(level)
        sizes = _dict_or_empty(metadata.attributes.get("pixel_size"))
        units = _dict_or_empty(metadata.attributes.get("pixel_size_units"))
        axes, scale = [], []
        for name in metadata.names or (None,) * rank:
            axis: Document = {"name": name}
            if units.get(name) in _UNIT_NAMES:
                axis["unit"] = _UNIT_NAMES[units[name]]
            axes.append(axis)
            scale.append(float(sizes[name]) if is_number(sizes.get(name)) else 1.0)
        return cls(tuple(axes), Transform(tuple(scale), (0.0,) * rank))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the axes."""
        return tuple(axis["name"] for axis in self.axes)

    def regridded(self, regrid: Regrid) -> "Placement":
        """The placement of the result that `regrid` leads to."""
        axes = regrid.map_axes(self.axes, lambda axis: {"name": axis.name})
        image_transform = self.image_transform.on_result_axes(regrid) if self.image_transform else None
        return Placement(axes, self.level_transform.regridded(regrid), image_transform)

    def as_image(self, types: tuple[str, ...]) -> "Placement":
        """This placement with a name and a type for each axis. Refuses axes that no OME-Zarr image can have."""
        unused_names = [name for name in "tczyx" if name not in self.names]
        names = list(self.names)
        for position in reversed(range(len(names))):  # So that unnamed axes become x, y, z and so on, from the last.
            if not names[position]:
                names[position] = unused_names.pop() if unused_names else "?"
        axes = tuple(
            axis | {"name": name, "type": axis.get("type") or (kind if axis["name"] else axis_type(name))}
            for axis, name, kind in zip(self.axes, names, types, strict=True)
        )
        if not _VALID_AXIS_TYPES.fullmatch("".join(_TYPE_LETTERS.get(axis["type"], "c") for axis in axes)):
            raise RefusedError(
                f"The result's axes would be {', '.join(names)}, but an OME-Zarr image has at most one of time, "
                "then at most one of channels, then two or three of space. Write a plain array instead: "
                "leave out --pyramid, and for an image give the path of its full resolution."
            )
        return replace(self, axes=axes)

    def downsampling_factors(self, shape: Shape) -> Shape:
        """For each axis, 2 if a pyramid's next level halves it, and otherwise 1.

        It halves the spatial axes that bring its voxels closest to cubes.
        """
        image_scale = self.image_transform.scale if self.image_transform else (1.0,) * len(shape)
        voxel_sizes = []  # Infinite for an axis that cannot be halved.
        for axis, size, factor, length in zip(self.axes, self.level_transform.scale, image_scale, shape, strict=True):
            if axis["type"] == "space" and length > 1:
                voxel_sizes.append(abs(size * factor) * _METRES_PER_UNIT.get(axis.get("unit"), 1.0))
            else:
                voxel_sizes.append(math.inf)
        limit = math.sqrt(2) * min(voxel_sizes)  # A larger size is nearer to the doubled finest if it is left alone.
        return tuple(2 if size <= limit < math.inf else 1 for size in voxel_sizes)


def _dict_or_empty(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
