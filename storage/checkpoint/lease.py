"""One live run for each output, without file locks."""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import psutil

from tilewright.core.errors import FencedError, HeldError
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.stores.staging import CHECKPOINT, STAGING
from tilewright.storage.stores.store import ABSENT, Store
from tilewright.storage.stores.writing import staging_for

log = job_logger(__name__)

LEASES = f"{CHECKPOINT}/lease"
TAKEOVER_SECONDS = 20.0
_BEAT_SECONDS = 0.5
_REMOTE_BEAT_SECONDS = 1.5  # Google Cloud Storage allows an object one write a second.
_PAUSE = "pause"


class Process(NamedTuple):
    """The process of a run."""

    host: str
    machine: str  # Equal for two processes only if they see the same process ids.
    pid: int
    birth: str | None  # Tells it from a later process with its id.


@dataclass(frozen=True)
class Holder:
    """The latest run, as its lease file tells. If that file is unreadable, only the epoch is known."""

    store: Store
    epoch: int
    status: RunStatus = field(default_factory=RunStatus)
    process: Process | None = None
    staging: str = ""  # Its staging folder.
    time: float = 0.0  # Of its last heartbeat, by its own clock.
    beat: str = ""  # A token that each heartbeat changes.

    @classmethod
    def decode(cls, store: Store, epoch: int, data: bytes) -> "Holder":
        """The holder that a lease file describes."""
        try:
            found = dict(json.loads(data))
            status, process = RunStatus.decode(found), Process(*(found[name] for name in Process._fields))
            return cls(store, epoch, status, process, found["staging"], found["time"], found["beat"])
        except (ValueError, TypeError, KeyError):
            return cls(store, epoch)

    @property
    def released(self) -> bool:
        """Whether the run has said that it has ended."""
        return self.status.state != "running"

    @property
    def gone(self) -> bool:
        """Whether the run is known for certain to have ended."""
        if self.released:
            return True
        if self.process is None or self.process.machine != _machine():
            return False
        # On a full disk a run can remove its staging folder, but cannot write that it has ended.
        ended = not staging_for(self.store, self.staging).is_open()
        return ended or _birth(self.process.pid) != self.process.birth

    @property
    def seems_live(self) -> bool:
        """A guess for display. It compares two machines' clocks, which a takeover never does."""
        return not self.gone and time.time() - self.time < TAKEOVER_SECONDS

    def __str__(self) -> str:
        return f"process {self.process.pid} on {self.process.host}" if self.process else "process ? on an unknown host"


def holder(store: Store) -> Holder | None:
    while epochs := [int(name) for name in store.names(LEASES) if name.isdecimal()]:
        if (data := store.get(f"{LEASES}/{max(epochs)}")) is not None:
            return Holder.decode(store, max(epochs), data)
    return None


def request_pause(store: Store, running: Holder) -> None:
    staging_for(store, running.staging).signal(_PAUSE)


class Lease:
    """Held from construction until `release`. All of the run's writes go through `staging`.

    The run may replace `status` at any time. The next heartbeat stores it.
    """

    def __init__(
        self,
        store: Store,
        status: RunStatus,
        interrupt: Callable[[], None],
        outwaited: Holder | None = None,
    ) -> None:
        """`outwaited` is what `wait_for_vacancy` has returned to this run, so that it need not wait twice."""
        self._store = store
        is_vacant = outwaited is not None and holder(store) == outwaited
        self.previous = outwaited if is_vacant else wait_for_vacancy(store, interrupt)
        self.epoch = self.previous.epoch + 1 if self.previous else 1
        # The token keeps a frozen writer out even if the output was deleted and its epochs began again.
        self.staging = staging_for(store, f"{STAGING}/{self.epoch}-{secrets.token_hex(4)}")
        self.status = replace(status, state="running", history=self.previous.status.history if self.previous else None)
        self._process = Process(socket.gethostname(), _machine(), os.getpid(), _birth(os.getpid()))
        self._key = f"{LEASES}/{self.epoch}"
        self._claim()
        self.lost: FencedError | None = None
        self.pause_requested = False
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heart.start()

    def _claim(self) -> None:
        store = self._store
        self.staging.open()
        try:
            created = self.staging.claim(self._key, self._content())
            # Old lease files are deleted, so creating one proves nothing to a run that was frozen meanwhile.
            if (latest := holder(store)) is None or latest.epoch != self.epoch or not created:
                raise _held(store, latest)
        except BaseException:
            with contextlib.suppress(OSError):
                self.staging.close()
            raise
        for name in filter(self._is_older, store.names(STAGING)):
            self.staging.revoke(staging_for(store, f"{STAGING}/{name}"))
        for name in filter(self._is_older, store.names(LEASES)):
            self.staging.remove(f"{LEASES}/{name}")

    def _is_older(self, name: str) -> bool:
        return (epoch := name.partition("-")[0]).isdecimal() and int(epoch) < self.epoch

    def _content(self) -> bytes:
        heartbeat = {"staging": self.staging.folder, "time": time.time(), "beat": secrets.token_hex(4)}
        return json.dumps(self.status.encode() | self._process._asdict() | heartbeat).encode()

    def _beat(self) -> None:
        while not self._released.wait(_beat_seconds(self._store)):
            try:
                self._renew()
            except FencedError as error:
                self.lost = error
                return
            except OSError:  # The writers meet the same fault, and report it.
                pass

    def _renew(self) -> None:
        self.pause_requested = self._store.version(f"{self.staging.folder}/{_PAUSE}") != ABSENT
        self.staging.put(self._key, self._content())

    def stop(self) -> None:
        """Ends the heartbeat."""
        self._released.set()
        self._heart.join()

    def release(self, state: str) -> None:
        """Leaves the run's final state for `status`, and fences every writer of this run."""
        self.stop()
        self.status = replace(self.status, state=state)
        with contextlib.suppress(FencedError, OSError):
            self._renew()
        with contextlib.suppress(OSError):
            self.staging.close()


def require_vacant(store: Store, interrupt: Callable[[], None]) -> None:
    """For an output that is about to be deleted. A live holder keeps it, and a silent one is fenced."""
    if (latest := holder(store)) and not latest.gone:
        Lease(store, RunStatus(), interrupt).release("interrupted")


def _beat_seconds(store: Store) -> float:
    return _REMOTE_BEAT_SECONDS if store.remote else _BEAT_SECONDS


def wait_for_vacancy(store: Store, interrupt: Callable[[], None]) -> Holder | None:
    """Returns the last holder once it has ended, or has been silent for long. Raises HeldError if it lives."""
    watched, since, told = holder(store), time.monotonic(), False
    while watched and not watched.gone and (waited := time.monotonic() - since) < TAKEOVER_SECONDS:
        if waited > 4 * _beat_seconds(store) and not told:
            log.warning(f"The last run ({watched}) is silent. Taking over if it stays so for {TAKEOVER_SECONDS:g} s.")
            told = True
        time.sleep(_beat_seconds(store) / 10)
        interrupt()
        now = holder(store)
        if now != watched and now and not now.gone:
            raise _held(store, now)
        watched = now
    return watched


def _held(store: Store, by: Holder | None) -> HeldError:
    return HeldError(
        f"{store} is held by another run ({by or 'just starting'}). Wait for it, or stop it with `tilewright pause`."
    )


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with its id. None if there is no such process."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return None
    except psutil.NoSuchProcess:
        return None
    try:  # Ticks since boot: unlike psutil's creation time, they stay put when the clock is set.
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[19]
    except OSError:
        return "unknown"
