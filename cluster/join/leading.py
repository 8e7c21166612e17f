"""A copy's part while it holds the lease: it starts Ray's head, drives the job, and posts how that ended."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from tilewright.cluster.driver.driver import fit_to_pool, run_jobs
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import SetupError
from tilewright.cluster.join.errors import RayFailed
from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.cluster.join.notice import DriverNotice, PlanDigests
from tilewright.cluster.join.offer import Offer
from tilewright.cluster.join.shared_progress import RecordedProgress
from tilewright.cluster.ray.pool import RayPool
from tilewright.core.control import PAUSE_REASON, SuspendControl
from tilewright.core.errors import (
    FailedError,
    FencedError,
    HeldError,
    SuspendedError,
    TilewrightError,
    UnreadableError,
    refusing_unreadable,
)
from tilewright.core.redaction import map_strings, redact
from tilewright.core.result import Result, error_result
from tilewright.storage.checkpoint.lease import TAKEOVER_SECONDS, Holder, Lease, latest_holder
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.request import PlannedJob

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.05
_MAX_SETBACKS = 3  # Of drivers in a row. The last of them ends every copy.
_POLLS_TO_LINGER = 4  # The outcome stays for so many of the other copies' polls.


class HeadDidNotStart(RayFailed):
    """Ray's head did not start on this machine. Another copy's may."""


class LeaseLost(Exception):
    """Another copy drives by now, or is free to."""


class Setback(Exception):
    """The driver has met what may be its own machine's trouble, or a passing one. Another copy should try."""


