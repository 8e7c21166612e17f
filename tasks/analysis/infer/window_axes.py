"""The axes that a model's window spans, from the parameters `window` and `overlap`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.core.named_axes import by_position, is_per_axis
from tilewright.core.validation import whole_number, whole_numbers
from tilewright.storage.conventions.description import ArrayDescription


def window_sizes(window: Any, array: ArrayDescription, channel: int | None) -> dict[int, int]:
    """The window's length along each axis that the model sees, in the array's order.

    Those are the axes that it names, or else the last of space, or of all but `channel` if it has more.
    """
    if isinstance(window, Mapping) and window:
        named = by_position("window", window, array.axes)
        if channel is not None and channel in named:
            raise RefusedError(f"window names {array.axes[channel]}, but the model gets all channels. Leave it out.")
        return {axis: whole_number("window", named[axis], least=1) for axis in sorted(named)}
    kept_axes = [axis for axis in range(len(array.axes)) if axis != channel]
    spatial_axes = [axis for axis in kept_axes if array.spatial[axis]]
    sizes = whole_numbers("window", tuple(window) if is_per_axis(window) else (window,) * len(spatial_axes), least=1)
    if not 0 < len(sizes) <= len(kept_axes):
        message = f"window has {len(sizes)} values, but the array has {len(kept_axes)} axes besides channels."
        raise MissingAxisError(message) if sizes else RefusedError(message)
    axes = spatial_axes if len(sizes) <= len(spatial_axes) else kept_axes
    return dict(zip(axes[-len(sizes) :], sizes, strict=True))


def window_overlaps(overlap: Any, array: ArrayDescription, axes: list[int]) -> tuple[float, ...]:
    """The checked overlap along each of the window's axes. Along one that a dict leaves out, there is none."""
    count = len(axes)
    if isinstance(overlap, Mapping):
        named = by_position("overlap", overlap, array.axes)
        if outside := [axis for axis in named if axis not in axes and named[axis] != 0]:
            raise RefusedError(f"overlap names {array.axes[outside[0]]}, which the window does not span. Leave it out.")
        overlaps = tuple(named.get(axis, 0) for axis in axes)
    else:
        overlaps = tuple(overlap) if is_per_axis(overlap) else (overlap,) * count
    if len(overlaps) != count or not all(isinstance(x, int | float | np.floating) and 0 <= x < 1 for x in overlaps):
        raise RefusedError(f"overlap is a fraction of the window, from 0 to below 1, or {count} such, not {overlap!r}.")
    return overlaps
