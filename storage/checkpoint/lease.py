"""The lease, which allows one live run for each output without file locks.

A run takes it by creating the lease file of the next epoch, and then fences older runs by removing their staging
folders. It rewrites that file as its heartbeat. A contender watches the file on its own clock, and takes over once the
holder has ended, or has been silent for TAKEOVER_SECONDS.

In order, a run makes its staging folder, creates the lease file exclusively, checks that no higher one exists, and
removes older staging folders and lease files. The driver fences a lost worker in the same way, and all workers before
an audit. In a folder, every change is a link or a rename that has a path in a staging folder, and no writer makes its
own, so a fenced writer's next change fails.

The lease file is JSON, with the fields of `Process` and `RunStatus`, the `staging` folder, a random `beat` and the
`time`. That time serves only to show a run as running, and for `pause` to find it. The file is rewritten twice a
second, or every 1.5 s in a bucket. A run that has failed to renew it for 20 s stops.

A run's staging folder has one inside for each worker, and `sources.json`, by which workers know the sources. A file
named `pause` in it asks for a suspension.
"""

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
from tilewright.core.redaction import redact
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.stores.staging import CHECKPOINT, STAGING
from tilewright.storage.stores.staging_factory import staging_for
from tilewright.storage.stores.store import ABSENT, Store

log = job_logger(__name__)

LEASES = f"{CHECKPOINT}/lease"
TAKEOVER_SECONDS = 20.0
_BEAT_SECONDS = 0.5
_REMOTE_BEAT_SECONDS = 1.5  # Google Cloud Storage allows an object one write a second.
_MAX_FAILED_BEATS = 3  # After so many in a row, and TAKEOVER_SECONDS, a run stops.
_PAUSE_FILE = "pause"  # In a run's staging folder, it asks the run to suspend.


class Process(NamedTuple):
    """The process of a run. The names of its fields are keys of the lease file."""

    host: str
    machine: str  # Equal for two processes only if they see the same process ids.
    pid: int
    birth: str | None  # Its start time, which tells it from a later process with its id.


@dataclass(frozen=True)
class Holder:
    """The run that holds a lease, or held it last. If its lease file is unreadable, only the epoch is known."""

    store: Store
    epoch: int
    status: RunStatus = field(default_factory=RunStatus)
    process: Process | None = None
    staging: str = ""  # The run's staging folder.
    time: float = 0.0  # Unix time of the last heartbeat, by the run's own clock.
    beat: str = ""  # A token that each heartbeat changes.

    @classmethod
    def decode(cls, store: Store, epoch: int, data: bytes) -> "Holder":
        """The holder that a lease file describes."""
        try:
            document = dict(json.loads(data))
            status = RunStatus.decode(document)
            process = Process(*(document[name] for name in Process._fields))
            return cls(store, epoch, status, process, document["staging"], document["time"], document["beat"])
        except (ValueError, TypeError, KeyError):
            return cls(store, epoch)

    def reread(self) -> "Holder | None":
        """The store's latest holder now. A lease that has been renewed is still the latest, which saves a listing."""
        data = self.store.get(f"{LEASES}/{self.epoch}")
        now = None if data is None else Holder.decode(self.store, self.epoch, data)
        return now if now and now != self else latest_holder(self.store)

    @property
    def released(self) -> bool:
        """Whether the run has said that it has ended."""
        return self.status.state != "running"

    @property
    def has_ended(self) -> bool:
        """Whether the run is known for certain to have ended."""
        if self.released:
            return True
        if self.process is None or self.process.machine != _machine_id():
            return False
        # On a full disk a run can remove its staging folder, but cannot write that it has ended.
        if not staging_for(self.store, self.staging).is_open():
            return True
        return _start_time(self.process.pid) != self.process.birth

    @property
    def seems_live(self) -> bool:
        """Whether the run seems to be going on.

        This is a guess for display. It compares two machines' clocks, which a takeover never does.
        """
        return not self.has_ended and time.time() - self.time < TAKEOVER_SECONDS

    def __str__(self) -> str:
        return f"process {self.process.pid} on {self.process.host}" if self.process else "process ? on an unknown host"


