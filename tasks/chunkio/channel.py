"""How the threads of a worker pass work to each other."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """Takers get all that waits, up to a batch, so batches grow just when their phase falls behind."""

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def put(self, items: Iterable[T]) -> None:
        """Waits while the channel is full, then adds all the items."""
        with self._changed:
            self._changed.wait_for(lambda: self._capacity is None or len(self._items) < self._capacity)
            if not self._closed:
                self._items.extend(items)
            self._changed.notify_all()

    def take(self, most: int) -> list[T]:
        """Waits for an item. Gives none once the channel is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed)
            taken = [self._items.popleft() for _ in range(min(most, len(self._items)))]
            self._changed.notify_all()
        return taken

    def close(self, *, discard: bool = False) -> None:
        with self._changed:
            self._closed = True
            if discard:
                self._items.clear()
            self._changed.notify_all()
