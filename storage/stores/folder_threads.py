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


def shares(count: int, most: int, least: int = _MIN_PER_CALL) -> list[slice]:
    """Cuts so many files into runs of up to `most`, short enough for every thread to get one."""
    step = min(max(-(-count // MAX_IN_FLIGHT), least), most)
    return [slice(start, start + step) for start in range(0, count, step)]


@contextlib.contextmanager
def _threads(wanted: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of up to so many threads."""
    with contextlib.ExitStack() as stack:
        count = _MIN_THREADS
        while count < wanted and _spare_threads.acquire(blocking=False):
            stack.callback(_spare_threads.release)
            count += 1
        threads = ThreadPoolExecutor(count, "files")
        stack.callback(threads.shutdown, cancel_futures=True)
        yield threads
