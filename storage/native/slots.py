"""Which slot of a cache holds which chunk, with no Python object for each."""

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.native.chunks import call


class SlotIndex:
    """A map from chunks' numbers to slots, each of which holds one chunk at most. It is not thread-safe."""

    def __init__(self, slot_count: int) -> None:
        bits = slot_count.bit_length() + 1
        self._table = np.full(1 << bits, -1, np.int64), bits, np.full((slot_count, 2), -1, np.int64)  # See slots.c.

    def find(self, numbers: Integers) -> Integers:
        """The slot of each chunk, or -1."""
        slots = np.empty(len(numbers), np.int64)
        call("find_slots", *self._table, _contiguous(numbers), len(numbers), slots)
        return slots

    def fill(self, slots: Integers, numbers: Integers) -> None:
        """Puts distinct chunks that have no slot in as many empty slots."""
        call("fill_slots", *self._table, _contiguous(numbers), len(numbers), _contiguous(slots))

    def empty(self, slots: Integers) -> None:
        """Forgets what these slots hold, if anything."""
        call("empty_slots", *self._table, _contiguous(slots), len(slots))


def _contiguous(values: Integers) -> Integers:
    return np.ascontiguousarray(values, np.int64)
