"""Connects the driver to Ray: to a cluster that exists, or to a private one."""

import atexit
import contextlib
import logging
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from tilewright.cluster.ray import compat
from tilewright.core.errors import FailedError, RefusedError
from tilewright.tasks.usercode.shipped_files import SCRATCH_VARIABLE

# The environment in which Ray reports no usage statistics and uploads nothing.
QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or under `uv run`, Ray uploads the working folder.
}
_MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # At "0", Ray uses loopback only.
_LONGEST_FOLDER = 38  # Ray's socket paths begin with it, and must fit in 107 bytes.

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
    with compat.without_crash_handler(), compat.without_worker_logs():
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


class PrivateRay:
    """A Ray of this process's own, which begins to start at once under the supervisor in `private_ray.py`.

    It listens on loopback only, contacts nothing, and writes nothing outside a temporary folder.
    """

    def __init__(self, cpus: int, gpus: int) -> None:
        fits = len(tempfile.gettempdir()) + len("/tw-12345678") <= _LONGEST_FOLDER
        folder = tempfile.mkdtemp(prefix="tw-", dir=None if fits else "/tmp")
        # Should Ray ever start its API server after all, this file in its HOME keeps that from the network.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        self._settings = {
            **QUIET_ENVIRONMENT,
            _MULTI_NODE_VARIABLE: "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self._lock = threading.Lock()
        self._cancelled = False
        self._connecting = False  # Once set, it is too late to cancel.
        self.worker_environment = {"HOME": os.path.expanduser("~")}  # Tasks get the real one back.
        supervisor_environment = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),
            SCRATCH_VARIABLE: folder,
            # Ray would kill workers for other programs' use of memory, and they would be taken for crashes.
            "RAY_memory_monitor_refresh_ms": "0",
        }
        with open(Path(folder, "private_ray.log"), "wb") as log:
            self._supervisor = subprocess.Popen(
                # By path, so that it starts without importing the package. -P keeps its siblings off the path.
                [sys.executable, "-P", str(Path(__file__).with_name("private_ray.py")), folder, str(cpus), str(gpus)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **self._settings, **supervisor_environment},
                start_new_session=True,
                text=True,
            )

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Waits for Ray to come up, and connects to it until the block ends."""
        assert self._supervisor.stdout is not None
        with _environment(QUIET_ENVIRONMENT):
            compat.import_ray()
        with self._supervisor.stdout as answer:
            address = answer.readline().strip()
        with self._lock:
            if self._cancelled:
                raise FailedError("Ray is no longer wanted.")
            self._connecting = True
        if not address or address.startswith("!"):
            raise FailedError(f"Ray did not start: {address[2:] or 'it was killed'}. --inline runs without it.")
        try:
            with _environment(self._settings), compat.loopback_only():
                compat.reload_auth_token()
                with _connected(address):
                    yield
        finally:
            compat.reload_auth_token()

    def cancel(self) -> bool:
        """Keeps `connected` from going ahead. Returns True if it is too late for that."""
        with self._lock:
            self._cancelled = not self._connecting
        return self._connecting

    def stop(self) -> None:
        """Ends Ray, and waits until its processes and files are gone."""
        assert self._supervisor.stdin is not None
        # A byte rather than just the end of input: a forked child may hold the pipe open.
        with contextlib.suppress(OSError, ValueError), self._supervisor.stdin as pipe:
            pipe.write("\n")
        self._supervisor.wait()
