"""The names and types of an array's axes, from its own metadata or from the OME-Zarr image around it."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.storage.arrays.documents import Document, group_attributes
from tilewright.storage.arrays.metadata import AxisNames, Metadata
from tilewright.storage.conventions.axis_spellings import direction_of
from tilewright.storage.stores.store import Store

OTHER = "other"  # The type of an axis such as level, member or position.

_CHANNEL_NAMES = ("c", "ch", "channel", "channels", "band", "bands", "rgb")


class EnclosingImage(NamedTuple):
    """The group that an array may be a level of."""

    ome: Document  # The group's OME-Zarr metadata. It is empty if there is no such group.
    array_path: str  # The array's path within the group.


class ImageLevel(NamedTuple):
    """What an OME-Zarr image's metadata says of one of its levels."""

    axes: list[Document]
    multiscale: Document  # The entry of "multiscales" that lists the level.
    dataset: Document  # The level's own entry, in that one's "datasets".


def enclosing_image(store: Store) -> EnclosingImage:
    """The group that an array may be a level of: its parent, or if that is no image, the parent's parent."""
    group, path = store.split()
    attributes = group_attributes(group, optional=True)
    if attributes is not None and not {"ome", "multiscales"} & set(attributes):  # A level may be "scale0/image".
        group, parent_name = group.split()
        attributes = group_attributes(group, optional=True)
        path = f"{parent_name}/{path}"
    ome = (attributes or {}).get("ome", attributes)  # Version 0.5 has a namespace, and 0.4 none.
    return EnclosingImage(ome if isinstance(ome, dict) else {}, path)


def find_image_level(store: Store, rank: int) -> ImageLevel | None:
    """What the OME-Zarr image around an array says of it, or None if no valid image has it as a level."""
    ome, path = enclosing_image(store)
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        for multiscale in ome["multiscales"]:
            for dataset in multiscale["datasets"]:
                if len(multiscale["axes"]) == rank and dataset["path"] == path:
                    axes = [{"name": axis} if isinstance(axis, str) else dict(axis) for axis in multiscale["axes"]]
                    return ImageLevel(axes, multiscale, dataset)
    return None


def is_image_level(store: Store, rank: int) -> bool:
    """Whether an array with this many axes is a level of an OME-Zarr image."""
    return find_image_level(store, rank) is not None


def image_axes(store: Store, rank: int) -> list[Document]:
    """An array's axes as the image around it describes them. Without an image, each is empty."""
    level = find_image_level(store, rank)
    return level.axes if level else [{}] * rank


def multiscale_axes(multiscale: Document) -> list[Document]:
    """The axes of an OME-Zarr multiscale, as version 0.4 has them.

    Before 0.4 they were bare names, and before 0.3 always t, c, z, y and x.
    """
    axes = "tczyx" if multiscale.get("version") in ("0.1", "0.2") else multiscale["axes"]
    typed = ({"name": axis, "type": axis_type(axis)} if isinstance(axis, str) else axis for axis in axes)
    return [{"name": axis["name"], **axis} for axis in typed]  # An axis with no name raises KeyError.


def axis_names(store: Store, metadata: Metadata) -> AxisNames:
    """The names of an array's axes: its own, or else those of the image around it. An unnamed axis has None."""
    return metadata.names or tuple(axis.get("name") for axis in image_axes(store, len(metadata.layout.shape)))


def axis_type(name: str | None, *, knows_space: bool = False) -> str:
    """The type that an axis's name suggests: time, channel or space.

    If the array's axes of space are known, a name that is none of theirs gives the type other.
    """
    word = str(name).lower()
    if word == "t" or "time" in word.split("_"):
        return "time"
    if word in _CHANNEL_NAMES:
        return "channel"
    return OTHER if knows_space and not direction_of(name) else "space"


def spatial_axes(types: Sequence[str]) -> tuple[bool, ...]:
    """For each axis, whether it counts as spatial.

    Those of space do. If there are fewer than two, so do all but time and channels, and if that leaves none, all.
    """
    if types.count("space") >= 2:
        return tuple(kind == "space" for kind in types)
    spatial = tuple(kind not in ("time", "channel") for kind in types)
    return spatial if any(spatial) else (True,) * len(types)
