"""The picture of a preview: a plane of the source, beside the same plane of the result."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright._report.png import encode_png
from tilewright._report.slice_pictures import Contrast, grey_picture, label_picture, own_contrast
from tilewright._report.slices import NO_DATA, UNREADABLE, Slice, choose_planes, read_slice
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.formats.in_memory import memory_store
from tilewright.tasks.preview.preview import Preview

TITLE = "Tilewright preview"  # By which a later preview knows that it may replace the file.

_SIDE = 512  # Of the region that is shown by default, in the source's pixels. A smaller plane is enlarged to about it.
_VOLUME_SIDE, _VOLUME_DEPTH = 256, 64  # Of that region, for steps that join planes.
_MAX_SIDE = 2048  # A larger plane is shrunk to it.
_MIN_SIDE = 48  # A thinner one is stretched to it.
_MAX_SOURCE_PIXELS = 1 << 26
_GAP_PIXELS = 8
_KIND_LEGENDS = {NO_DATA: "missing pixels violet", UNREADABLE: "unreadable pixels yellow"}


class Drawing(NamedTuple):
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


def draw(preview: Preview, box: Box, values: NDArray[Any]) -> Drawing:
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

    flipped = tuple(n for n, axis in enumerate(regrid.axes) if axis.scale < 0 and not axis.is_mixed)
    shape = regrid.map_axes(under.shape, lambda axis: 1)
    before = before.rearranged(lambda pixels: np.flip(regrid.permute(pixels).reshape(shape), flipped))

    before_contrast, after_contrast = own_contrast(before), own_contrast(after)
    has_range = before_contrast is not None and before_contrast.low < before_contrast.high
    if result.source_units and has_range and before.labels is None:  # One scale lets the two be compared.
        after_contrast = before_contrast
    left, left_legend = _half(before, source.description, before_contrast, axes)
    right, right_legend = _half(after, result, after_contrast, axes)
    size = _picture_size(right.shape[:2], left.shape[:2])
    gap = np.full((size[0], _GAP_PIXELS, 3), 255, np.uint8)
    pixels = np.hstack([_resized(left, size), gap, _resized(right, size)])
    captions = [f"Left: {under} of the source, {left_legend}.", f"Right: {plane} of the result, {right_legend}."]
    return Drawing(encode_png(pixels, title=TITLE), captions)


def _centred(box: Box, shape: Shape) -> Box:
    """A box of this shape in the middle of another."""
    start = tuple(first + outer // 2 - n // 2 for first, outer, n in zip(box.start, box.shape, shape, strict=True))
    return Box(start, tuple(first + n for first, n in zip(start, shape, strict=True)))


def _half(
    image: Slice, array: ArrayDescription, contrast: Contrast | None, axes: tuple[int, ...]
) -> tuple[NDArray[np.uint8], str]:
    """A slice along these axes as rows of RGB pixels, and what their shades mean."""
    if image.labels is None or array.binary:
        picture = grey_picture(image, contrast)
        legend = picture.scale
    else:
        picture = label_picture(image.labels, image.kinds)
        legend = f"{picture.scale} in colour"
    legend += "".join(f", {words}" for kind, words in _KIND_LEGENDS.items() if (image.kinds == kind).any())
    height, width = (1, 1, *(image.values.shape[axis] for axis in axes))[-2:]
    return picture.rgb().reshape(height, width, 3), legend


def _picture_size(result: Shape, source: Shape) -> Shape:
    """The height and width of each half: the result's proportions, with room for the pixels of either side."""
    wanted = min(max(*result, *source, _SIDE), _MAX_SIDE)
    zoom = wanted // max(result) or wanted / max(result)  # A whole factor keeps all pixels the same size.
    return tuple(max(round(length * zoom), _MIN_SIDE) for length in result)


def _resized(pixels: NDArray[np.uint8], size: Shape) -> NDArray[np.uint8]:
    """A plane at another size, by its nearest pixels."""
    indices = (np.arange(new) * old // new for new, old in zip(size, pixels.shape[:2], strict=True))
    return pixels[np.ix_(*indices)]
