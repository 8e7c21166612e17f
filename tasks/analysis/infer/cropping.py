"""Finds where a model's output lies in its window, if it is smaller.

Shapes alone cannot tell: 32 pixels from a window of 64 may be its middle, or the whole of it at half the resolution.
So the model is shown noise, and the same noise moved along. Only a cropped output moves as far as its input did.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array

Predict = Callable[[Array], Array]  # From one window to its prediction, both with their channels first.

_AMPLITUDES = (1, 1000)  # Of the noise. A model that expects raw counts may not respond to the first.
_CLEAR_MATCH = 0.25  # The best distance counts if its mismatch is under this share of every other's.
_RESIZE_REMEDY = "Make the model resize its output to its window, and add a downsample step if you want fewer pixels."


def find_crop(predict: Predict, window: Shape, output: Shape) -> Shape:
    """The pixels that a model leaves out on each side of each axis. Refuses one whose output is not such a crop.

    `window` has the input's channels first, and `output` has none.
    """
    sizes = window[1:]
    turns = f"the model turns a window of {format_shape(sizes)} into {format_shape(output)}"
    if any(length > size for length, size in zip(output, sizes, strict=True)):
        raise RefusedError(f"{turns}. An output that is larger than its window is not supported.")
    crop = tuple((size - length) // 2 for size, length in zip(sizes, output, strict=True))
    if any((size - length) % 2 for size, length in zip(sizes, output, strict=True)):
        raise RefusedError(
            f"{turns}, which cannot lie in its middle. If the model crops, choose a window that it shortens by an even "
            f"number. If it is strided, that is not supported. {_RESIZE_REMEDY}"
        )
    probe = _Probe(predict, window)
    for axis in np.flatnonzero(crop).tolist():
        movement = probe.movement(axis, output[axis])
        if movement is None:
            raise RefusedError(
                f"{turns}, and a trial on noise does not show whether that is the window's middle or all of it at a "
                f"lower resolution. If it is the middle, as after unpadded convolutions, add crop={format_shape(crop)}."
                " A strided output is not supported."
            )
        if movement[0] != movement[1]:
            raise RefusedError(
                f"{turns}. When its input moves by {movement[0]} pixels, its output moves by {movement[1]}, so it is "
                f"strided or resized, which is not supported. {_RESIZE_REMEDY}"
            )
    return crop


class _Probe:
    """Shows a model noise."""

    def __init__(self, predict: Predict, window: Shape) -> None:
        self._predict = predict
        self._window = window
        self._unmoved: dict[int, Array] = {}  # The prediction for each amplitude.

    def movement(self, axis: int, length: int) -> tuple[int, int] | None:
        """How far the input was moved along an axis, and how far the output followed. None if no trial shows that."""
        for amplitude in _AMPLITUDES:
            noise = np.random.default_rng(0).random(self._window, np.float32) * amplitude
            for distance in _distances(length):
                if amplitude not in self._unmoved:
                    self._unmoved[amplitude] = self._predict(noise.copy()).astype(np.float32)
                moved = self._predict(np.roll(noise, distance, axis + 1))
                followed = _displacement(self._unmoved[amplitude], moved, axis + 1, distance)
                if followed:
                    return distance, followed
        return None


def _distances(length: int) -> Iterator[int]:
    """The distances to try, for an output of this length.

    A network that pools follows only multiples of its pooling. And they are long, so that a slight resizing shows.
    """
    if length < 2:
        return
    power = 1 << (length // 2).bit_length() - 1  # The largest power of two up to half of it.
    yield from (distance for distance in (power, power * 3 // 2, power * 2) if distance < length)


def _displacement(before: Array, after: Array, axis: int, most: int) -> int | None:
    """The distance of up to `most` by which `after` is `before` moved along an axis, if one fits far the best."""
    before, after = np.moveaxis(before, axis, 0), np.moveaxis(after, axis, 0)
    count = len(after) - most
    with np.errstate(all="ignore"):
        mismatches = np.array([np.abs(after[most:] - before[most - lag :][:count]).mean() for lag in range(most + 1)])
    best, second = np.sort(mismatches)[:2]
    return int(mismatches.argmin()) if best < _CLEAR_MATCH * second else None
