"""Reads boxes of an array that lies uncompressed in a file."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape
from tilewright.storage.native.files import read_runs
from tilewright.storage.stores.folder import FileReader

_MIN_READ_BYTES = 4096  # Shorter reads cost more in calls than in bytes.


class RawReader:
    """A reader of an uncompressed array in C order, which begins at an offset in a file.

    The file is not memory-mapped, since a mapped file that shrinks kills the process.
    """

    def __init__(self, path: str, offset: int, shape: Shape, dtype: np.dtype[Any], gap: int = 0) -> None:
        """`gap` is the number of other bytes that lie between one index of the first axis and the next."""
        self._path = path
        self._offset = offset
        self._shape = shape
        self._dtype = dtype
        self._gap = gap
        self._strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        size = os.path.getsize(path)
        needed = offset + math.prod(shape) * dtype.itemsize
        if gap:
            self._strides[0] += gap
            needed += gap * (shape[0] - 1)
        if size < needed:
            raise ValueError(f"it has {size:,} bytes of {needed:,}")

    @property
    def native_offset(self) -> int | None:
        """Where the values begin, if they have no gaps and this machine's byte order."""
        return self._offset if self._dtype.isnative and not self._gap else None

    @property
    def read_unit(self) -> Shape:
        """The shape of the smallest box that is worth a read."""
        return contiguous_read_unit(self._shape, self._dtype.itemsize)

    def read(self, box: Box) -> NDArray[Any]:
        """The values within a box, with one read for each run of them that is contiguous in the file."""
        values = np.empty(box.shape, self._dtype)
        # A run spans the last axis that the box covers in part, and all the axes after that.
        run_axis = max((axis for axis, length in enumerate(box.shape) if length < self._shape[axis]), default=0)
        if self._gap:
            run_axis = max(run_axis, 1)
        offsets = np.array([self._offset + int(np.dot(box.start, self._strides))])
        for length, stride in zip(box.shape[:run_axis], self._strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(length) * stride).reshape(-1)
        runs = values.reshape(len(offsets), -1).view(np.uint8)
        with FileReader(self._path) as file:
            done = read_runs(file.descriptor, offsets, runs)
            for offset, run in zip(offsets[done:].tolist(), runs[done:], strict=True):  # This names the error.
                if file.read_into(run.data, offset) < run.size:
                    raise ValueError("it ends early")
        return values


def contiguous_read_unit(shape: Shape, itemsize: int) -> Shape:
    """The shape of the smallest box that is worth a read, of values that are stored in C order."""
    elements = _MIN_READ_BYTES // max(itemsize, 1)
    unit = []
    for length in reversed(shape):
        power_of_two = 1 << max(elements.bit_length() - 1, 0)  # The largest within `elements`, or else 1.
        unit.append(max(min(length, power_of_two), 1))
        elements //= unit[-1]
    return tuple(reversed(unit))
