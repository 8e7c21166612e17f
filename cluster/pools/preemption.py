"""Watches for a cloud's notice that it is taking this machine back.

On a notice a worker has Ray drain its node, so the workers of any job there commit and leave. On the driver's machine
the driver asks instead. If the service cannot be read, the run says so and goes on. TILEWRIGHT_PREEMPTION_URL, as
http://HOST:PORT, replaces the service's address, and a node's own setting comes before the driver's.
"""

import contextlib
import contextvars
import http.client
import json
import logging
import os
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from tilewright.core.errors import RefusedError

log = logging.getLogger(__name__)

URL_VARIABLE = "TILEWRIGHT_PREEMPTION_URL"
WARNING_SECONDS = {"aws": 120, "gcp": 30, "azure": 30}  # From the notice to the machine's end.

_METADATA_URL = "http://169.254.169.254"  # The same on all three clouds.
_PERIOD_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0
# Failed requests in a row before a warning. The services throttle, and Azure's is slow to wake.
_TOLERATED_FAILURES = 3


@dataclass(frozen=True)
class Preemption:
    """Where to ask for a cloud's preemption notice. The driver sends it to each worker."""

    cloud: str  # A key of WARNING_SECONDS.
    url: str  # The address of the instance metadata service.

    @classmethod
    def for_cloud(cls, cloud: str, default: str = _METADATA_URL) -> "Preemption":
        """The watch for a cloud, at the address in this machine's environment, or else at `default`."""
        url = os.environ.get(URL_VARIABLE) or default
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme == "http" and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
                return cls(cloud, url)
        raise RefusedError(f"{URL_VARIABLE} must have the form http://HOST:PORT. Correct it, or unset it.")

    @contextlib.contextmanager
    def watching(self, on_notice: Callable[[], None]) -> Iterator[None]:
        """Watches for the notice, as `watch` does, until the block ends."""
        ended = self.watch(on_notice)
        try:
            yield
        finally:
            ended.set()

    def watch(self, on_notice: Callable[[], None], watchers: int = 1) -> threading.Event:
        """Calls `on_notice` on a thread when the notice comes, unless the returned event is set first.

        The services allow few requests, so the more `watchers` a machine has, the less often each asks.
        """
        service = _MetadataService(self.url)
        ended = threading.Event()
        has_notice = {"aws": service.aws, "gcp": service.gcp, "azure": service.azure}[self.cloud]
        period = _PERIOD_SECONDS * min(max(watchers / 2, 1), 5)

        def poll() -> None:
            failures = 0
            warned = False
            while not ended.wait(period * random.uniform(0.5, 1)):
                try:
                    if has_notice():
                        break
                    failures = 0
                except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
                    failures += 1
                    if failures > _TOLERATED_FAILURES and not warned:
                        warned = True
                        log.warning(
                            f"Cannot read {self.cloud}'s preemption notice on {os.uname().nodename}: {error}. "
                            "Until it can be read, a preemption there comes unannounced."
                        )
            if not ended.is_set():
                on_notice()

        threading.Thread(target=contextvars.copy_context().run, args=[poll], name="preemption", daemon=True).start()
        return ended


class _MetadataService:
    """An instance metadata service. http.client uses no proxy and follows no redirect, as these require."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._token: str | None = None  # AWS's session token.
        self._name: str | None = None  # This machine's name on Azure.

    def _request(self, method: str, path: str, headers: dict[str, str], *, optional: bool = False) -> str:
        """Returns the body of the answer to one request. If `optional`, a 404 gives an empty one."""
        parts = urlsplit(self._url)
        with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request(method, parts.path.rstrip("/") + path, headers=headers)
            response = connection.getresponse()
            if optional and response.status == 404:
                return ""
            if response.status != 200:
                self._token = None  # It may have expired.
                raise OSError(f"{self._url} answered {response.status} {response.reason}")
            return response.read().decode().strip()

    def aws(self) -> bool:
        """Whether AWS has given this spot instance notice."""
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        self._token = self._token or self._request("PUT", "/latest/api/token", lifetime)
        headers = {"X-aws-ec2-metadata-token": self._token}
        notice = self._request("GET", "/latest/meta-data/spot/instance-action", headers, optional=True)
        return bool(notice and json.loads(notice)["action"])

    def gcp(self) -> bool:
        """Whether Google Cloud has preempted this machine."""
        answer = self._request("GET", "/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if answer not in ("TRUE", "FALSE"):
            raise ValueError(f"{self._url} answered neither TRUE nor FALSE")
        return answer == "TRUE"

    def azure(self) -> bool:
        """Whether Azure has scheduled this machine's preemption."""
        headers = {"Metadata": "true"}
        name_path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        self._name = self._name or self._request("GET", name_path, headers)
        events = json.loads(self._request("GET", "/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
        # The events of the other machines in a scale set arrive here too.
        return any(event["EventType"] == "Preempt" and self._name in event["Resources"] for event in events)
