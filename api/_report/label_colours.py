"""Draws labels in colour over a grey image."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OPACITY = 0.45  # Within an object. Its outline is opaque.
_HUES = 256
_TONES = (0.95, 1.0), (0.5, 1.0), (1.0, 0.7)  # Saturations and values, which tell labels of a similar hue apart.
_PALETTE = 255 * np.array([[colorsys.hsv_to_rgb(hue / _HUES, *tone) for tone in _TONES] for hue in range(_HUES)])
# 2**64 over the golden ratio. Multiples of it give successive labels hues that are far apart.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def coloured_labels(labels: NDArray[np.integer[Any]], greys: NDArray[Any] | None = None) -> NDArray[np.uint8]:
    """An RGB image of 2-D labels, over `greys` from 0 to 255 or else on black. 0 is the background.

    A label's colour depends only on its number, so it is the same in every slice.
    """
    numbers = labels.astype(np.uint64)
    colours = _PALETTE[(numbers * _GOLDEN) >> np.uint64(56), numbers % np.uint64(len(_TONES))]
    if greys is None:
        greys, opacity = np.zeros(labels.shape), np.ones(labels.shape)
    else:
        opacity = np.where(_outlines(labels), 1, _OPACITY)
    opacity = (opacity * (labels != 0))[..., None]
    image: NDArray[np.uint8] = np.rint(opacity * colours + (1 - opacity) * greys[..., None]).astype(np.uint8)
    return image


def _outlines(labels: NDArray[np.integer[Any]]) -> NDArray[np.bool_]:
    """The pixels that have a neighbour with another label."""
    padded = np.pad(labels, 1, mode="edge")
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    outlines: NDArray[np.bool_] = np.any([neighbour != labels for neighbour in neighbours], axis=0)
    return outlines
