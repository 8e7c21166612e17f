"""One copy of a command with `--join`. It drives if no other does, and otherwise works for the one that does.

When the output is complete, every copy gives the last driver's result. All exit 75 if a run without --join holds the
output. One copy ends alone, with this exit status:

- 75 on a signal or its cloud's notice, when a driver hands over at once, or after five minutes without the store;
- 2 if its token, a version or its job differs from the driver's, if the job is on GPUs and it has none, or if it cannot
  reach the first driver that it meets for 40 s;
- 1 if its Ray fails three times in a row, or Ray's head ends while it drives.

A driver that is killed, frozen or cut off from the store is replaced after 20 s, and works for the new one if it comes
back. One that is cut off only from the other copies goes on alone, while they wait. A storage error or a failed set-up
ends the job only once three drivers in a row have met one. If a glob has come to match more sources, a new copy helps
with the driver's, and then drives the rest itself.
"""

import contextlib
import errno
import logging
import time
from collections.abc import Sequence

from tilewright.cluster.driver.driver import parse_preemption, parse_settings, plan_jobs
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.join.errors import CannotTakePart
from tilewright.cluster.join.following import MAX_NODE_FAILURES, Follower
from tilewright.cluster.join.leading import HeadDidNotStart, Leader, LeaseLost, Setback
from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.cluster.join.notice import DriverNotice, OtherJobError, PlanDigests, own_batch
from tilewright.cluster.join.offer import Offer, require_token
from tilewright.cluster.join.shared_progress import MirroredProgress, StageProgress
from tilewright.core.control import PREEMPTION_REASON, SuspendControl
from tilewright.core.errors import RefusedError, SuspendedError, refusing_unreadable
from tilewright.core.result import Result, require_success, result_from_dict
from tilewright.storage.checkpoint.lease import Holder, Lease
from tilewright.storage.stores.retry import UnsupportedStore
from tilewright.tasks.planning.format_1.choice import log_earlier_meanings
from tilewright.tasks.planning.request import PlannedJob, Request

log = logging.getLogger(__name__)

_PLANS = 3  # A plan that was made while a driver created the output may be wrong, so it is made up to so many times.
_OUTAGE_SECONDS = 300.0  # For so long a copy waits for a store that has answered before.
_SETBACK_SECONDS = 15.0  # For so long after a setback, a copy leaves the lease to others.
_CLOSING_SECONDS = 1.0  # The part of the grace period that is kept for ending the node.


