"""Labels that are written into an OME-Zarr image, at IMAGE/labels/NAME. They take their levels from that image."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import Document, group_attributes, group_format, is_inner_path, read_document
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.axes import ImageLevel, axis_type, multiscale_axes
from tilewright.storage.conventions.placement import Placement, Transform
from tilewright.storage.conventions.pyramid import PyramidLevel, level_name
from tilewright.storage.conventions.regridding import regridded
from tilewright.storage.stores.store import Store

LABELS = "labels"  # The name of the group in an image that holds its labels, and of the attribute that lists them.
LABEL_IMAGE = "label image"  # The key in the identity of a job that writes such labels.


class _Level(NamedTuple):
    """One resolution of an image."""

    shape: Shape
    placement: Placement


@dataclass(frozen=True)
class LabelledImage:
    """The image that a job's labels are to lie over."""

    store: Store
    zarr_format: int
    levels: tuple[_Level, ...]

    @classmethod
    def around(cls, output: Store) -> "LabelledImage | None":
        """The image in whose `labels` group an output lies, if any. Refuses one whose labels cannot be listed."""
        labels = output.split()[0]
        store, name = labels.split()
        attributes = group_attributes(store, optional=True) if name == LABELS else None
        ome = (attributes or {}).get("ome", attributes)
        if not isinstance(ome, dict) or "multiscales" not in ome:
            return None
        try:
            multiscale = ome["multiscales"][0]
            axes = [{"type": axis_type(axis["name"])} | axis for axis in multiscale_axes(multiscale)]
            levels = tuple(_read_level(store, ImageLevel(axes, multiscale, each)) for each in multiscale["datasets"])
            if not levels:
                raise LookupError("datasets")
        except (LookupError, TypeError, AttributeError) as error:
            raise RefusedError(
                f"The OME-Zarr metadata of {store} is not that of version 0.4 or 0.5 ({error!r}), so labels cannot be "
                "added to it. Choose an output outside it."
            ) from None
        image = cls(store, group_format(store), levels)
        read_label_names(labels, image.zarr_format)
        return image

    @property
    def axes(self) -> tuple[Document, ...]:
        """The image's axes, each of which has a type."""
        return self.levels[0].placement.axes

    @property
    def space_names(self) -> list[str]:
        """The names of its axes of space, in their order and in lower case."""
        return [axis["name"].lower() for axis in self.axes if axis["type"] == "space"]

    def naming(self, stated: Placement) -> Placement:
        """The placement of a source. If its axes have no names, they are the last of the image's."""
        rank = len(stated.axes)
        return stated if any(stated.names) or rank > len(self.axes) else replace(stated, axes=self.axes[-rank:])

    def overlay(
        self, name: str, metadata: Metadata, own: Placement, *, is_placed: bool, moved: tuple[bool, ...]
    ) -> tuple[Placement, list[PyramidLevel]]:
        """The placement of labels whose full resolution is the array `name`, and their lower resolutions.

        Along an axis with the image's length they have its very levels, unless a step has `moved` them. Along another
        they keep their `own` placement, which must then be a stated one, and shrink as the image does.
        """
        shape, full = metadata.layout.shape, self.levels[0]
        paired = self._paired_axes(own)
        shared = [
            other if other is not None and length == full.shape[other] and not is_moved else None
            for other, length, is_moved in zip(paired, shape, moved, strict=True)
        ]
        for axis, other in enumerate(paired):
            if own.types[axis] == "space" and shared[axis] is None and shape[axis] > 1 and not is_placed:
                length = "no such axis" if other is None else f"{full.shape[other]:,}"
                raise RefusedError(
                    f"The labels would have {shape[axis]:,} pixels along {own.names[axis]}, and the image {self.store} "
                    f"has {length}, so there is no telling where they lie. Give the image or one of its levels as the "
                    "source, or choose an output outside it."
                )
        placement = _overlaid(own, full.placement, shared)
        levels: list[PyramidLevel] = []
        for finer, level in zip(self.levels, self.levels[1:], strict=False):
            axes = [
                Axis(axis) if other is None else Axis(axis, _scale_between(finer, level, other))
                for axis, other in enumerate(paired)
            ]
            regrid = Regrid(len(axes), tuple(axes))
            lengths = zip(shared, regrid.shape(metadata.layout.shape), strict=True)
            shape = tuple(length if other is None else level.shape[other] for other, length in lengths)
            metadata = regridded(metadata, regrid, shape, metadata.layout.dtype.itemsize, own.names, own.types)
            own = own.regridded(regrid)
            are_whole = all(axis.scale.numerator == 1 for axis in axes)
            factors = tuple(axis.scale.denominator for axis in axes) if are_whole else ()
            level_placement = _overlaid(own, level.placement, shared)
            levels.append(PyramidLevel(level_name(name, len(levels) + 1), factors, metadata, level_placement))
        return placement, levels

    def _paired_axes(self, own: Placement) -> list[int | None]:
        """For each axis of the labels, that of the image: by its type, and in space by its name or else its place."""
        types = [axis["type"] for axis in self.axes]
        space = [axis for axis, kind in enumerate(types) if kind == "space"]
        names = [name.lower() for name, kind in zip(own.names, own.types, strict=True) if kind == "space"]
        in_space: list[int | None]
        if set(names) <= set(self.space_names):
            in_space = [space[self.space_names.index(name)] for name in names]
        else:
            in_space = [*[None] * len(names), *space][-len(names) :]
        return [
            in_space.pop(0) if kind == "space" else types.index(kind) if kind in types else None for kind in own.types
        ]


