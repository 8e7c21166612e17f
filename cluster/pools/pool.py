"""What the engine asks of a set of workers, and the set that needs no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.tasks.worker.messages import Begin, Check, Command, Fault, Reply
from tilewright.tasks.worker.worker import Worker


@dataclass(frozen=True)
class WorkerDied:
    """With a `fault` it crashed. Without one its node was lost, or went silent."""

    fault: Fault | None
    cause: str


@dataclass(frozen=True)
class NodeDraining:
    """Its node is being drained."""


WorkerEvent = Reply | WorkerDied | NodeDraining


class Pool(Protocol):
    """Workers are numbers, never reused."""

    gpu: bool

    @property
    def local_workers(self) -> int | None:
        """How many workers it runs on this machine, with this process's libraries. None on a cluster."""

    def prepare(self) -> None:
        """Begins whatever is slow to start, without waiting for it."""

    def is_taken(self) -> bool:
        """Whether its workers are at work on the run's other arrays."""

    def workers(self, most: int) -> list[int]:
        """The workers, with those still starting. Adds some, up to `most`, if there is room."""

    def send(self, worker: int, command: Command) -> None:
        """Does nothing if the worker is gone."""

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        """Delivers what was sent, and waits a little for news. Replies to an earlier Begin are left out.

        Several threads may poll at once, each `among` workers of its own.
        """

    def evict(self, worker: int) -> None: ...

    def release(self, most: int, idle: Sequence[int]) -> list[int]:
        """Gives others the room of workers beyond `most`: those that wait for it, then the `idle`. Returns them."""

    def publish(self, figures: MetricsSample) -> None:
        """Offers them to the cluster's monitoring, if it has any."""

    def close(self) -> None: ...


class Mailbox:
    """Commands that wait for a worker's next exchange."""

    def __init__(self) -> None:
        self._commands: list[Command] = []
        self._session = 0

    def put(self, command: Command) -> None:
        self._commands.append(command)
        self._session += isinstance(command, Begin | Check)

    def take(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def is_current(self, reply: Reply) -> bool:
        return reply.session == self._session


class InlinePool:
    """One worker, on threads of this process, so that a debugger reaches the task."""

    local_workers = 1

    def __init__(self, *, gpu: bool, share: float = 1.0) -> None:
        self.gpu, self.share = gpu, share
        self._number = 0
        self._worker, self._mailbox = Worker(gpu=gpu, share=share), Mailbox()

    def prepare(self) -> None:
        pass

    def is_taken(self) -> bool:
        return False

    def workers(self, most: int) -> list[int]:
        return [self._number]

    def send(self, worker: int, command: Command) -> None:
        if worker == self._number:
            self._mailbox.put(command)

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        return [(self._number, self._worker.exchange(self._mailbox.take(), wait))]

    def evict(self, worker: int) -> None:
        """A thread cannot be killed, so one that is stuck is left behind. Its writes are fenced."""
        self._worker.close()
        self._number += 1
        self._worker, self._mailbox = Worker(gpu=self.gpu, share=self.share), Mailbox()

    def release(self, most: int, idle: Sequence[int]) -> list[int]:
        return []

    def publish(self, figures: MetricsSample) -> None:
        pass

    def close(self) -> None:
        self._worker.close()
