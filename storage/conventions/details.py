"""Looks up what only some steps need to know of an array: the names of its channels, and the sizes of its pixels."""

import contextlib
from dataclasses import replace
from typing import Any

from tilewright.core.errors import none_if_invalid
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.conventions.axes import enclosing_image, is_image_level
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.grids.stated_grid import StatedGrid
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.regridding import CHANNEL_NAMES
from tilewright.storage.stores.store import Store


def with_details(
    array: ArrayDescription, store: Store, metadata: Metadata, placement: Placement | None
) -> ArrayDescription:
    """A source's description with its channels' names and its pixels' sizes. `placement` is its image's, if known."""
    placement = placement or none_if_invalid(lambda: Placement.of_array(store, metadata))
    names = _channel_names(array, store, metadata) if "channel" in array.types else []
    has_names = bool(names) and len(names) == array.shape[array.types.index("channel")]
    return replace(
        array,
        channel_names=tuple(map(str, names)) if has_names else (),
        pixel_sizes=placement.micrometres if placement else (),
    )


def _channel_names(array: ArrayDescription, store: Store, metadata: Metadata) -> list[Any]:
    """The names in an image's display settings, in an attribute, or in a coordinate of text."""
    if is_image_level(store, len(array.shape)):
        with contextlib.suppress(LookupError, TypeError):
            return [channel["label"] for channel in enclosing_image(store).ome["omero"]["channels"]]
    if isinstance(names := metadata.attributes.get(CHANNEL_NAMES), list):
        return names
    grid = StatedGrid(store, array.shape, array.axes, metadata.attributes)
    coordinate = grid.coordinate(array.types.index("channel"))
    return list(coordinate.values) if coordinate and coordinate.values.dtype.kind == "U" else []
