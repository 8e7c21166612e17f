"""Keeps many requests in flight, on pools of threads that all remote stores share."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_IN_FLIGHT = 64

_thread = threading.local()  # Its `depth` is the number of `parallel_map` calls that the thread works within.


def parallel_map(request: Callable[[T], R], items: Iterable[T], limit: int = MAX_IN_FLIGHT) -> Iterator[R]:
    """Calls `request` for each item like the built-in `map`, but up to `limit` calls run ahead on threads."""
    pool = _pool(getattr(_thread, "depth", 0))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(request, item))
            if len(pending) >= limit:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@functools.cache
def _pool(depth: int) -> ThreadPoolExecutor:
    """The pool for one depth of nesting. A call that makes further calls must not wait for a thread of its own pool."""
    size = 2 * MAX_IN_FLIGHT  # Reads and writes at once.
    return ThreadPoolExecutor(size, "request", initializer=lambda: setattr(_thread, "depth", depth + 1))
