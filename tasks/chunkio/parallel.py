"""Spreads a batch of chunks over a pool of I/O threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_and_wait(threads: Executor, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `Executor.map`, but waits for every call, so that none still uses its buffers when an error is raised."""
    if len(items := list(items)) == 1:  # Waking a thread would cost more than a small call does.
        return [function(items[0])]
    futures = [threads.submit(function, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def split_for_threads(count: int, threads: int, max_size: int) -> list[slice]:
    """Cuts so many items into runs of up to `max_size`, short enough for every thread to get one."""
    size = max(1, min(max_size, -(-count // threads)))
    return [slice(start, start + size) for start in range(0, count, size)]
