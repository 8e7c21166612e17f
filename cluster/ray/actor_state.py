"""The driver's side of the workers' actors: making one, taking its replies, and giving it up or keeping it."""

import contextlib
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.cluster.pools.fair_shares import Limit
from tilewright.cluster.pools.pool import Mailbox, WorkerDied, WorkerTaken
from tilewright.cluster.ray.idle_ray import Spare
from tilewright.tasks.worker.messages import Fault, Reply

RENEWAL_SECONDS = 2.0  # For how long the end of a run waits to hear which workers may serve another.
_IDLE_SECONDS = 3.0  # A worker that has not been polled for so long has no tile.
_SPARES_NAMESPACE = "tilewright-spares"


@dataclass
class ActorState:
    """What the pool knows of one worker's actor."""

    actor: Any
    spare: Spare | None = None  # Set if it can outlive the run.
    mailbox: Mailbox = field(default_factory=Mailbox)
    call: Any = None  # Ray's reference to the exchange that is under way.
    node: str | None = None  # Known from its first reply. Until then the actor is pending.
    silent_seconds: float = 0.0  # Since its last reply.
    last_polled: float = -math.inf
    listed: bool = False  # The engine has been told of it.
    gpu: str = ""  # Which of its node's GPUs it has.
    leaving: str | None = None  # Why it must commit what it has and stop, if it must.
    deadline: float = math.inf  # When it is killed for another job, unless it has stopped by then.
    taken: bool = False  # It has been killed for another job, and `poll` has yet to say so.
    partial_line: str = ""  # What it has printed since its last newline.

    @classmethod
    def create(cls, settings: dict[str, Any], *, outlives_run: bool) -> "ActorState":
        """Asks Ray for an actor, and returns at once. It stays pending until a node has room."""
        import ray

        from tilewright.cluster.ray.actor import Actor

        # Ray cannot restart an actor whose large arguments were lost, so the pool replaces actors itself.
        actor_class: Any = ray.remote(max_restarts=0, **settings["resources"])(Actor)
        spare = Spare(secrets.token_hex(8), settings) if outlives_run else None
        if spare:
            actor_class = actor_class.options(name=spare.name, namespace=_SPARES_NAMESPACE, lifetime="detached")
        return cls(actor_class.remote(**settings["arguments"]), spare)

    @classmethod
    def find(cls, spare: Spare) -> "ActorState | None":
        """The actor that an earlier run has left. None if it has died."""
        import ray

        with contextlib.suppress(ValueError):
            return cls(ray.get_actor(spare.name, _SPARES_NAMESPACE), spare)
        return None

    def take_reply(self) -> tuple[Reply, list[str]]:
        """The reply to a call that has returned, and the lines that were printed. Raises Ray's error if it failed."""
        import ray

        call, self.call = self.call, None
        self.silent_seconds = 0.0
        reply, (self.node, self.gpu), printed = ray.get(call)
        *lines, self.partial_line = (self.partial_line + printed).split("\n")
        return reply, lines

    def classify_death(self, error: Exception, *, is_draining: bool) -> WorkerDied:
        """Tells from Ray's error whether it was lost with its node, or crashed, perhaps through a tile."""
        import ray

        if self.taken:
            return WorkerTaken()
        text = str(error)
        if is_draining or "node has died" in text or "node was terminated" in text:
            return WorkerDied(None, "its node was lost")
        if isinstance(error, ray.exceptions.ActorUnavailableError):
            return WorkerDied(None, "it could not be reached")
        if "error raised in its creation task" in text:
            return WorkerDied(Fault(text.strip().splitlines()[-1], text), "it could not start")
        summary = "The worker's process died: it exited, crashed, or was killed, perhaps for lack of memory."
        return WorkerDied(Fault(summary, text), "its process died")


def hand_over(states: Sequence[ActorState], limit: Limit, grace: float) -> list[ActorState]:
    """Has the workers beyond a limit leave. Returns those to kill now, since they are idle or have run out of time."""
    now = time.monotonic()
    staying = [state for state in states if not state.leaving]
    # Those that wait for room go first, and then whole GPUs, since another job may have no use for a part of one.
    staying.sort(key=lambda state: (state.node is None, state.node or "", state.gpu))
    for state in staying[limit.workers :]:
        state.leaving = "another job needs its room"
    taken = []
    for state in states:
        if state.leaving and not state.taken:
            if limit.outranked:
                state.deadline = min(state.deadline, now + grace)
            if state.node is None or now - state.last_polled > _IDLE_SECONDS or now > state.deadline:
                state.taken = True
                taken.append(state)
    return taken


def renew(states: Sequence[ActorState]) -> list[bool]:
    """Asks actors to get ready for another run, and says which have. One that is still starting is not waited for."""
    import ray

    def is_renewed(call: Any) -> bool:
        with contextlib.suppress(ray.exceptions.RayError):
            return bool(call and ray.get(call, timeout=0))
        return False

    calls = [state.actor.renew.remote() if state.node else None for state in states]
    if asked := [call for call in calls if call]:
        ray.wait(asked, num_returns=len(asked), timeout=RENEWAL_SECONDS)
    return list(map(is_renewed, calls))