class Copy:
    """Runs a request together with the other copies of it."""

    def __init__(self, request: Request, display: Progress, mirror: Progress, command: str | None = None) -> None:
        """`display` gets the job's progress while this copy drives, and `mirror` while another does."""
        assert request.output is not None
        self._request = request
        self._display = display
        self._mirror = mirror
        self._command = command
        self._began = time.monotonic()
        self._settings = parse_settings(request.options)
        self._preemption = parse_preemption(request.options)
        self._token = require_token(request.options)
        self._place = MeetingPlace(request.output)
        self._control = SuspendControl()
        self._planned: Sequence[PlannedJob] = ()
        self._plan_is_fresh = False  # Whether nobody has driven since it was made.
        self._digests = PlanDigests({}, "")
        self._earlier_holder: Holder | None = None  # An outcome that it had posted is from before this copy's time.
        self._may_lead_at = 0.0
        self._failed_heads = 0
        self.ended_with_all = False  # Whether what ended it ends every copy: completion, a failure or a pause.

    def run(self) -> Result:
        """Returns only if the output is complete, whichever copy has completed it."""
        with suspending() as self._control, contextlib.ExitStack() as stack:
            with refusing_unreadable():
                self._place.look()
                self._earlier_holder = self._place.holder
                self._plan_beside_driver()
            log_earlier_meanings(self._planned)
            offer = Offer.of_this_machine(self._request.options, self._token)
            if self._preemption:
                stack.enter_context(self._preemption.watching(lambda: self._control.suspend(PREEMPTION_REASON)))
            follower = Follower(offer)
            stack.callback(follower.leave)
            while (result := self._follow_then_lead(follower, offer)) is None:
                self._plan_is_fresh = False
            return result

    def _plan(self) -> Sequence[PlannedJob]:
        """The jobs, planned again unless the last plan is fresh. Planning looks at the outputs."""
        if not self._plan_is_fresh:
            self._planned = plan_jobs(self._request, self._settings, self._control)
            self._digests = PlanDigests.of(self._planned, self._token)
        self._plan_is_fresh = False
        return self._planned

    def _plan_beside_driver(self) -> None:
        """Makes the first plan. A refusal counts at once only if no driver can have changed the output meanwhile."""
        for plans_left in reversed(range(_PLANS)):
            try:
                self._plan()
                break
            except RefusedError:
                self._place.look()
                if not plans_left or self._place.is_vacant:
                    raise
                self._sleep()
        self._plan_is_fresh = True

    def _follow_then_lead(self, follower: Follower, offer: Offer) -> Result | None:
        """Follows until there is an outcome or this copy gets the lease, and then leads. None if it loses that."""
        mirror = MirroredProgress(self._mirror)
        answered_at = time.monotonic()
        while True:
            try:
                notice, holder = self._place.look(), self._place.holder
                if self._place.has_seen_life:
                    self._plan_is_fresh = False
                if notice and holder and notice.outcome and self._is_bound_by(notice, holder):
                    return self._adopt_outcome(notice, holder)
                if self._control.reason:
                    self._leave_gracefully(follower)
                if self._place.is_vacant:
                    notice = self._opening_notice(notice, offer)
                    may_lead = time.monotonic() >= self._may_lead_at
                    if may_lead and (lease := self._place.take(notice, self._control.check)):
                        break
                # A dead driver's token, versions and job are no reason to refuse.
                elif notice and holder and not notice.outcome and self._place.has_seen_life:
                    self._require_compatible(notice, holder)
                    follower.follow(notice, holder)
                    if notice.progress:
                        mirror.show(StageProgress(**notice.progress))
                answered_at = time.monotonic()
            except OSError as error:
                self._bear_outage(error, answered_at)
            self._sleep()
        follower.leave()
        return self._lead(lease, notice, offer)

    def _is_bound_by(self, notice: DriverNotice, holder: Holder) -> bool:
        """Whether an outcome ends this copy. One from before its start does not, unless it was queued by then."""
        assert notice.outcome
        is_complete = notice.outcome["state"] == "complete"
        earlier, earlier_notice = self._earlier_holder, DriverNotice.of(self._earlier_holder)
        if earlier and earlier_notice and earlier_notice.outcome and earlier.staging == holder.staging:
            # That the output was complete says nothing of the sources now.
            return not is_complete and own_batch() in notice.batches and self._digests.agrees_with(notice)
        self._require_compatible(notice, holder)
        if is_complete and notice.jobs != self._digests.of_all:  # This copy's plan may be the older.
            self._plan()
        if is_complete and notice.jobs != self._digests.of_all:  # Its glob has missed sources that there are now.
            self._earlier_holder = holder
            return False
        return True

    def _adopt_outcome(self, notice: DriverNotice, holder: Holder) -> Result:
        """Returns or raises as the driver did."""
        assert notice.outcome
        self.ended_with_all = True
        self._mirror.end()
        result = require_success(result_from_dict(notice.outcome))
        log.info(f"The driver ({holder}) has completed the job.")
        return result

    def _require_compatible(self, notice: DriverNotice, holder: Holder) -> None:
        """Refuses a driver with other versions, another token or another job."""
        for plans_left in reversed(range(_PLANS)):
            try:
                notice.require_compatible(self._digests, self._token, holder)
                return
            except OtherJobError:
                if not plans_left:
                    raise
            self._sleep()
            self._plan_is_fresh = False
            self._plan()

    def _opening_notice(self, last: DriverNotice | None, offer: Offer) -> DriverNotice:
        """What this copy posts as it takes the lease."""
        last = last if last and not last.outcome else DriverNotice()
        batches = list(dict.fromkeys(filter(None, [*last.batches, own_batch()])))
        notice = DriverNotice(gpu=offer.gpus > 0, batches=batches, setbacks=last.setbacks)
        return self._digests.added_to(notice).signed(self._token)

    def _lead(self, lease: Lease, notice: DriverNotice, offer: Offer) -> Result | None:
        """Drives. Returns None if another copy must, and this one can go on as a follower."""
        leader = Leader(self._place, lease, notice, offer, self._settings, self._display)
        try:
            return leader.run(self._plan, self._control, self._began, self._command)
        except LeaseLost as loss:
            log.warning(f"This copy drives no longer. {loss}")
        except Setback as setback:
            log.warning(f"{setback} Another copy may take over.")
            self._may_lead_at = time.monotonic() + _SETBACK_SECONDS
        except HeadDidNotStart as error:
            self._failed_heads += 1
            if self._failed_heads == MAX_NODE_FAILURES:
                raise
            log.warning(str(error))
        finally:
            self.ended_with_all = leader.has_ended_every_copy
            leader.close()
        return None

    def _leave_gracefully(self, follower: Follower) -> None:
        """Waits within the grace period for this copy's workers to commit what they have, and raises SuspendedError."""
        deadline = self._control.since + max(self._settings.grace - _CLOSING_SECONDS, self._settings.grace / 2)
        follower.drain(self._settings.grace)
        while follower.is_in_cluster and not self._place.is_vacant and not self._control.urgent:
            if time.monotonic() > deadline:
                break
            time.sleep(min(self._place.poll_seconds, max(deadline - time.monotonic(), 0)))
            self._place.look()
        self._control.check()

    def _bear_outage(self, error: OSError, answered_at: float) -> None:
        """Raises for a store that cannot be used, unless copies have met there and it may yet come back."""
        self._control.check()
        problem = f"Cannot use {self._place.store}: {error.strerror or error}."
        is_being_removed = error.errno == errno.ENOENT
        if isinstance(error, UnsupportedStore):
            raise RefusedError(problem) from None
        if self._place.holder is None and not is_being_removed:
            raise CannotTakePart(problem) from None
        if time.monotonic() - answered_at > _OUTAGE_SECONDS:
            raise SuspendedError(f"{problem} Once that is mended, the same command continues.") from None

    def _sleep(self) -> None:
        """Waits until the lease is next looked at, or this copy is told to stop."""
        until = time.monotonic() + self._place.poll_seconds
        while time.monotonic() < until and not self._control.reason:
            time.sleep(0.05)
