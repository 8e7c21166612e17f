"""Puts the frames of each transfer in order, within a fixed amount of memory.

A transfer is one sending of a stored object, or of the array's description. Its frames may come late, or twice.
"""

import heapq
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stream.wire import Frame

FRAME_OVERHEAD_BYTES = 512  # The memory that it takes to hold a frame, besides its payload.


class TransferSink(Protocol):
    """Where the bytes of one transfer go, in order."""

    def append(self, data: BytesLike) -> None:
        """Adds the next bytes, which may be none."""

    def close(self) -> None:
        """Frees what it holds."""


D = TypeVar("D", bound=TransferSink)


class _Fragment(NamedTuple):
    """A frame's part of its transfer. Fragments sort by offset."""

    offset: int
    last: bool
    payload: BytesLike


@dataclass(eq=False)
class _Transfer(Generic[D]):
    """The state of one transfer. Its lock guards the rest."""

    destination: D
    size: int = 0  # The bytes that the destination has had.
    early: list[_Fragment] = field(default_factory=list)  # A heap of the fragments that wait for a gap to be filled.
    early_bytes: int = 0  # The memory that `early` takes.
    ended: bool = False  # It is complete, or was given up.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def append(self, frame: Frame) -> None:
        """Passes on a frame that leaves no gap, and then the early fragments that follow on from it."""
        for offset, last, payload in self._contiguous_fragments(frame):
            new_bytes = payload[self.size - offset :]
            self.destination.append(new_bytes)
            self.size += len(new_bytes)
            if last and offset + len(payload) == self.size:
                self.ended = True
                self.early_bytes = 0
                return

    def keep_for_later(self, frame: Frame) -> None:
        """Holds a copy of a frame that has come early."""
        heapq.heappush(self.early, _Fragment(frame.offset, frame.last, bytes(frame.payload)))
        self.early_bytes += len(frame.payload) + FRAME_OVERHEAD_BYTES

    def _contiguous_fragments(self, frame: Frame) -> Iterator[tuple[int, bool, BytesLike]]:
        """The frame's own fragment, and then each early one for as long as `size` has reached it."""
        yield frame.offset, frame.last, frame.payload
        while self.early and self.early[0].offset <= self.size:
            fragment = heapq.heappop(self.early)
            self.early_bytes -= len(fragment.payload) + FRAME_OVERHEAD_BYTES
            yield fragment


class Reassembler(Generic[D]):
    """Joins frames into whole transfers. It is safe to share between threads.

    Beyond either of its limits it gives up transfers, first those whose latest frame is the oldest.
    """

    def __init__(self, open_destination: Callable[[Frame], D], max_transfers: int, max_early_bytes: int) -> None:
        """`open_destination` is called with the first frame to arrive of each transfer."""
        self._open_destination = open_destination
        self._max_transfers = max_transfers
        self._max_early_bytes = max_early_bytes
        self._lock = threading.Lock()  # It guards the two below. A transfer's lock is never taken while this is held.
        self._transfers: OrderedDict[Hashable, _Transfer[D]] = OrderedDict()
        self._early_bytes = 0

    def add(self, frame: Frame) -> tuple[bool, D | None]:
        """Takes a frame. Returns whether all before it has arrived, and the destination if the transfer is now whole.

        The caller closes that destination.
        """
        key = frame.job, frame.chunk, frame.transfer
        with self._lock:
            transfer = self._transfers.get(key)
            if transfer is None:
                transfer = self._transfers[key] = _Transfer(self._open_destination(frame))
            self._transfers.move_to_end(key)
        with transfer.lock:
            if transfer.ended:
                return False, None
            early_bytes_before = transfer.early_bytes
            in_order = frame.offset <= transfer.size
            if in_order:
                transfer.append(frame)
            else:
                transfer.keep_for_later(frame)
            completed = transfer.destination if transfer.ended else None
            with self._lock:
                self._early_bytes += transfer.early_bytes - early_bytes_before
                if transfer.ended and self._transfers.get(key) is transfer:
                    del self._transfers[key]
        self._evict(self._max_transfers)
        return in_order, completed

    def close(self) -> None:
        """Gives up every unfinished transfer."""
        self._evict(0)

    def _evict(self, max_transfers: int) -> None:
        """Gives up the stalest transfers until at most this many are left, and their early frames fit."""
        while True:
            with self._lock:
                within_limits = len(self._transfers) <= max_transfers and self._early_bytes <= self._max_early_bytes
                if within_limits or not self._transfers:
                    return
                _, transfer = self._transfers.popitem(last=False)
            with transfer.lock, self._lock:
                if not transfer.ended:
                    transfer.ended = True
                    self._early_bytes -= transfer.early_bytes
                    transfer.destination.close()
