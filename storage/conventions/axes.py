"""The names and types of an array's axes, from its own metadata or from the OME-Zarr image around it."""

import contextlib
from collections.abc import Sequence

from tilewright.storage.arrays.documents import group_attributes
from tilewright.storage.arrays.metadata import Document, Metadata, Names
from tilewright.storage.stores.store import Store

_TYPES = {"t": "time"} | dict.fromkeys(("c", "ch", "channel", "channels", "band", "bands", "rgb"), "channel")


def image_around(store: Store) -> tuple[Document, str]:
    """The OME-Zarr metadata of the group that an array may be a level of, and the array's path there."""
    above, name = store.split()
    attributes = group_attributes(above, optional=True)
    if attributes is not None and not {"ome", "multiscales"} & set(attributes):  # A level may be "scale0/image".
        above, parent = above.split()
        attributes, name = group_attributes(above, optional=True), f"{parent}/{name}"
    ome = (attributes or {}).get("ome", attributes)
    return ome if isinstance(ome, dict) else {}, name


def ome_level(store: Store, rank: int) -> tuple[list[Document], Document, Document] | None:
    """If this array is a level of an OME-Zarr image: its axes, its multiscale, and its entry there."""
    ome, name = image_around(store)
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        for image in ome["multiscales"]:
            for level in image["datasets"]:
                if len(image["axes"]) == rank and level["path"] == name:
                    axes = [{"name": axis} if isinstance(axis, str) else dict(axis) for axis in image["axes"]]
                    return axes, image, level
    return None


def _ome_axes(store: Store, rank: int) -> list[Document]:
    found = ome_level(store, rank)
    return found[0] if found else [{}] * rank


def is_image_level(store: Store, rank: int) -> bool:
    return ome_level(store, rank) is not None


def axis_names(store: Store, metadata: Metadata) -> Names:
    return metadata.names or tuple(axis.get("name") for axis in _ome_axes(store, len(metadata.layout.shape)))


def axis_type(name: str | None) -> str:
    word = str(name).lower()
    return "time" if "time" in word.split("_") else _TYPES.get(word, "space")


def axis_types(store: Store, names: Names) -> tuple[str, ...]:
    """Time, channel or space. A stated type outranks a name."""
    stated = zip(_ome_axes(store, len(names)), names, strict=True)
    return tuple(str(axis.get("type") or axis_type(name)) for axis, name in stated)


def spatial_axes(types: Sequence[str]) -> tuple[bool, ...]:
    """False for time and channel, but an array is never left with no axis."""
    spatial = tuple(kind not in ("time", "channel") for kind in types)
    return spatial if any(spatial) else (True,) * len(types)
