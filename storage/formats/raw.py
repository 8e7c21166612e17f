"""Reads boxes of an array that lies uncompressed in a file."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape, ravel
from tilewright.storage.stores.folder import FileReader

_RUN_BYTES = 4096  # Shorter reads cost more in calls than in bytes.


class RawReader:
    """In C order. It is not mapped, since a mapped file that shrinks kills the process."""

    def __init__(self, path: str, offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._path, self._offset, self._shape, self._dtype = path, offset, shape, dtype
        if (size := os.path.getsize(path)) < (needed := offset + math.prod(shape) * dtype.itemsize):
            raise ValueError(f"it has {size:,} bytes of {needed:,}")

    @property
    def unit(self) -> Shape:
        """The smallest box that is worth a read."""
        unit, wanted = [], _RUN_BYTES // max(self._dtype.itemsize, 1)
        for length in reversed(self._shape):
            unit.append(max(min(length, 1 << max(wanted.bit_length() - 1, 0)), 1))
            wanted //= unit[-1]
        return tuple(reversed(unit))

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(box.shape, self._dtype)
        axis = max((i for i, n in enumerate(box.shape) if n < self._shape[i]), default=0)
        starts = Box(box.start[:axis], box.stop[:axis])
        with FileReader(self._path) as file:
            for start, run in zip(starts.indices(), values.reshape(starts.size, -1).view(np.uint8), strict=True):
                at = self._offset + ravel(start + box.start[axis:], self._shape) * self._dtype.itemsize
                if file.read_into(run.data, at) < run.size:
                    raise ValueError("it ends early")
        return values
