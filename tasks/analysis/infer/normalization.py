"""The parameter `normalize` of `infer`: windows as standard scores, by given values or by their own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.tasks.compute.arrays import Array, array_module


@dataclass(frozen=True)
class Normalization:
    """Subtracts a mean from each channel, and divides it by a standard deviation."""

    # The means and the deviations, for each channel. None stands for each window's own.
    given: tuple[tuple[float, ...], tuple[float, ...]] | None

    @classmethod
    def parse(cls, value: Any, channels: int) -> "Normalization":
        """Checks the parameter, for a source with so many channels."""
        if isinstance(value, str) and value == "window":
            return cls(None)
        try:
            if not isinstance(value, tuple | list | np.ndarray):
                raise TypeError
            means, deviations = (np.broadcast_to(np.asarray(part, np.float64), channels) for part in value)
        except (TypeError, ValueError):
            shown = value.tolist() if isinstance(value, np.ndarray) else value
            per_channel = f", or [[MEANS],[STDS]] with {channels} of each for the channels" if channels > 1 else ""
            message = f"normalize must be window, or MEAN,STD{per_channel}, but is {shown!r}."
            if channels == 1 and isinstance(shown, tuple | list) and any(hasattr(part, "__len__") for part in shown):
                message += " The array counts as one channel. If it has several, give channel_axis."
            raise RefusedError(message) from None
        if not (np.isfinite([means, deviations]).all() and (deviations > 0).all()):
            raise RefusedError(
                "normalize needs finite means, and then standard deviations above 0, "
                f"but has {means.tolist()} and {deviations.tolist()}."
            )
        return cls((tuple(means.tolist()), tuple(deviations.tolist())))

    def describe(self) -> object:
        """What the job's identity holds."""
        return "window" if self.given is None else [list(part) for part in self.given]

    def apply(self, batch: Array, present: Array) -> Array:
        """A float64 batch, which it overwrites, as float32 scores. Elements that are not `present` become 0."""
        xp = array_module(batch)
        values, present = (array.reshape(*batch.shape[:2], -1) for array in (batch, present))
        if self.given is None:
            means, deviations = _statistics(values, present & xp.isfinite(values))
        else:
            means, deviations = xp.asarray(self.given)[..., None]
        values -= means
        values /= deviations
        return xp.where(present, values.astype(np.float32), np.float32(0)).reshape(batch.shape)


def _statistics(values: Array, counted: Array) -> tuple[Array, Array]:
    """The means and standard deviations of the counted values along the last axis. Equal ones get a deviation of 1."""
    xp = array_module(values)
    count = xp.maximum(counted.sum(axis=-1, keepdims=True), 1)
    # Measured from one of their own, equal values are exactly 0. A rounded mean would leave noise to be magnified.
    largest = xp.where(counted, values, -np.inf).max(axis=-1, keepdims=True)
    largest = xp.where(xp.isfinite(largest), largest, 0)
    offsets = xp.where(counted, values - largest, 0)
    mean_offset = offsets.sum(axis=-1, keepdims=True) / count
    offsets -= mean_offset
    offsets *= counted
    offsets *= offsets
    deviations = xp.sqrt(offsets.sum(axis=-1, keepdims=True) / count)
    return largest + mean_offset, xp.where(deviations > 0, deviations, 1)