def latest_holder(store: Store) -> Holder | None:
    """The run with the highest epoch, live or not. None if the store has no lease file."""
    while True:
        epochs = [int(name) for name in store.names(LEASES) if name.isdecimal()]
        if not epochs:
            return None
        epoch = max(epochs)
        data = store.get(f"{LEASES}/{epoch}")
        if data is not None:  # Otherwise it was removed after the listing, so list again.
            return Holder.decode(store, epoch, data)


def request_pause(store: Store, running: Holder) -> None:
    """Asks a run to suspend. It sees the request at its next heartbeat."""
    staging_for(store, running.staging).signal(_PAUSE_FILE)


class Lease:
    """One run's exclusive right to write an output, held from construction until `release`.

    All of the run's writes go through `staging`. The run may replace `status` at any time, and the next heartbeat
    stores it.
    """

    def __init__(
        self,
        store: Store,
        status: RunStatus,
        interrupt: Callable[[], None],
        waited_for: Holder | None = None,
    ) -> None:
        """Takes the lease, or raises HeldError if another run is live.

        `waited_for` is what `wait_for_vacancy` has returned to this run, so that it need not wait twice.
        """
        self._store = store
        is_vacant = waited_for is not None and latest_holder(store) == waited_for
        self.previous = waited_for if is_vacant else wait_for_vacancy(store, interrupt)
        self.epoch = self.previous.epoch + 1 if self.previous else 1
        # The token keeps a frozen writer out even if the output was deleted and its epochs began again.
        self.staging = staging_for(store, f"{STAGING}/{self.epoch}-{secrets.token_hex(4)}")
        history = self.previous.status.history if self.previous else None
        self.status = replace(status, state="running", history=history)
        self._process = Process(socket.gethostname(), _machine_id(), os.getpid(), _start_time(os.getpid()))
        self._key = f"{LEASES}/{self.epoch}"
        self._claim()
        self.lost: FencedError | None = None  # Set once another run has taken over, or is free to.
        self.pause_requested = False
        self._stopping = threading.Event()
        self._writing = threading.Lock()
        self._heartbeat = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heartbeat.start()

    def _claim(self) -> None:
        """Creates this epoch's lease file, and then fences every older run."""
        store = self._store
        self.staging.open()
        try:
            created = self.staging.claim(self._key, self._encode())
            # Old lease files are deleted, so creating one proves nothing to a run that was frozen meanwhile.
            latest = latest_holder(store)
            if not created or latest is None or latest.epoch != self.epoch:
                raise _held_error(store, latest)
        except BaseException:
            with contextlib.suppress(OSError):
                self.staging.close()
            raise
        for name in filter(self._is_older, store.names(STAGING)):
            self.staging.revoke(staging_for(store, f"{STAGING}/{name}"))
        for name in filter(self._is_older, store.names(LEASES)):
            self.staging.remove(f"{LEASES}/{name}")

    def _is_older(self, name: str) -> bool:
        """Whether a lease file or staging folder of this name belongs to an earlier epoch."""
        epoch = name.partition("-")[0]
        return epoch.isdecimal() and int(epoch) < self.epoch

    def _encode(self) -> bytes:
        """The content of the lease file, which is different each time."""
        heartbeat = {"staging": self.staging.folder, "time": time.time(), "beat": secrets.token_hex(4)}
        return json.dumps(self.status.encode() | self._process._asdict() | heartbeat).encode()

    def _beat(self) -> None:
        """Renews the lease on the heartbeat's thread, until it is stopped or lost."""
        renewed_at = time.monotonic()
        failures = 0
        while not self._stopping.wait(_beat_seconds(self._store)):
            try:
                self._renew()
                renewed_at = time.monotonic()
                failures = 0
            except FencedError as error:
                self.lost = error
                return
            except Exception as error:  # If this thread just ended, a live run would look dead.
                cause = redact(str(getattr(error, "strerror", None) or repr(error)))
                failures += 1
                if failures == _MAX_FAILED_BEATS:
                    log.warning(f"Cannot renew the lease on {self._store} ({cause}). The run stops if that goes on.")
                if failures >= _MAX_FAILED_BEATS and time.monotonic() - renewed_at > TAKEOVER_SECONDS:
                    self.lost = FencedError(
                        f"Cannot renew the lease on {self._store} ({cause}), so this run has stopped. "
                        "Once the store can be written again, the same command continues."
                    )
                    return

    def _renew(self) -> None:
        """Looks for a request to pause, and rewrites the lease file."""
        self.pause_requested = self._store.version(f"{self.staging.folder}/{_PAUSE_FILE}") != ABSENT
        with self._writing:  # Or an older status could land last.
            self.staging.put(self._key, self._encode())

    def stop(self) -> None:
        """Ends the heartbeat, but leaves the staging folder open."""
        self._stopping.set()
        self._heartbeat.join()

    def publish(self, status: RunStatus) -> None:
        """Stores a status at once. Raises if the lease is lost, or the store cannot be written."""
        self.status = status
        if self.lost:
            raise self.lost
        self._renew()

    def remove(self) -> None:
        """Ends the lease, and removes its files and the folders that are then empty. Epochs begin again after it."""
        self.stop()
        self.staging.remove_folder(LEASES)
        self.staging.close()
        if not self._store.remote:
            with contextlib.suppress(OSError):  # Not empty if another run has just come.
                os.rmdir(self._store.path(STAGING))
                os.rmdir(self._store.path(CHECKPOINT))

    def release(self, state: str) -> None:
        """Stores the run's final state for `tilewright status`, and fences every writer of this run."""
        self.stop()
        self.status = replace(self.status, state=state)
        try:
            with contextlib.suppress(FencedError, OSError):
                self._renew()
        finally:
            with contextlib.suppress(OSError):
                self.staging.close()