def _read_level(image: Store, level: ImageLevel) -> _Level:
    """The shape and the placement of one of an image's resolutions."""
    path = level.dataset["path"].removeprefix("./").rstrip("/")
    if not is_inner_path(path):
        raise RefusedError(f"The OME-Zarr metadata of {image} lists {path!r}, which is not in it.")
    shape = read_metadata(image.child(path)).layout.shape
    if len(shape) != len(level.axes):
        raise RefusedError(
            f"{image.path(path)} has {len(shape)} axes, but its image lists {len(level.axes)}. Mend that."
        )
    placement = Placement.of_level(level)
    return _Level(
        shape,
        replace(
            placement,
            level_transform=_as_stated(placement.level_transform, level.dataset),
            image_transform=placement.image_transform and _as_stated(placement.image_transform, level.multiscale),
        ),
    )


def _as_stated(transform: Transform, document: Document) -> Transform:
    """A transform that leaves its translation out if the document does. Some viewers compare the two lists."""
    kinds = {each.get("type") for each in document.get("coordinateTransformations") or ()}
    return replace(transform, states_translation="translation" in kinds)


def _scale_between(finer: _Level, coarser: _Level, axis: int) -> Fraction:
    """The pixels of one level for each of the level before. It is 1 over a whole number, if rounding allows that."""
    old, new = finer.shape[axis], coarser.shape[axis]
    if not (old and new):
        return Fraction(1)
    old_size, new_size = (level.placement.level_transform.scale[axis] for level in (finer, coarser))
    for ratio in (abs(new_size / old_size) if old_size else 1, old / new):
        factor = max(round(ratio), 1) if math.isfinite(ratio) else 1
        if old // factor <= new <= -(-old // factor):
            return Fraction(1, factor)
    return Fraction(new, old)


def _overlaid(own: Placement, image: Placement, shared: list[int | None]) -> Placement:
    """A placement that is the image's along the axes that `shared` pairs with the image's, and otherwise `own`."""

    def mixed(ours: Transform | None, theirs: Transform | None) -> Transform:
        ours, theirs = (
            ours or Transform.from_ome(None, len(own.axes)),
            theirs or Transform.from_ome(None, len(image.axes)),
        )
        picks = [(ours, axis) if other is None else (theirs, other) for axis, other in enumerate(shared)]
        scale = tuple(transform.scale[axis] for transform, axis in picks)
        translation = tuple(transform.translation[axis] for transform, axis in picks)
        return Transform(scale, translation, theirs.states_translation or any(translation))

    axes = tuple(
        axis if other is None else image.axes[other] | {"name": axis["name"]}
        for axis, other in zip(own.axes, shared, strict=True)
    )
    has_image_transform = image.image_transform or (own.image_transform and None in shared)
    image_transform = mixed(own.image_transform, image.image_transform) if has_image_transform else None
    return Placement(axes, mixed(own.level_transform, image.level_transform), image_transform)


def read_label_names(labels: Store, zarr_format: int) -> tuple[Document, list[str]]:
    """The metadata file of a `labels` group that has its attributes, and the names that those list.

    Both are empty if there is no such group yet. Refuses whatever else is in its place.
    """
    document = read_document(labels, "zarr.json" if zarr_format == 3 else ".zattrs") or {}
    other_files = (".zarray", "zarr.json" if zarr_format == 2 else ".zgroup")
    is_foreign = any(labels.get(key) is not None for key in other_files)
    names = document.get(LABELS, [])
    if zarr_format == 3:
        is_foreign |= document.get("node_type", "group") != "group"
        try:  # Some writers keep the list outside the namespace, as version 0.4 does.
            attributes = document.get("attributes") or {}
            names = attributes.get("ome", {}).get(LABELS, attributes.get(LABELS, []))
        except AttributeError:
            is_foreign = True
    if is_foreign or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RefusedError(
            f"{labels} is not a group of Zarr format {zarr_format} with a list of labels, as its image needs. "
            "Mend it or move it away, or choose an output outside it."
        )
    return document, names
