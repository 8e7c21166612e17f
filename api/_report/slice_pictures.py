"""Draws one slice, in greys or with its labels in colour, for a report or a preview."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright._report.label_colours import coloured_labels
from tilewright._report.slices import FAILED, NO_DATA, NOT_SELECTED, TO_DO, UNREADABLE, VALUE, Slice
from tilewright.core.formatting import plural


class Swatch(NamedTuple):
    """An entry in a figure's legend."""

    label: str
    colour: str  # RGB, in hexadecimal.


class Contrast(NamedTuple):
    """The values that are drawn as black and as white."""

    low: float
    high: float


class Picture(NamedTuple):
    """A slice as it is drawn."""

    pixels: NDArray[Any]  # Indices into the palette, or RGB if that is empty.
    palette: bytes
    scale: str  # A few words on what its shades stand for.

    def rgb(self) -> NDArray[np.uint8]:
        """Its pixels as RGB, along a third axis."""
        if not self.palette:
            return self.pixels
        return np.frombuffer(self.palette, np.uint8).reshape(-1, 3)[self.pixels.astype(np.intp)]


# For the pixels of a slice that have no value, in the order of their kinds' numbers.
KIND_SWATCHES = {
    NO_DATA: Swatch("no data, NaN or infinite", "8a6fbf"),
    TO_DO: Swatch("to do", "c9d6e6"),
    FAILED: Swatch("failed", "e0452f"),
    UNREADABLE: Swatch("unreadable", "f0b429"),
    NOT_SELECTED: Swatch("not selected", "efe9dc"),
}
_WHITE = 255 - len(KIND_SWATCHES)  # A slice's palette has greys up to this index, then a colour for each kind.
_GREYS = np.linspace(0, 255, _WHITE + 1).round().astype(np.uint8).repeat(3).tobytes()
_SLICE_PALETTE = _GREYS + bytes.fromhex("".join(swatch.colour for swatch in KIND_SWATCHES.values()))


def own_contrast(image: Slice) -> Contrast | None:
    """The range of a slice's values, if it has any. Outliers are left out, unless they are all that there is to see."""
    values = image.values[image.kinds == VALUE]
    if not values.size:
        return None
    low, high = np.percentile(values, (0.5, 99.5), method="nearest").tolist()
    return Contrast(low, high) if low < high else Contrast(float(values.min()), float(values.max()))


def grey_picture(image: Slice, contrast: Contrast | None) -> Picture:
    """A slice in greys, with colours where it has no value."""
    greys = np.rint(_brightness(image, contrast) * _WHITE)
    pixels = _plane(np.where(image.kinds == VALUE, greys, _WHITE + image.kinds))
    if contrast is None:
        scale = "no values here"
    elif contrast.low < contrast.high:
        scale = f"black {contrast.low:.6g}, white {contrast.high:.6g}"
    else:
        scale = f"every value is {contrast.low:.6g}"
    return Picture(pixels, _SLICE_PALETTE, scale)


def label_picture(
    labels: NDArray[Any], kinds: NDArray[np.uint8], backdrop: Slice | None = None, contrast: Contrast | None = None
) -> Picture:
    """A slice of labels in colour, over a backdrop in this contrast if there is one."""
    greys = _plane(255 * _brightness(backdrop, contrast) * (backdrop.kinds == VALUE)) if backdrop else None
    pixels = coloured_labels(_plane(labels), greys)
    for kind, swatch in KIND_SWATCHES.items():
        pixels[_plane(kinds) == kind] = list(bytes.fromhex(swatch.colour))
    count = len(np.unique(labels[labels != 0]))
    return Picture(pixels, b"", f"{count:,} {plural(count, 'label')}")


def _brightness(image: Slice, contrast: Contrast | None) -> NDArray[np.float64]:
    """A slice's values, from 0 for black to 1 for white."""
    low, high = contrast or (0, 0)
    if low >= high:
        return np.full(image.values.shape, 1.0 if low > 0 else 0.0)
    with np.errstate(all="ignore"):  # Everything is halved, since the range of float64 itself overflows.
        brightness: NDArray[np.float64] = np.nan_to_num((image.values / 2 - low / 2) / (high / 2 - low / 2))
    return brightness.clip(0, 1)


def _plane(values: NDArray[Any]) -> NDArray[Any]:
    """A slice's values as rows and columns."""
    return np.atleast_2d(values.squeeze())
