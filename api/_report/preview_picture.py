"""The picture of a preview: a plane of the source, beside the same plane of the result."""

import colorsys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright._report.png import encode_png
from tilewright._report.slices import VALUE, Slice, choose_planes, read_slice
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.formats.in_memory import memory_store
from tilewright.tasks.preview.preview import Preview

_SIDE = 512  # Of the region that is shown by default, in the source's pixels. A smaller plane is enlarged to about it.
_VOLUME_SIDE, _VOLUME_DEPTH = 256, 64  # Of that region, for steps that join planes.
_MAX_SIDE = 2048  # A larger plane is shrunk to it.
_MIN_SIDE = 48  # A thinner one is stretched to it.
_MAX_SOURCE_PIXELS = 1 << 26
_GAP_PIXELS = 8

# The palette has greys, then the colours of labels, then one for missing pixels and one for the gap.
_GREYS, _COLOURS = 160, 94
_MISSING, _GAP = _GREYS + _COLOURS, _GREYS + _COLOURS + 1
_GOLDEN_RATIO = 0.618034  # Hues so far apart keep labels with near numbers distinct.
_LABEL_COLOURS = [colorsys.hsv_to_rgb(n * _GOLDEN_RATIO % 1, (0.85, 0.55)[n % 2], 1) for n in range(_COLOURS)]
PALETTE = b"".join(
    [
        np.linspace(0, 255, _GREYS).round().astype(np.uint8).repeat(3).tobytes(),
        (255 * np.array(_LABEL_COLOURS)).round().astype(np.uint8).tobytes(),
        bytes.fromhex("4b3a73 ffffff"),
    ]
)


class Picture(NamedTuple):
    """A PNG file, and a line that says what each of its halves shows."""

    png: bytes
    captions: list[str]


def middle_region(preview: Preview) -> Box:
    """A box in the middle of the result: one plane, or a volume if the steps find objects or holes in 3-D.

    In one plane alone, `min_size` would remove large objects, and every hole would be open.
    """
    result = preview.result
    plane = choose_planes(result.shape, result.spatial)[0]
    across = [axis for axis, n in enumerate(result.shape) if n > 1 and result.spatial[axis] and axis not in plane]
    sides = dict.fromkeys(plane, _SIDE)
    if across and preview.joins_planes:
        sides = dict.fromkeys(plane, _VOLUME_SIDE) | {across[-1]: _VOLUME_DEPTH}
    lengths = [1] * len(result.shape)
    for axis, side in sides.items():
        scale = min(abs(float(result.from_source.axes[axis].scale)), 1.0)
        lengths[axis] = min(max(int(side * scale), 1), result.shape[axis])
    return _centred(Box.whole(result.shape), tuple(lengths))


def draw(preview: Preview, box: Box, values: NDArray[Any]) -> Picture:
    """Draws the middle plane of a box of the result, whose `values` these are."""
    result, source, regrid = preview.result, preview.source, preview.result.from_source
    axes = choose_planes(box.shape, result.spatial)[0]
    plane = _centred(box, tuple(length if axis in axes else 1 for axis, length in enumerate(box.shape)))
    store = memory_store(values[plane.slices(box)], "result")
    after = read_slice(Source(store, read_metadata(store).layout), result, Box.whole(plane.shape), None)

    under = preview.source_box(plane)
    places = regrid.result_axes
    under = _centred(under, tuple(n if place in axes else 1 for n, place in zip(under.shape, places, strict=True)))
    if under.size > _MAX_SOURCE_PIXELS:
        raise RefusedError(f"That region is {format_shape(under.shape)} of the source, which is too much to draw.")
    before = read_slice(source.source, source.description, under, None)

    # Where the steps keep the values' meaning, one scale lets the two be compared.
    before_range = _grey_range(before)
    after_range = before_range if result.source_units and not _has_labels(source.description) else _grey_range(after)
    left, left_legend = _pixels(before, source.description, before_range)
    right, right_legend = _pixels(after, result, after_range)
    left = regrid.permute(left).reshape(regrid.map_axes(under.shape, lambda axis: 1))
    left = np.flip(left, tuple(n for n, axis in enumerate(regrid.axes) if axis.scale < 0 and not axis.is_mixed))
    left, right = (side.reshape([side.shape[axis] for axis in axes]) for side in (left, right))
    size = _picture_size(np.atleast_2d(right).shape, np.atleast_2d(left).shape)
    gap = np.full((size[0], _GAP_PIXELS), _GAP, np.uint8)
    pixels = np.hstack([_resized(left, size), gap, _resized(right, size)])
    captions = [f"Left: {under} of the source, {left_legend}.", f"Right: {plane} of the result, {right_legend}."]
    return Picture(encode_png(pixels, PALETTE), captions)


def _centred(box: Box, shape: Shape) -> Box:
    """A box of this shape in the middle of another."""
    start = tuple(first + outer // 2 - n // 2 for first, outer, n in zip(box.start, box.shape, shape, strict=True))
    return Box(start, tuple(first + n for first, n in zip(start, shape, strict=True)))


def _has_labels(array: ArrayDescription) -> bool:
    return array.categorical and not array.binary


def _grey_range(image: Slice) -> tuple[float, float]:
    """The values to draw as black and white. Outliers are left out, unless they are all that there is to see."""
    values = image.values[image.kinds == VALUE]
    if not values.size:
        return 0, 1
    low, high = np.percentile(values, (0.5, 99.5), method="nearest").tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return (low, high) if low < high else (min(low, 0), max(high, 0) or (0 if low else 1))


def _pixels(image: Slice, array: ArrayDescription, greys: tuple[float, float]) -> tuple[NDArray[np.uint8], str]:
    """A slice as indices into the palette, and what those mean."""
    has_value = image.kinds == VALUE
    low, high = greys
    values = np.where(has_value, image.values, 0)
    if _has_labels(array):
        indices = np.where(values == 0, 0, _GREYS + values % _COLOURS)
        count = len(np.unique(values[values != 0]))
        legend = f"{count:,} {'label' if count == 1 else 'labels'} in colour"
    else:  # Everything is halved, since the range of float64 itself overflows.
        indices = np.rint((values.clip(low, high) / 2 - low / 2) / (high / 2 - low / 2) * (_GREYS - 1))
        legend = f"black {low:.6g}, white {high:.6g}"
    if not has_value.all():
        legend += ", missing pixels dark violet"
    return np.where(has_value, indices, _MISSING).astype(np.uint8), legend


def _picture_size(result: Shape, source: Shape) -> Shape:
    """The height and width of each half: the result's proportions, with room for the pixels of either side."""
    wanted = min(max(*result, *source, _SIDE), _MAX_SIDE)
    zoom = wanted // max(result) or wanted / max(result)  # A whole factor keeps all pixels the same size.
    return tuple(max(round(length * zoom), _MIN_SIDE) for length in result)


def _resized(pixels: NDArray[np.uint8], size: Shape) -> NDArray[np.uint8]:
    """A plane at another size, by its nearest pixels."""
    pixels = np.atleast_2d(pixels)
    indices = (np.arange(new) * old // new for new, old in zip(size, pixels.shape, strict=True))
    return pixels[np.ix_(*indices)]
