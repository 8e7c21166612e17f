"""The interface through which the engine uses workers, and the pool that needs no Ray."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.usercode.payloads import PIECE_BYTES, Piece
from tilewright.tasks.worker.messages import Begin, CheckHalos, Command, Fault, Reply
from tilewright.tasks.worker.worker import Worker


@dataclass(frozen=True)
class WorkerDied:
    """A worker is gone. With a `fault` it crashed. Without one its node was lost, or went silent."""

    fault: Fault | None
    cause: str  # A clause for the log, such as "its node was lost".


@dataclass(frozen=True)
class NodeDraining:
    """A worker's node is being drained, so the worker should commit what it has and stop."""


WorkerEvent = Reply | WorkerDied | NodeDraining


class Pool(Protocol):
    """A set of workers that may grow and shrink. Each is known by a number, which is never reused."""

    gpu: bool  # Whether the workers compute on GPUs.

    @property
    def local_workers(self) -> int | None:
        """How many workers it runs on this machine, with this process's libraries. None on a cluster."""

    def prepare(self) -> None:
        """Begins whatever is slow to start, without waiting for it."""

    def is_busy_elsewhere(self) -> bool:
        """Whether the workers are at work on the run's other arrays, so that waiting for one is normal."""

    def workers(self, limit: int) -> list[int]:
        """Lists the workers, with those still starting. Adds some, up to `limit`, if there is room."""

    def send(self, worker: int, command: Command) -> None:
        """Queues a command for the next `poll` to deliver. Does nothing if the worker is gone."""

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        """Delivers what was sent, and waits up to `wait` seconds for events.

        Replies to an earlier Begin are left out. Several threads may poll at once, each `among` workers of its own.
        """

    def evict(self, worker: int) -> None:
        """Ends a worker at once. A later call of `workers` may replace it."""

    def release(self, limit: int, idle: Sequence[int]) -> list[int]:
        """Gives up the workers beyond `limit`, so that others can have their room, and returns them.

        Those that still wait for room go first, and then the `idle`.
        """

    def publish(self, sample: MetricsSample) -> None:
        """Offers a sample to the cluster's monitoring, if it has any."""

    def close(self) -> None:
        """Gives up all the workers."""


class Mailbox:
    """Commands that wait for a worker's next exchanges."""

    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._session = 0  # The number of Begin and Check commands so far. The worker counts them too.
        self._sent_payloads: set[str] = set()  # By their keys.

    def put(self, command: Command) -> None:
        """Queues a command. A Begin or a Check starts a new session, and follows the payloads that the worker lacks."""
        if isinstance(command, Begin | CheckHalos):
            self._session += 1
            for payload in command.stage.payloads:
                if payload.key not in self._sent_payloads:
                    self._sent_payloads.add(payload.key)
                    self._commands.extend(payload.pieces)
            command = replace(command, stage=PackedStage(command.stage.data))
        self._commands.append(command)

    def take(self) -> list[Command]:
        """Removes and returns the commands for one exchange. That is also the heartbeat, so it must not take long."""
        commands: list[Command] = []
        size = 0
        while self._commands and size < PIECE_BYTES:
            commands.append(command := self._commands.popleft())
            if isinstance(command, Piece):
                size += command.size
        return commands

    def is_current(self, reply: Reply) -> bool:
        """Whether a reply belongs to the latest session."""
        return reply.session == self._session


class InlinePool:
    """A `Pool` of one worker, on threads of this process, so that a debugger reaches the task."""

    local_workers = 1

    def __init__(self, *, gpu: bool, share: float = 1.0) -> None:
        self.gpu = gpu
        self.share = share  # The worker's part of its GPU, or of the machine's memory.
        self._number = 0
        self._worker = Worker(gpu=gpu, share=share)
        self._mailbox = Mailbox()

    def prepare(self) -> None:
        pass

    def is_busy_elsewhere(self) -> bool:
        return False

    def workers(self, limit: int) -> list[int]:
        return [self._number]

    def send(self, worker: int, command: Command) -> None:
        if worker == self._number:
            self._mailbox.put(command)

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        reply = self._worker.exchange(self._mailbox.take(), wait)
        return [(self._number, reply)] if self._mailbox.is_current(reply) else []

    def evict(self, worker: int) -> None:
        """Replaces the worker. A thread cannot be killed, so a stuck one is left behind. Its writes are fenced."""
        self._worker.close()
        self._number += 1
        self._worker = Worker(gpu=self.gpu, share=self.share)
        self._mailbox = Mailbox()

    def release(self, limit: int, idle: Sequence[int]) -> list[int]:
        return []

    def publish(self, sample: MetricsSample) -> None:
        pass

    def close(self) -> None:
        self._worker.close()
