"""Finds where a model's output lies in its window, if it is smaller.

Shapes alone cannot tell: 32 pixels from a window of 64 may be its middle, or the whole of it at half the resolution.
So the model is shown noise, and the same noise moved along. Only a cropped output moves as far as its input did.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array

Predict = Callable[[Array], Array]  # From one window to its prediction, both with their channels first.

_AMPLITUDES = (1, 1000)  # Of the noise. A model that expects raw counts may not respond to the first.
_MIN_COMPARED_PIXELS = 128  # Fewer could match by chance, so a small output is tried on several samples of noise.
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
    probe = _Probe(predict, window, output)
    for axis in np.flatnonzero(crop).tolist():
        movement = probe.movement(axis)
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

    def __init__(self, predict: Predict, window: Shape, output: Shape) -> None:
        self._predict = predict
        self._window = window
        self._output = output
        self._predictions: dict[tuple[int, int], Array] = {}  # For unmoved noise, by its amplitude and seed.

    def movement(self, axis: int) -> tuple[int, int] | None:
        """How far the input was moved along an axis, and how far the output followed. None if no trial shows that."""
        length = self._output[axis]
        for amplitude, distance in itertools.product(_AMPLITUDES, _distances(length)):
            compared_pixels = math.prod(self._output) // length * (length - distance)
            seeds = range(math.ceil(_MIN_COMPARED_PIXELS / compared_pixels))
            mismatches = np.sum([self._mismatches(amplitude, seed, axis, distance) for seed in seeds], axis=0)
            best, second = np.sort(mismatches)[:2]
            if best < _CLEAR_MATCH * second and (followed := int(mismatches.argmin())):
                return distance, followed
        return None

    def _mismatches(self, amplitude: int, seed: int, axis: int, distance: int) -> list[float]:
        """For each lag up to `distance`, how the prediction for moved noise differs from the first, moved so far."""
        noise = np.random.default_rng(seed).random(self._window, np.float32) * amplitude
        if (amplitude, seed) not in self._predictions:
            self._predictions[amplitude, seed] = self._predict(noise.copy()).astype(np.float32)
        before = np.moveaxis(self._predictions[amplitude, seed], axis + 1, 0)
        after = np.moveaxis(self._predict(np.roll(noise, distance, axis + 1)), axis + 1, 0)[distance:]
        with np.errstate(all="ignore"):
            return [np.abs(after - before[distance - lag :][: len(after)]).mean() for lag in range(distance + 1)]


def _distances(length: int) -> Iterator[int]:
    """The distances to try, for an output of this length.

    A network that pools follows only multiples of its pooling. And they are long, so that a slight resizing shows.
    """
    if length < 2:
        return
    power = 1 << (length // 2).bit_length() - 1  # The largest power of two up to half of it.
    yield from (distance for distance in (power, power * 3 // 2, power * 2) if distance < length)
