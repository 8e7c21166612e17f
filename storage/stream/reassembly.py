"""Puts the frames of each transfer in order, within a fixed amount of memory."""

import heapq
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tilewright.storage.stores.disk import Data
from tilewright.storage.stream.wire import Frame

OVERHEAD = 512  # Bytes that it takes to hold a frame, besides its payload.


class Receptacle(Protocol):
    def append(self, data: Data) -> None: ...

    def close(self) -> None: ...


R = TypeVar("R", bound=Receptacle)


@dataclass(eq=False)
class _Transfer(Generic[R]):
    into: R
    size: int = 0
    early: list[tuple[int, bool, bytes]] = field(default_factory=list)  # A heap, by offset.
    held: int = 0
    ended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def drain(self, frame: Frame) -> Iterator[tuple[int, bool, Data]]:
        yield frame.offset, frame.last, frame.payload
        while self.early and self.early[0][0] <= self.size:
            self.held -= len(self.early[0][2]) + OVERHEAD
            yield heapq.heappop(self.early)


class Assembler(Generic[R]):
    """For any threads. The transfers that were heard of longest ago are given up first."""

    def __init__(self, begin: Callable[[Frame], R], most: int, room: int) -> None:
        """`most` counts transfers, and `room` the bytes of frames that came early."""
        self._begin, self._most, self._room, self._held = begin, most, room, 0
        self._transfers: OrderedDict[Hashable, _Transfer[R]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, frame: Frame) -> tuple[bool, R | None]:
        """Whether all before the frame has arrived, and the whole if it now has. The caller closes that."""
        key = frame.job, frame.chunk, frame.transfer
        with self._lock:
            transfer = self._transfers[key] = self._transfers.get(key) or _Transfer(self._begin(frame))
            self._transfers.move_to_end(key)
        with transfer.lock:
            if transfer.ended:
                return False, None
            before, in_order = transfer.held, frame.offset <= transfer.size
            if in_order:
                for offset, last, payload in transfer.drain(frame):
                    transfer.into.append(fresh := payload[transfer.size - offset :])
                    transfer.size += len(fresh)
                    if last and offset + len(payload) == transfer.size:
                        transfer.ended, transfer.held = True, 0
                        break
            else:
                heapq.heappush(transfer.early, (frame.offset, frame.last, bytes(frame.payload)))
                transfer.held += len(frame.payload) + OVERHEAD
            whole = transfer.into if transfer.ended else None
            with self._lock:
                self._held += transfer.held - before
                if transfer.ended and self._transfers.get(key) is transfer:
                    del self._transfers[key]
        self._trim(self._most)
        return in_order, whole

    def close(self) -> None:
        self._trim(0)

    def _trim(self, most: int) -> None:
        while True:
            with self._lock:
                if not self._transfers or (len(self._transfers) <= most and self._held <= self._room):
                    return
                transfer = self._transfers.popitem(last=False)[1]
            with transfer.lock, self._lock:
                if not transfer.ended:
                    transfer.ended, self._held = True, self._held - transfer.held
                    transfer.into.close()
