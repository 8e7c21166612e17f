"""Temporary GPU memory for the codecs."""

from typing import Any

import cupy as cp
import numpy as np


class Scratch:
    """One lane's device buffers, kept from batch to batch so that the memory pool does not fragment."""

    def __init__(self) -> None:
        self._buffers: dict[str, Any] = {}

    def address(self, name: str, size: int) -> int:
        """The address of the named buffer, with at least `size` bytes. What it held is lost if it has to grow."""
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)  # First, so that the old and the new are never held together.
            self._buffers[name] = cp.empty(max(size, 1), np.uint8)
        return int(self._buffers[name].data.ptr)
