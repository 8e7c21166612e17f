"""Shares a process's connection to Ray among the runs on its threads.

Ray allows a process one connection. The first run opens it, later ones that want the same cluster use it too, and the
last to end closes it. A run that wants another cluster waits for that.
A private Ray may outlast the connection, as the `idle_ray`.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.cluster.ray import connection, idle_ray
from tilewright.cluster.ray.idle_ray import IdleRay, Spare
from tilewright.cluster.ray.node import NodeSettings
from tilewright.core.errors import FailedError, RefusedError, TilewrightError

_CONNECT_SECONDS = 15.0
_DISCONNECT_SECONDS = 3.0
_STUCK_SECONDS = 60.0  # A connection that has been closing for longer is not waited for.

_lock = threading.Lock()  # Guards `_current` and its count of users.
_current: "SharedConnection | None" = None  # Set from the start of connecting until the end of disconnecting.


@dataclass(frozen=True)
class PrivateCluster:
    """The size of a private Ray."""

    cpus: int
    gpus: int


# Settings are those of a head to start, for others to join. Text is an address. None is the caller's own connection.
Cluster = PrivateCluster | NodeSettings | str | None


def caller_is_connected() -> bool:
    """Whether the caller's program has connected to Ray itself. Another run's connection does not count."""
    with _lock:
        return _caller_is_connected()


def _caller_is_connected() -> bool:
    """As `caller_is_connected`, for code that holds the lock."""
    return (_current is None or _current.cluster is None) and connection.already_connected()


def acquire(cluster: Cluster) -> "SharedConnection | None":
    """Begins connecting, or shares the present connection. Returns None while that is to another cluster."""
    global _current
    with _lock:
        if isinstance(cluster, str) and _caller_is_connected():
            cluster = None
        if _current is None:
            _current = SharedConnection(cluster)
        elif time.monotonic() - _current.closing_since > _STUCK_SECONDS:
            raise FailedError(
                "An earlier run's connection to Ray does not close, most likely because its head is gone. "
                "Start Python again, or use inline=True."
            )
        elif not _current.serves(cluster):
            return None
        _current.users += 1
        return _current


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Holds a connection to the cluster at an address, or the caller's own if there is one."""
    while (shared := acquire(address)) is None:
        time.sleep(0.05)
    try:
        shared.wait()
        yield
    finally:
        shared.release()


class SharedConnection:
    """A connection and the count of its users. It is made on a thread: there Ray leaves signal handlers alone."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.users = 0
        self.closing_since = math.inf  # When the last user left, by `time.monotonic`.
        self.own_head: connection.OwnHead | None = None
        self.spares: list[Spare] = []  # Actors that an earlier run has left. The next pool takes or kills each.
        self._surroundings: object = None  # Those in which a private Ray was started.
        if not isinstance(cluster, PrivateCluster):
            idle_ray.stop()
            if isinstance(cluster, NodeSettings):
                self.own_head = connection.OwnHead(cluster)
        elif idle := idle_ray.take(cluster.gpus):
            self.cluster = PrivateCluster(idle.settings.cpus, idle.settings.gpus)
            self.own_head = connection.OwnHead(idle.settings, idle.node)
            self.spares, self._surroundings = idle.spares, idle.surroundings
        else:
            self._surroundings = idle_ray.surroundings()
            self.own_head = connection.OwnHead(NodeSettings(cluster.cpus, cluster.gpus))
        self._exit_stack = contextlib.ExitStack()
        self._error: BaseException | None = None
        # Threads of users that have left. They may still be in a call to Ray.
        self._user_threads: list[threading.Thread] = []
        self._connecting = threading.Thread(target=self._connect, name="connect", daemon=True)
        self._connecting.start()

    def _connect(self) -> None:
        try:
            if self.own_head:
                self._exit_stack.enter_context(self.own_head.connected())
            elif isinstance(self.cluster, str):
                self._exit_stack.enter_context(connection.to_cluster(self.cluster))
        except BaseException as error:
            self._error = error

    def serves(self, wanted: Cluster) -> bool:
        """Whether a run that wants this cluster can use the connection."""
        if not self.users or self._error:
            return False
        if isinstance(wanted, PrivateCluster) and isinstance(self.cluster, PrivateCluster):
            return wanted.gpus <= self.cluster.gpus  # Its workers reserve no CPUs.
        return wanted == self.cluster

    def wait(self) -> None:
        """Returns once Ray is connected. If that fails, each user gets an error of its own to add its result to."""
        self._connecting.join()
        if isinstance(self._error, RefusedError):
            raise RefusedError(str(self._error))
        if isinstance(self._error, TilewrightError):
            raise FailedError(str(self._error))
        if self._error:
            raise FailedError(f"Ray did not start: {self._error}. --inline runs without it.") from self._error

    def take_spares(self) -> list[Spare]:
        """Hands over the actors that an earlier run has left."""
        with _lock:
            spares, self.spares = self.spares, []
        return spares

    def release(self, user_thread: threading.Thread | None = None, keep_for: float = 0.0) -> None:
        """Ends one use of the connection, and closes it after the last. A private Ray stays for `keep_for` seconds.

        The connection outlasts `user_thread`, which must be about to end. A call to Ray with no connection would start
        a new Ray, and not a private one.
        """
        with _lock:
            self._user_threads = [
                thread for thread in (*self._user_threads, user_thread) if thread and thread.is_alive()
            ]
            self.users -= 1
            if self.users:
                return
            self.closing_since = time.monotonic()
        is_kept = False
        try:
            began_connecting = self.own_head is None or self.own_head.cancel()
            disconnecting = threading.Thread(target=self._disconnect, name="disconnect", daemon=True)
            disconnecting.start()
            if began_connecting:  # Ray cannot be left half-way through connecting, which takes it a second or two.
                self._connecting.join(_CONNECT_SECONDS)
                disconnecting.join(_DISCONNECT_SECONDS)
                if disconnecting.is_alive() and self.cluster is not None:
                    connection.abandon_connection()
            head = self.own_head
            if keep_for and head and head.node.address:
                if not began_connecting:
                    disconnecting.join(_DISCONNECT_SECONDS)
                if not disconnecting.is_alive() and not (began_connecting and self._error):
                    idle_ray.keep(IdleRay(head.node, head.settings, self._surroundings, self.spares), keep_for)
                    is_kept = True
        finally:
            if self.own_head and not is_kept:
                self.own_head.node.stop()

    def _disconnect(self) -> None:
        global _current
        try:
            if self.cluster is not None:  # The caller's own connection stays open, so nothing need be waited for.
                for thread in (self._connecting, *self._user_threads):
                    thread.join()
            self._exit_stack.close()
        finally:
            with _lock:
                _current = None
