"""The queue through which the lanes of a worker pass work to each other."""

import math
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")


class _Closable(Generic[T]):
    """A thread-safe queue that is emptied in batches, and can be closed.

    Takers get all that waits, up to a limit, so batches grow just when their phase falls behind.
    """

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def close(self, *, discard: bool = False) -> None:
        """Accepts no more items. Those that wait can still be taken, unless `discard` is set."""
        with self._changed:
            self._closed = True
            if discard:
                self._items.clear()
            self._changed.notify_all()


class Channel(_Closable[T]):
    """A queue of single items."""

    def put(self, items: Iterable[T]) -> None:
        """Adds items. A closed channel ignores them."""
        with self._changed:
            if not self._closed:
                self._items.extend(items)
            self._changed.notify_all()

    def take(self, limit: int) -> list[T]:
        """Waits for an item, and takes up to `limit`. Returns an empty list once the channel is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed)
            return [self._items.popleft() for _ in range(min(limit, len(self._items)))]


class ArrayChannel(_Closable[tuple[T, NDArray[Any]]]):
    """A queue of the elements of arrays. Each array has a tag, and may be taken in parts."""

    def __init__(self, capacity: float = math.inf) -> None:
        super().__init__()
        self._capacity = capacity
        self._count = 0  # Of the elements that wait.

    def put(self, tag: T, elements: NDArray[Any]) -> None:
        """Waits while the channel is full, then adds all the elements. A closed channel ignores them."""
        with self._changed:
            self._changed.wait_for(lambda: self._count < self._capacity or not self._items)
            if len(elements) and not self._closed:
                self._items.append((tag, elements))
                self._count += len(elements)
                self._changed.notify_all()

    def take(self, limit: int, *, keep_whole: bool = False) -> list[tuple[T, NDArray[Any]]]:
        """Waits for an element, and takes up to `limit`. Returns an empty list once the channel is closed and empty.

        With `keep_whole`, an array is taken in parts only if it alone is beyond the limit.
        """
        taken: list[tuple[T, NDArray[Any]]] = []
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed)
            while self._items and limit:
                if keep_whole and taken and len(self._items[0][1]) > limit:
                    break
                tag, elements = self._items.popleft()
                if len(elements) > limit:
                    self._items.appendleft((tag, elements[limit:]))
                taken.append((tag, elements := elements[:limit]))
                limit -= len(elements)
                self._count -= len(elements)
            self._changed.notify_all()
        return taken