def fence_last_holder(store: Store, interrupt: Callable[[], None]) -> None:
    """Makes sure that no run can write an output that is about to be deleted.

    Raises HeldError if its holder is live. A silent one is fenced.
    """
    latest = latest_holder(store)
    if latest and not latest.has_ended:
        Lease(store, RunStatus(), interrupt).release("interrupted")


def _beat_seconds(store: Store) -> float:
    """The time between two heartbeats."""
    return _REMOTE_BEAT_SECONDS if store.remote else _BEAT_SECONDS


def wait_for_vacancy(store: Store, interrupt: Callable[[], None]) -> Holder | None:
    """Returns the last holder once it has ended, or has been silent for long. Raises HeldError if it lives."""
    watched = latest_holder(store)
    began = time.monotonic()
    warned = False
    while watched and not watched.has_ended:
        waited = time.monotonic() - began
        if waited >= TAKEOVER_SECONDS:
            break
        if waited > 4 * _beat_seconds(store) and not warned:
            log.warning(f"The last run ({watched}) is silent. Taking over if it stays so for {TAKEOVER_SECONDS:g} s.")
            warned = True
        time.sleep(_beat_seconds(store) / 10)
        interrupt()
        latest = latest_holder(store)
        if latest and latest != watched and not latest.has_ended:  # A heartbeat, or a new run.
            raise _held_error(store, latest)
        watched = latest
    return watched


def _held_error(store: Store, other: Holder | None) -> HeldError:
    return HeldError(
        f"{store} is held by another run ({other or 'just starting'}). Wait for it, or stop it with `tilewright pause`."
    )


def _machine_id() -> str:
    """A name for this machine, which is equal for two processes only if they see the same process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start_time(pid: int) -> str | None:
    """When a process started, which tells it from a later one with its id. None if there is no such process."""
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
