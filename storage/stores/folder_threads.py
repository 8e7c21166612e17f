"""Keeps many calls to a file system in flight. Across a network, each spends nearly all of its time waiting."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_IN_FLIGHT = 64
_MIN_THREADS = 4  # A map gets these however many others are under way, so that none waits for another.
_MIN_PER_CALL = 16  # Fewer files are not worth a thread.

# Further threads are shared out, since a run or a status of many arrays makes many maps at once.
_spare_threads = threading.Semaphore(4 * MAX_IN_FLIGHT)


def threaded_map(call: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Calls `call` for each item like the built-in `map`, but runs ahead on threads. Those end with the iteration."""
    remaining = iter(items)
    first = list(itertools.islice(remaining, MAX_IN_FLIGHT))
    if len(first) < 2:
        yield from map(call, first)
        return
    with _threads(len(first)) as threads:
        pending = deque(threads.submit(call, item) for item in first)
        for item in remaining:
            yield pending.popleft().result()
            pending.append(threads.submit(call, item))
        while pending:
            yield pending.popleft().result()


def shares(count: int, most: int) -> list[slice]:
    """Cuts so many files into runs of up to `most`, short enough for every thread to get one."""
    step = _run_length(count, most, _MIN_PER_CALL)
    return [slice(start, start + step) for start in range(0, count, step)]


def native_rounds(count: int, most: int, least: int = _MIN_PER_CALL) -> Iterator[tuple[slice, int, int]]:
    """Cuts so many files into calls of the native library, which starts its own threads.

    Each is given as its files, the length of a thread's run, and the number of threads. Every thread gets one run.
    """
    step = _run_length(count, most, least)
    with _allowance(min(-(-count // step), MAX_IN_FLIGHT)) as threads:
        for start in range(0, count, step * threads):
            yield slice(start, start + step * threads), step, threads


def _run_length(count: int, most: int, least: int) -> int:
    return min(max(-(-count // MAX_IN_FLIGHT), least), most)


@contextlib.contextmanager
def _allowance(wanted: int) -> Iterator[int]:
    """How many of the wanted threads may run, within the block."""
    count = _MIN_THREADS
    try:
        while count < wanted and _spare_threads.acquire(blocking=False):
            count += 1
        yield count
    finally:
        if count > _MIN_THREADS:
            _spare_threads.release(count - _MIN_THREADS)


@contextlib.contextmanager
def _threads(wanted: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of up to so many threads."""
    with _allowance(wanted) as count:
        threads = ThreadPoolExecutor(count, "files")
        try:
            yield threads
        finally:
            threads.shutdown(cancel_futures=True)
