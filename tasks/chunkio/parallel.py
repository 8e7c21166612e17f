"""Spreads a batch of chunks over a pool of I/O threads."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def each(threads: Executor, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`, but no call is still using its buffers when an error is raised."""
    futures = [threads.submit(function, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def grouped(items: Sequence[T], threads: int, most: int) -> list[Sequence[T]]:
    """Runs of up to `most` items, short enough for every thread to get one."""
    size = max(1, min(most, -(-len(items) // threads)))
    return [items[at : at + size] for at in range(0, len(items), size)]
