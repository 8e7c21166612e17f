"""Where the copies of a command meet: a folder with one lease, whose holder drives the whole command.

The lease is kept as if `.tilewright/join/` of the OUTPUT were an output itself. For a pattern that folder is
`.tilewright-join-HASH`, in the folder before `{name}`. Each array's own lease still fences its writers.

The folder is removed a few seconds after an outcome. After a pause or a failure it stays if the notice's `batches`
names any, for the copies that are still queued, until a run completes the output.
"""

import contextlib
import math
import os
import time
from dataclasses import replace

import xxhash

from tilewright.cluster.join.notice import DriverNotice
from tilewright.core.control import PAUSE_REASON, InterruptCheck, suspension
from tilewright.core.errors import FencedError, HeldError
from tilewright.core.result import error_result
from tilewright.storage.checkpoint.lease import TAKEOVER_SECONDS, Holder, Lease, latest_holder, request_pause
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.storage.outputs.files.table_files import TABLE_SUFFIXES
from tilewright.storage.stores.staging import CHECKPOINT, MEETING_PLACE
from tilewright.tasks.planning.patterns import NAME, is_pattern

_POLL_SECONDS = 0.5
_REMOTE_POLL_SECONDS = 2.0  # A bucket charges for each request.


class MeetingPlace:
    """The meeting place of an OUTPUT, and one process's view of its lease.

    It lies in the output's checkpoint, or for a pattern in a hidden folder beside the outputs.
    """

    def __init__(self, output: Location) -> None:
        if is_pattern(output):
            before, _, after = os.fspath(output).partition(NAME)
            folder, slash, prefix = before.rpartition("/")
            digest = xxhash.xxh3_64_hexdigest(f"{prefix}{NAME}{after}".rstrip("/").encode())
            self._key = f"{CHECKPOINT}-join-{digest}"
            self._root = store_at(folder or slash or ".")
        else:
            self._key = MEETING_PLACE
            self._root = store_at(output)
            if self._root.root.lower().endswith(TABLE_SUFFIXES):
                self._root = ResultFile(self._root).checkpoint
        self.store = self._root.child(self._key)
        self._root_is_new = not (self.store.remote or self._root.exists())
        self.poll_seconds = _REMOTE_POLL_SECONDS if self.store.remote else _POLL_SECONDS
        self.holder: Holder | None = None  # As of the last `look`.
        self.has_seen_life = False  # Whether the lease has changed since the first `look`.
        self._changed_at = time.monotonic()
        self._looked_at = -math.inf

    def look(self) -> DriverNotice | None:
        """Reads the lease again, and returns its notice."""
        holder = self.holder.reread() if self.holder else latest_holder(self.store)
        self.has_seen_life |= holder != self.holder and self._looked_at > -math.inf
        self._looked_at = time.monotonic()
        if holder != self.holder:
            self.holder = holder
            self._changed_at = self._looked_at
        return DriverNotice.of(holder)

    @property
    def is_vacant(self) -> bool:
        """Whether the last `look` found no driver, or one that has ended or has been silent for long."""
        return self.holder is None or self.holder.has_ended or self._looked_at - self._changed_at >= TAKEOVER_SECONDS

    def take(self, notice: DriverNotice, interrupt: InterruptCheck) -> Lease | None:
        """Takes the vacant lease, and posts a notice in it. None if another process has been quicker."""
        try:
            lease = Lease(self.store, RunStatus(notice=notice.encode()), interrupt, waited_for=self.holder)
        except (HeldError, FencedError):
            return None
        if lease.previous and lease.previous != self.holder:  # It came and went, and may have left an outcome.
            lease.status = lease.previous.status
            lease.release("interrupted")
            return None
        return lease

    def remove(self, lease: Lease) -> None:
        """Ends a lease, and removes the meeting place. Readers warn about a checkpoint folder in a group."""
        with contextlib.suppress(FencedError, OSError):  # Another copy has come, or the folders hold more.
            lease.remove()
            key = self._key
            while key and not self.store.remote:
                os.rmdir(self._root.path(key))
                key = key.rpartition("/")[0]
            if self._root_is_new:  # It is empty if the job was refused.
                os.rmdir(self._root.root)

    def remove_if_abandoned(self) -> None:
        """Removes what copies have left, once a run without --join has completed their output."""
        with contextlib.suppress(OSError):
            self.look()
            if self.holder and not self.holder.seems_live and (lease := self.take(DriverNotice(), lambda: None)):
                self.remove(lease)

    def pause_copies(self, interrupt: InterruptCheck) -> bool:
        """Ends every copy, those that wait for a new driver or in a queue too. Returns whether any had begun."""
        found = False
        while (notice := self.look()) and not notice.outcome and self.holder:
            found = True
            if not self.is_vacant:
                request_pause(self.store, self.holder)
            elif lease := self.take(
                replace(notice, outcome=error_result(suspension(PAUSE_REASON)).to_dict()), interrupt
            ):
                lease.release("suspended")
            time.sleep(self.poll_seconds)
            interrupt()
        return found
