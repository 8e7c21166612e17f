"""Decoded source chunks, kept on the device so that a neighbour's halo costs no second read."""

import itertools
from collections import deque

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays.chunk_batch import ChunkBatch
from tilewright.storage.native.chunks import new_chunks
from tilewright.storage.native.slots import SlotIndex
from tilewright.tasks.compute.arrays import Array

_NO_CHUNK = -1  # The number in a slot that holds none.


class ChunkCache:
    """The cached chunks of one input. Each has a slot, which is a row of one block and an index into the arrays here.

    The least recently used go first. It is not thread-safe, but a loader may `fill` the slots that it was given.
    """

    def __init__(self, block: Array) -> None:
        count = len(block)
        self.block = block
        self.chunks = new_chunks(np.full(count, _NO_CHUNK))  # What was read for each slot.
        self.errors: dict[int, Exception] = {}  # By slot.
        self.is_ready = np.zeros(count, bool)  # Its loader is done with it, and so the fields above hold.
        self.decode_on_cpu = np.zeros(count, bool)  # Its tile was in flight when a worker crashed.
        self._index = SlotIndex(count)
        self._users = np.zeros(count, np.int32)  # How many tiles hold each slot.
        self._idle_count = count  # Of the slots that no tile holds.
        # The slots that each release left idle, oldest first. One counts only in the latest release that has it.
        self._releases: deque[tuple[int, Integers]] = deque([(0, np.arange(count))])
        self._latest_release = np.zeros(count, np.int64)
        self._release_numbers = itertools.count(1)
        self._queued = count  # The slots in all of `_releases`.

    def has_room(self, numbers: Integers) -> bool:
        """Whether these chunks can be claimed without evicting one that a tile holds."""
        slots = self._index.find(numbers)
        return int(np.count_nonzero((slots < 0) | (self._users[slots] == 0))) <= self._idle_count

    def claim(self, numbers: Integers) -> tuple[Integers, Integers]:
        """Holds these distinct chunks until `release`. Returns their slots, and those that must now be loaded."""
        slots = self._index.find(numbers)
        is_new = slots < 0
        self._hold(slots[~is_new])  # First, so that none of them is evicted to make room for another.
        slots[is_new] = new = self._evict(int(is_new.sum()))
        self._hold(new)
        self.is_ready[new] = False
        self.chunks["number"][new] = missing = numbers[is_new]
        self._index.fill(new, missing)
        return slots, new

    def fill(self, slots: Integers, batch: ChunkBatch) -> None:
        """Notes what was read for these slots."""
        self.chunks.put(slots, batch.chunks)
        self.errors.update((int(slots[place]), error) for place, error in batch.errors.items())

    def first_error(self, slots: Integers) -> Exception | None:
        """The error of the first of these slots that failed to load, if one did."""
        return next(filter(None, map(self.errors.get, slots.tolist())), None) if self.errors else None

    def release(self, slots: Integers) -> None:
        """Lets go of slots, which must be ready. One that failed is forgotten, so that a retry reads it again."""
        self._users[slots] -= 1
        idle = slots[self._users[slots] == 0]
        if self.errors:
            self._forget(slots[[slot in self.errors for slot in slots.tolist()]])
            for slot in idle.tolist():
                self.errors.pop(slot, None)
        self._idle_count += len(idle)
        self._latest_release[idle] = release = next(self._release_numbers)
        self._releases.append((release, idle))
        self._queued += len(idle) + 1
        if self._queued > 4 * len(self._users):  # Nothing else shortens the queue of a cache that never fills.
            waiting = np.concatenate([self._still_idle(*each) for each in self._releases])
            self._latest_release[waiting] = release
            self._releases, self._queued = deque([(release, waiting)]), len(waiting)

    def _hold(self, slots: Integers) -> None:
        self._idle_count -= int(np.count_nonzero(self._users[slots] == 0))
        self._users[slots] += 1

    def _still_idle(self, release: int, slots: Integers) -> Integers:
        idle: Integers = slots[(self._users[slots] == 0) & (self._latest_release[slots] == release)]
        return idle

    def _evict(self, count: int) -> Integers:
        """Empties the idle slots that were released longest ago, and returns them."""
        taken = [np.zeros(0, np.int64)]
        while count:
            release, slots = self._releases.popleft()
            if len(slots) > count:
                self._releases.appendleft((release, slots[count:]))
            taken.append(self._still_idle(release, slots[:count]))
            self._queued -= len(slots[:count])
            count -= len(taken[-1])
        self._forget(evicted := np.concatenate(taken))
        return evicted

    def _forget(self, slots: Integers) -> None:
        self._index.empty(slots)
        self.chunks["number"][slots] = _NO_CHUNK
