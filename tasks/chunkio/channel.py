"""The queue through which the lanes of a worker pass work to each other."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """A thread-safe queue that is emptied in batches, and can be closed.

    Takers get all that waits, up to a limit, so batches grow just when their phase falls behind.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def put(self, items: Iterable[T]) -> None:
        """Waits while the channel is full, then adds all the items. A closed channel ignores them."""
        with self._changed:
            self._changed.wait_for(lambda: self._capacity is None or len(self._items) < self._capacity)
            if not self._closed:
                self._items.extend(items)
            self._changed.notify_all()

    def take(self, limit: int) -> list[T]:
        """Waits for an item, and takes up to `limit`. Returns an empty list once the channel is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed)
            taken = [self._items.popleft() for _ in range(min(limit, len(self._items)))]
            self._changed.notify_all()
        return taken

    def close(self, *, discard: bool = False) -> None:
        """Accepts no more items. Those that wait can still be taken, unless `discard` is set."""
        with self._changed:
            self._closed = True
            if discard:
                self._items.clear()
            self._changed.notify_all()
