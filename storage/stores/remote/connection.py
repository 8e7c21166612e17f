"""Makes requests to one bucket or web server, and retries them while it is busy or out of reach."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from tilewright.core.errors import TilewrightError, refusing_unreadable
from tilewright.storage.stores.remote import credentials, plain_http
from tilewright.storage.stores.remote.errors import (
    BadRequest,
    Busy,
    StoreError,
    Unreachable,
    WrongRegion,
    translate_error,
)
from tilewright.storage.stores.remote.traits import Traits
from tilewright.storage.stores.remote.urls import Origin

T = TypeVar("T")

RETRY_SECONDS = 30.0  # For how long a request is retried.
_FIRST_CONTACT_SECONDS = 1.0  # A server that has never answered is more likely a wrong address than an outage.
# The pause between attempts doubles from the first to the longest, in seconds.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 4.0


class Connection:
    """The clients for one bucket or web server, which are built when first needed.

    A worker's copy has the driver's endpoint to fall back on, but finds its own credentials.
    """

    def __init__(
        self, origin: Origin, inherited: Mapping[str, str] | None = None, traits: Traits | None = None
    ) -> None:
        self.origin = origin
        self.traits = traits or Traits()
        with refusing_unreadable():
            self._settings = credentials.read_settings(origin) if inherited is None else inherited
        self._clients: dict[tuple[bool, bool], Any] = {}  # By the arguments of `_client`.
        self._clients_lock = threading.Lock()
        self._answered = False  # Whether the server has ever answered.

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.origin, self._settings, self.traits)

    @property
    def address(self) -> tuple[object, ...]:
        """What tells this bucket from one of the same name at another endpoint."""
        return self.origin, *sorted(self._settings.items())

    @property
    def takes_403_as_absent(self) -> bool:
        """Whether the user has said that a web server withholds no chunk."""
        return credentials.is_true(self._settings.get("absent_403", ""))

    def request(self, path: str, action: Callable[[Any], T], *, large: bool = False) -> T:
        """Calls `action` with obstore's client, again and again while the server is busy or away.

        obstore could repeat it too, but a writer must check its fence before each attempt.
        """
        first_failure = None
        pause = _FIRST_PAUSE
        region = self.traits.region
        while True:
            try:
                return self._attempt(path, action, large, retrying=False)
            except (WrongRegion, BadRequest):
                self._find_region()
                if self.traits.region == region:
                    raise
                region = self.traits.region
            except (Busy, Unreachable) as error:
                if first_failure is None:
                    first_failure = time.monotonic()
                limit = RETRY_SECONDS if self._answered else _FIRST_CONTACT_SECONDS
                if time.monotonic() - first_failure > limit:
                    error.exhausted = True
                if error.exhausted:
                    raise
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _find_region(self) -> None:
        """Asks S3 for the bucket's region, unless it has told that before, and makes later requests there."""
        with self._clients_lock:
            if self.origin.scheme == "s3" and self.traits.region is None:
                self.traits.region = plain_http.bucket_region(self.origin.host, self._current_settings())
                self._clients.clear()

    def _current_settings(self) -> dict[str, str]:
        """This process's settings, filled in with the driver's. The region that S3 has named overrides both."""
        settings = {**self._settings, **credentials.read_settings(self.origin)}
        return settings | {"region": self.traits.region} if self.traits.region else settings

    def multi_request(self, path: str, action: Callable[[Any], T], *, large: bool = False) -> T:
        """Calls an action that makes many requests, such as a listing or an upload in parts.

        obstore retries each of them by itself.
        """
        if not self._answered and not large:
            # A small request comes first, so that a wrong address gets the short limit and not obstore's retries.
            # It also settles the region, which a listing cannot change once it has begun.
            self.request(path, lambda client: client.list_with_delimiter(f"{path}/.tilewright/lease".lstrip("/")))
        return self._attempt(path, action, large, retrying=True)

    def _attempt(self, path: str, action: Callable[[Any], T], large: bool, *, retrying: bool) -> T:
        """Calls `action` once, and turns obstore's errors into a StoreError that names the path."""
        try:
            result = action(self._client(large, retrying))
        except (TilewrightError, MemoryError):
            raise
        except StoreError as error:
            error.filename = error.filename or f"{self.origin}/{path}"
            raise
        except Exception as error:
            failure = translate_error(error, self.origin)
        else:
            self._answered = True
            return result
        if not isinstance(failure, Unreachable | WrongRegion | BadRequest):
            self._answered = True
        failure.filename = f"{self.origin}/{path}"
        raise failure  # Out here, it keeps no link to obstore's error.

    def _client(self, large: bool, retrying: bool) -> Any:
        """obstore's client, with long timeouts if `large`, and with its own retries if `retrying`."""
        with self._clients_lock:
            if (large, retrying) not in self._clients:
                # The wait for an answer includes the upload, so a large one cannot be held to the short limit.
                options = {"timeout": "15m", "read_timeout": "5m" if large else "20s"}
                retries = {
                    "max_retries": 20 if retrying else 0,
                    "retry_timeout": timedelta(seconds=RETRY_SECONDS * (10 if large else 1)),
                    "backoff": {"max_backoff": timedelta(seconds=_LONGEST_PAUSE)},
                }
                settings = self._current_settings()
                self._clients[large, retrying] = credentials.build_client(self.origin, settings, options, retries)
            return self._clients[large, retrying]
