"""Makes requests to one bucket or web server: patiently, and many at a time."""

import functools
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

from tilewright.core.errors import TilewrightError, refusing_unreadable
from tilewright.storage.stores.remote import credentials
from tilewright.storage.stores.remote.errors import Busy, StoreError, Unreachable, translated
from tilewright.storage.stores.remote.urls import Origin

T = TypeVar("T")
R = TypeVar("R")

IN_FLIGHT = 64
PATIENCE_SECONDS = 30.0
_FIRST_CONTACT_SECONDS = 1.0  # A server that has never answered is more likely a wrong address than an outage.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0

_thread = threading.local()


class Connection:
    """A worker's copy has the driver's endpoint to fall back on, but finds its own credentials."""

    def __init__(self, origin: Origin, inherited: Mapping[str, str] | None = None) -> None:
        self.origin = origin
        with refusing_unreadable():
            self._settings = credentials.settings(origin) if inherited is None else inherited
        self._clients: dict[tuple[bool, bool], Any] = {}
        self._building = threading.Lock()
        self._answered = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.origin, self._settings)

    def request(self, path: str, action: Callable[[Any], T], *, large: bool = False) -> T:
        """Calls `action` with obstore's client, again and again while the server is busy or away.

        obstore could repeat it too, but a writer must look at its fence before each attempt.
        """
        began, pause = None, _FIRST_PAUSE
        while True:
            try:
                return self._attempt(path, action, large, retrying=False)
            except (Busy, Unreachable) as error:
                began = began or time.monotonic()
                patience = PATIENCE_SECONDS if self._answered else _FIRST_CONTACT_SECONDS
                error.exhausted |= time.monotonic() - began > patience
                if error.exhausted:
                    raise
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def series(self, path: str, action: Callable[[Any], T], *, large: bool = False) -> T:
        """For an action of many requests, a listing or an upload in parts. obstore repeats each by itself."""
        if not self._answered and not large:
            self.request(path, lambda client: client.list_with_delimiter(f"{path}/.tilewright/lease".lstrip("/")))
        return self._attempt(path, action, large, retrying=True)

    def _attempt(self, path: str, action: Callable[[Any], T], large: bool, *, retrying: bool) -> T:
        try:
            result = action(self._client(large, retrying))
        except (TilewrightError, MemoryError):
            raise
        except StoreError as error:
            error.filename = error.filename or f"{self.origin}/{path}"
            raise
        except Exception as error:
            failure = translated(error, self.origin)
        else:
            self._answered = True
            return result
        self._answered |= not isinstance(failure, Unreachable)
        failure.filename = f"{self.origin}/{path}"
        raise failure  # Out here, it keeps no link to obstore's error.

    def _client(self, large: bool, retrying: bool) -> Any:
        with self._building:
            if (large, retrying) not in self._clients:
                # The wait for an answer includes the upload, so a large one cannot be held to the short limit.
                options = {"timeout": "15m", "read_timeout": "5m" if large else "20s"}
                retries = {
                    "max_retries": 20 * retrying,
                    "retry_timeout": timedelta(seconds=PATIENCE_SECONDS * (10 if large else 1)),
                    "backoff": {"max_backoff": timedelta(seconds=_LONGEST_PAUSE)},
                }
                self._clients[large, retrying] = credentials.client(self.origin, self._settings, options, retries)
            return self._clients[large, retrying]


def in_flight(request: Callable[[T], R], items: Iterable[T], most: int = IN_FLIGHT) -> Iterator[R]:
    """Like `map`, but up to `most` calls run ahead on threads."""
    threads = _threads(getattr(_thread, "depth", 0))
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(threads.submit(request, item))
            if len(waiting) >= most:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


@functools.cache
def _threads(depth: int) -> ThreadPoolExecutor:
    """A call that makes further calls must not wait for a thread of its own pool."""
    size = 2 * IN_FLIGHT  # Reads and writes at once.
    return ThreadPoolExecutor(size, "request", lambda: setattr(_thread, "depth", depth + 1))