class Leader:
    """Drives the command for as long as this copy holds the lease. `close` gives that up."""

    def __init__(
        self,
        place: MeetingPlace,
        lease: Lease,
        notice: DriverNotice,
        offer: Offer,
        settings: EngineSettings,
        display: Progress,
    ) -> None:
        self._place = place
        self._lease = lease
        self._notice = notice
        self._offer = offer
        self._settings = settings
        self._progress = RecordedProgress(display)
        self._control = SuspendControl()  # Its own, since the copy goes on as a follower if it loses the lease.
        self._pool = RayPool.joinable(offer.node(offer.host), offer.fraction)
        self._posting = threading.Lock()
        self._outcome_posted_at: float | None = None

    @property
    def has_ended_every_copy(self) -> bool:
        """Whether it has posted an outcome."""
        return self._outcome_posted_at is not None

    def run(
        self, plan: Callable[[], Sequence[PlannedJob]], copy_control: SuspendControl, began: float, command: str | None
    ) -> Result:
        """Returns or raises as a run does, or raises LeaseLost or Setback."""
        try:
            with self._watching(copy_control), refusing_unreadable():
                self._pool.prepare()
                planned = self._plan_and_post(plan)
                self._start_head()
                self._fence_silent_driver(planned)
                result = self._run_jobs(plan, planned, began, command)
                for each in planned:
                    each.clean_up()
        except HeadDidNotStart:
            raise
        except TilewrightError as error:
            if not self._control.reason and self._count_setback(error):
                raise Setback(str(error).partition("\n")[0]) from None
            if self._control.reason == PAUSE_REASON or not self._control.reason:
                self._post_outcome(error_result(error))
            elif not copy_control.reason:
                head = self._pool.own_head
                if head and head.cause_of_end:
                    raise RayFailed(f"Ray's head has ended: {head.cause_of_end}.") from None
                raise LeaseLost(self._lease.lost) from None
            raise
        with contextlib.suppress(LeaseLost):  # The output is complete all the same, as the next driver will find.
            self._post_outcome(result)
        return result

    def _plan_and_post(self, plan: Callable[[], Sequence[PlannedJob]]) -> Sequence[PlannedJob]:
        """Plans, and has the notice say which jobs these are. A glob may match others than it did."""
        planned = plan()
        described = PlanDigests.of(planned, self._offer.token).added_to(self._notice)
        self._post(jobs=described.jobs, samples=described.samples)
        return planned

    def _count_setback(self, error: TilewrightError) -> bool:
        """Returns whether another driver should try after this error, and if so counts it in the notice."""
        is_from_storage = isinstance(error, UnreadableError | FencedError) or isinstance(error.__cause__, OSError)
        setbacks = self._notice.setbacks + 1
        if (is_from_storage or isinstance(error, SetupError)) and setbacks < _MAX_SETBACKS:
            self._post(setbacks=setbacks)
            return True
        return False

    def _start_head(self) -> None:
        """Waits for Ray, and posts its address."""
        try:
            self._pool.connect(self._control.check)
        except FailedError as error:
            raise HeadDidNotStart(str(error).removesuffix(" --inline runs without it.")) from None
        assert self._pool.own_head
        self._post(address=self._pool.own_head.address)
        log.info(f"This copy drives, with Ray at {self._notice.address}.")

    def _fence_silent_driver(self, planned: Sequence[PlannedJob]) -> None:
        """Takes the outputs from the last driver at once. Its silence has been waited out already."""
        last_driver = self._lease.previous
        if not (last_driver and last_driver.process):
            return

        def held_by_it(store: Store) -> Holder | None:
            holder = latest_holder(store)
            return holder if holder and holder.process == last_driver.process and not holder.has_ended else None

        stores = [each.job.output.store for each in planned if each.job]
        for holder in filter(None, self._place.store.map(held_by_it, stores)):
            with contextlib.suppress(HeldError):
                Lease(holder.store, holder.status, self._control.check, waited_for=holder).release("interrupted")

    def _run_jobs(
        self, plan: Callable[[], Sequence[PlannedJob]], planned: Sequence[PlannedJob], began: float, command: str | None
    ) -> Result:
        """Runs the jobs. A silent driver that comes back may hold an output until it sees that it was replaced."""
        replaced_silent_driver = self._lease.previous is not None and not self._lease.previous.released
        retry_until = time.monotonic() + TAKEOVER_SECONDS
        while True:
            for note in fit_to_pool(planned, self._pool, self._settings).notes:
                log.info(note)
            try:
                return run_jobs(planned, self._pool, self._settings, self._control, self._progress, began, command)[0]
            except SuspendedError as error:
                if self._control.reason:
                    raise
                if isinstance(error, FencedError) and not self._still_leads():
                    self._control.suspend("the loss of the lease")
                    raise
                if not replaced_silent_driver or time.monotonic() > retry_until:
                    raise
            time.sleep(self._place.poll_seconds)
            planned = self._plan_and_post(plan)

    def _still_leads(self) -> bool:
        with contextlib.suppress(OSError):
            return not self._lease.lost and self._lease.staging.is_open()
        return False

    @contextlib.contextmanager
    def _watching(self, copy_control: SuspendControl) -> Iterator[None]:
        """Posts the progress from a thread, and suspends the job when this copy can drive no longer."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_WATCH_SECONDS):
                head = self._pool.own_head
                self._control.urgent |= copy_control.urgent
                if self._lease.pause_requested:
                    self._control.suspend(PAUSE_REASON)
                elif copy_control.reason:
                    self._control.suspend(copy_control.reason)
                elif self._lease.lost:
                    self._control.suspend("the loss of the lease")
                elif head and head.address and head.cause_of_end:
                    self._control.suspend("the end of Ray's head")
                if progress := self._progress.latest:
                    self._post(progress=asdict(progress), setbacks=0 if progress.computed else self._notice.setbacks)

        watcher = threading.Thread(target=watch, name="leader", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()

    def _post(self, **changes: Any) -> None:
        """Changes the notice. The next heartbeat stores it."""
        with self._posting:
            self._notice = replace(self._notice, **changes).signed(self._offer.token)
            self._lease.status = replace(self._lease.status, notice=self._notice.encode())

    def _post_outcome(self, result: Result) -> None:
        """Stores the result that ends every copy. A driver that cannot is cut off, and its result is no verdict."""
        self._notice = replace(self._notice, outcome=map_strings(result.to_dict(), redact))
        status = self._lease.status
        try:
            self._lease.publish(replace(status, notice=self._notice.encode()))
        except (FencedError, OSError) as error:
            self._lease.status = status
            raise LeaseLost(error) from None
        self._outcome_posted_at = time.monotonic()

    def close(self) -> None:
        """Gives the lease up, and only then ends Ray, so that the next driver can begin meanwhile."""
        if self._outcome_posted_at is None or self._notice.outcome is None:
            self._lease.release("interrupted")
            self._pool.close()
            return
        state = self._notice.outcome["state"]
        try:
            # The other copies must see the outcome before they lose their nodes, or they would start them again.
            linger = _POLLS_TO_LINGER * self._place.poll_seconds
            time.sleep(max(self._outcome_posted_at + linger - time.monotonic(), 0))
        finally:
            if state == "complete" or not self._notice.batches:
                self._place.remove(self._lease)
            else:  # For the copies that are still queued.
                self._lease.release("suspended" if state == "running" else state)
            self._pool.close()
