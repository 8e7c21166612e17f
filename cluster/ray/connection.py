"""Connects the driver to Ray: to a cluster that exists, or to one whose head it starts."""

import atexit
import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from tilewright.cluster.ray import compat
from tilewright.cluster.ray.node import QUIET_ENVIRONMENT, Node, NodeSettings
from tilewright.core.errors import FailedError, RefusedError

_ray_in_use = threading.Event()  # Set from the start of connecting until the end of disconnecting.


def abandon_connection() -> None:
    """Gives up on disconnecting: the head is gone, and Ray's own exit hook would wait for it too."""
    if shutdown := getattr(sys.modules.get("ray"), "shutdown", None):
        atexit.unregister(shutdown)


@contextlib.contextmanager
def keeping_exit_status() -> Iterator[None]:
    """Wraps a whole program, so that it exits with its own status even if Ray is still in use.

    Ray may then hang or crash the interpreter's last steps, so those are skipped.
    """
    status = 1

    def exit_now() -> None:
        if _ray_in_use.is_set():
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)

    atexit.register(exit_now)  # It runs after the hooks that the program adds.
    try:
        yield
        status = 0
    except SystemExit as end:
        if end.code is None:
            status = 0
        elif isinstance(end.code, int):  # Any other code is a message, which means failure.
            status = end.code
        raise


def already_connected() -> bool:
    """Whether this process is connected to Ray, by the caller or by a run."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets these environment variables until the block ends."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """Connects this process to the Ray at an address until the block ends."""
    import ray

    # The pool reports what matters about a lost worker.
    with compat.without_crash_handler(), compat.without_worker_logs(), compat.without_serializer_addons():
        _ray_in_use.set()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        try:
            yield
        finally:
            ray.shutdown()
            _ray_in_use.clear()


@contextlib.contextmanager
def to_cluster(address: str) -> Iterator[None]:
    """Connects to a cluster that exists until the block ends. Refuses, with a remedy, if that fails."""
    if "://" in address:
        raise RefusedError(f"--address takes the HOST:PORT of the cluster's head, or auto, not {address}.")
    remedy = "Check the address, that the cluster is up, and RAY_AUTH_TOKEN."
    with contextlib.ExitStack() as stack:
        try:
            if address != "auto":  # Ray itself would go on trying for many minutes.
                parts = urlsplit(f"//{address}")
                socket.create_connection((parts.hostname, parts.port or 6379), timeout=10).close()
            stack.enter_context(_environment(QUIET_ENVIRONMENT))
            stack.enter_context(_connected(address))
        except Exception as error:
            cause = str(error).rstrip(".")
            if "InvalidAuthToken" in cause:
                cause = "the token is missing or wrong"
                remedy = "Set RAY_AUTH_TOKEN to the cluster's token."
            raise RefusedError(f"Cannot use the Ray cluster at {address}: {cause}. {remedy}") from None
        yield


def offers_gpus() -> bool:
    """Whether the cluster has a GPU, or an autoscaler that can add one."""
    import ray

    possible = compat.autoscaler_max_resources()
    return bool(ray.cluster_resources().get("GPU") or possible.get("GPU"))


class OwnHead:
    """The head of a cluster of this process's own, which begins to start at once."""

    def __init__(self, settings: NodeSettings, node: Node | None = None) -> None:
        """`node` is one that an earlier run has started with these settings."""
        self.node = node or Node(settings)
        self.settings = settings
        self._lock = threading.Lock()
        self._cancelled = False
        self._connecting = False  # Once set, it is too late to cancel.

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Waits for Ray to come up, and connects to it until the block ends."""
        with _environment(QUIET_ENVIRONMENT):
            compat.import_ray()
        self.node.wait_for_start()
        with self._lock:
            if self._cancelled:
                raise FailedError("Ray is no longer wanted.")
            self._connecting = True
        if not self.node.address:
            raise FailedError(f"Ray did not start: {self.node.cause_of_end}. --inline runs without it.")
        try:
            with _environment(self.settings.environment), compat.loopback_only(self.settings.is_on_loopback):
                compat.reload_auth_token()
                with _connected(self.node.address):
                    yield
        finally:
            compat.reload_auth_token()

    def cancel(self) -> bool:
        """Keeps `connected` from going ahead. Returns True if it is too late for that."""
        with self._lock:
            self._cancelled = not self._connecting
        return self._connecting
