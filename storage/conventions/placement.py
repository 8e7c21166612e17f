"""Where an image's cells lie, in the terms of OME-Zarr: its axes, and the size and centre of its first cell."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.arrays.metadata import Document, Metadata
from tilewright.storage.arrays.regrid import Regrid, is_number
from tilewright.storage.conventions.axes import axis_type, ome_level
from tilewright.storage.stores.store import Store

_UNITS = {
    "Å": ("angstrom", 1e-10),
    "nm": ("nanometer", 1e-9),
    "µm": ("micrometer", 1e-6),
    "mm": ("millimeter", 1e-3),
    "cm": ("centimeter", 1e-2),
    "m": ("meter", 1.0),
    "km": ("kilometer", 1e3),
    "ms": ("millisecond", 1.0),
    "s": ("second", 1.0),
}
_METRES = dict(_UNITS.values())


@dataclass(frozen=True)
class Transform:
    scale: tuple[float, ...]
    translation: tuple[float, ...]

    @classmethod
    def parse(cls, steps: list[Document] | None, rank: int) -> "Transform":
        stated = {step["type"]: tuple(map(float, step[step["type"]])) for step in steps or () if len(step) > 1}
        found = cls(stated.get("scale", (1.0,) * rank), stated.get("translation", (0.0,) * rank))
        if not len(found.scale) == len(found.translation) == rank:
            raise ValueError(f"it does not have {rank} values")
        return found

    def carried(self, regrid: Regrid) -> "Transform":
        return Transform(regrid.carry(self.scale, lambda axis: 1.0), regrid.carry(self.translation, lambda axis: 0.0))

    def regridded(self, regrid: Regrid) -> "Transform":
        """The first cell's corner stays where it was, so its centre moves."""
        before = self.carried(regrid)
        scale = tuple(size / axis.scale for size, axis in zip(before.scale, regrid.axes, strict=True))
        moved = zip(before.translation, before.scale, scale, strict=True)
        return Transform(scale, tuple(centre + (now - was) / 2 for centre, was, now in moved))

    def describe(self) -> list[Document]:
        return [{"type": name, name: list(values)} for name, values in vars(self).items()]


@dataclass(frozen=True)
class Placement:
    axes: tuple[Document, ...]
    own: Transform
    shared: Transform | None = None  # By all the image's resolutions.

    @classmethod
    def of_level(cls, axes: list[Document], multiscale: Document, level: Document) -> "Placement":
        try:
            own, shared = (each.get("coordinateTransformations") for each in (level, multiscale))
            return cls(tuple(axes), Transform.parse(own, len(axes)), shared and Transform.parse(shared, len(axes)))
        except (LookupError, TypeError, ValueError) as error:
            raise RefusedError(f"Cannot read the image's scale and translation ({error!r}). Mend them.") from None

    @classmethod
    def of_array(cls, store: Store, metadata: Metadata) -> "Placement":
        """As the image around it says, or else its own attributes."""
        rank = len(metadata.layout.shape)
        if found := ome_level(store, rank):
            return cls.of_level(*found)
        names = metadata.names or (None,) * rank
        sizes, units = (_by_name(metadata.attributes.get(key)) for key in ("pixel_size", "pixel_size_units"))
        axes = (
            {"name": name} | ({"unit": _UNITS[units[name]][0]} if units.get(name) in _UNITS else {}) for name in names
        )
        scale = tuple(float(sizes[name]) if is_number(sizes.get(name)) else 1.0 for name in names)
        return cls(tuple(axes), Transform(scale, (0.0,) * rank))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis["name"] for axis in self.axes)

    def regridded(self, regrid: Regrid) -> "Placement":
        axes = regrid.carry(self.axes, lambda axis: {"name": axis.name})
        return Placement(axes, self.own.regridded(regrid), self.shared and self.shared.carried(regrid))

    def as_image(self) -> "Placement":
        """With a name and a type for each axis. Refuses axes that no OME-Zarr image can have."""
        taken = set(self.names)
        spare = [name for name in "tczyx" if name not in taken]
        names = [name or (spare.pop() if spare else "?") for name in reversed(self.names)][::-1]
        axes = tuple(
            axis | {"name": name, "type": axis.get("type") or axis_type(name)}
            for axis, name in zip(self.axes, names, strict=True)
        )
        if not re.fullmatch("t?c?sss?", "".join({"time": "t", "space": "s"}.get(axis["type"], "c") for axis in axes)):
            raise RefusedError(
                f"The result's axes would be {', '.join(names)}, but an OME-Zarr image has at most one of time, "
                "then at most one of channels, then two or three of space. Write a plain array instead: "
                "leave out --pyramid, and for an image give the path of its full resolution."
            )
        return replace(self, axes=axes)

    def halving(self, shape: Shape) -> Shape:
        """2 for each spatial axis that a next level halves: those that bring its cells closest to cubes."""
        shared = self.shared.scale if self.shared else (1.0,) * len(shape)
        sizes = [
            abs(own * common) * _METRES.get(axis.get("unit"), 1.0) if axis["type"] == "space" and n > 1 else math.inf  # type: ignore[arg-type]
            for axis, own, common, n in zip(self.axes, self.own.scale, shared, shape, strict=True)
        ]
        finest = min(sizes)
        return tuple(2 if size <= math.sqrt(2) * finest < math.inf else 1 for size in sizes)


def _by_name(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
