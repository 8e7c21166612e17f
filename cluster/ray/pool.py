"""Workers as Ray actors. The pool follows the cluster as nodes come and go."""

import contextlib
import itertools
import logging
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.cluster.pools.pool import Mailbox, NodeDraining, WorkerDied, WorkerEvent
from tilewright.cluster.pools.preemption import Preemption
from tilewright.cluster.ray import compat, connection, shared_connection
from tilewright.cluster.ray.metrics import Metrics
from tilewright.cluster.ray.shared_connection import Cluster, PrivateCluster, SharedConnection
from tilewright.core.errors import FailedError, TilewrightError
from tilewright.core.version import installed_version
from tilewright.tasks.worker.messages import Command, Fault

log = logging.getLogger(__name__)

SILENCE_SECONDS = 20.0
_EXCHANGE_SECONDS = 0.2
_SURVEY_SECONDS = 1.0
_REMARK_SECONDS = 2.0  # Of waiting for the connection. One that is merely closing needs no remark.
_MOST_SPARE = 64  # Actors that wait beyond the cluster's room.
GPU_PARTS = 10_000  # Ray counts a GPU in so many.


def per_gpu(fraction: float) -> int:
    """How many workers of this size fit on one GPU."""
    return GPU_PARTS // _parts(fraction)


def _parts(fraction: float) -> int:
    return math.floor(fraction * GPU_PARTS + 1e-6)


@dataclass
class _Member:
    actor: Any
    mailbox: Mailbox = field(default_factory=Mailbox)
    call: Any = None
    node: str | None = None  # Known from its first reply.
    silent: float = 0.0
    polled: float = -math.inf
    listed: bool = False  # The engine has been told of it.
    leaving: bool = False
    printed: str = ""


class RayPool:
    """One run's workers. Use `private` or `joining`. Pools on other threads may share its connection to Ray."""

    def __init__(self, cluster: Cluster, *, gpu: bool | None, most: int | None, fraction: float) -> None:
        self.gpu, self._asks_for_device = bool(gpu), gpu is None
        self._cluster, self._most = cluster, most
        self._private = isinstance(cluster, PrivateCluster)
        self._connection: SharedConnection | None = None
        self._remark_at: float | None = None
        self._fraction = _parts(fraction) / GPU_PARTS  # Of a GPU, for each worker.
        self._preemption: Preemption | None = None
        self._metrics: Metrics | None = None
        self._version = installed_version()
        self._node = ""  # The driver's.
        self._ready = threading.Event()  # Set on an error too.
        self._closed = False
        self._error: BaseException | None = None
        self._members: dict[int, _Member] = {}
        self._roster = threading.Lock()  # Held to change the members, or to go through them.
        self._numbers = itertools.count()
        self._room = 0
        self._per_node = 1
        self.nodes: list[dict[str, float]] = []  # The resources of each, at the last survey.
        self._memory = 0  # Bytes that each worker reserves on its node.
        self._draining: set[str] = set()
        self._doomed: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Actors to kill; None ends the errands.
        self._errands = threading.Thread(target=self._run_errands, name="errands", daemon=True)
        self._patience = SILENCE_SECONDS

    @classmethod
    def private(cls, *, gpus: int, workers: int, fraction: float | None = None) -> "RayPool":
        """Ray is not started until it is needed. More workers than GPUs share them."""
        fraction = fraction or 1 / math.ceil(workers / (gpus or workers))
        return cls(PrivateCluster(workers, gpus), gpu=gpus > 0, most=workers, fraction=fraction)

    @classmethod
    def joining(
        cls,
        address: str | None,
        interrupt: Callable[[], None],
        *,
        gpu: bool | None,
        most: int | None,
        fraction: float = 1.0,
        preemption: Preemption | None = None,
    ) -> "RayPool":
        """Without an address, uses the caller's connection. `gpu=None` asks the cluster."""
        pool = cls(address, gpu=gpu, most=most, fraction=fraction)
        pool._preemption = preemption
        try:
            while not pool._entered(0.05):
                interrupt()
        except BaseException:
            # Or the connection would never close. A silent head must not delay the exit.
            threading.Thread(target=pool.close, name="close", daemon=True).start()
            raise
        return pool

    @property
    def local_workers(self) -> int | None:
        """How many workers a private Ray has. None on a cluster."""
        return self._cluster.cpus if isinstance(self._cluster, PrivateCluster) else None

    @property
    def share(self) -> float:
        """Each worker's part of its GPU, or of its node's memory."""
        return self._fraction if self.gpu else 1 / self._per_node

    def limit_workers(self, workers: int) -> None:
        """Makes a private Ray of CPU workers smaller, before it starts."""
        self._most, self._cluster = workers, PrivateCluster(workers, 0)

    def reserve_memory(self, size: int) -> None:
        """Has a cluster start a worker only where it has so many bytes to spare."""
        self._memory = size
        self._count_room()

    def _entered(self, wait: float) -> bool:
        """Whether Ray can be used. Raises the error if it never will be."""
        self.prepare()
        ready = self._ready.wait(wait)
        if isinstance(self._error, TilewrightError):
            raise self._error
        if self._error:
            raise FailedError(f"Ray failed: {self._error!r}. --inline runs without it.") from self._error
        return ready

    def prepare(self) -> None:
        if self._connection or self._closed:
            return
        self._connection = shared_connection.acquire(self._cluster)
        if self._connection:
            self._errands.start()
        elif self._remark_at is None:
            self._remark_at = time.monotonic() + _REMARK_SECONDS
        elif time.monotonic() > self._remark_at:
            self._remark_at = math.inf
            log.info("Waiting for this process's other runs to end: they use another Ray, and it can join only one.")

    def is_taken(self) -> bool:
        return False

    def workers(self, most: int) -> list[int]:
        with self._roster:
            return self._staff(most) if self._entered(0) else []

    def _staff(self, most: int) -> list[int]:
        staying = [member for member in self._members.values() if not member.leaving]
        started = sum(member.node is not None for member in staying)
        # Actors that wait are what asks an autoscaler for nodes. With no cap, each answer doubles the request.
        wanted = min(most, self._most or max(self._room, started + min(started, _MOST_SPARE), 1))
        for _ in range(wanted - len(staying)):
            self._members[next(self._numbers)] = _Member(self._spawn())
        # The scheduler keeps tiles back for every worker that it expects, so it hears only of those with room.
        waiting = (worker for worker, member in self._members.items() if member.node is None)
        expected = list(itertools.islice(waiting, max(self._room - started, not started, 0)))
        listed = [worker for worker, member in self._members.items() if member.node] + expected
        for worker in listed:
            self._members[worker].listed = True
        return listed

    def release(self, most: int, idle: Sequence[int]) -> list[int]:
        if self._private:  # The run's next stage or array would have to start them again.
            return []
        # These go first, or they would take the room of the idle ones.
        waiting = [worker for worker, member in reversed(self._members.copy().items()) if member.node is None]
        surplus = list(dict.fromkeys([*waiting, *idle]))[: max(len(self._members) - most, 0)]
        for worker in surplus:
            self.evict(worker)
        return surplus

    def publish(self, figures: MetricsSample) -> None:
        if self._metrics:
            self._metrics.record(figures)

    def _run_errands(self) -> None:
        """Calls to Ray's head block while it is down, so the driver's own thread makes none."""
        assert self._connection
        try:
            self._connection.wait()
            if not self._closed:
                self._learn_cluster()
                self._ready.set()
                self._kill_and_survey()
        except BaseException as error:  # Unheard, it would leave the run waiting for room that is never freed.
            self._error = error
            self._ready.set()

    def _learn_cluster(self) -> None:
        import ray

        if self._asks_for_device:
            self.gpu = connection.offers_gpus()
        if not self._private:
            self._metrics = Metrics()
        self._node = ray.get_runtime_context().get_node_id()
        self._survey()

    def _kill_and_survey(self) -> None:
        import ray

        while True:
            with contextlib.suppress(ray.exceptions.RayError):
                try:
                    if (actor := self._doomed.get(timeout=_SURVEY_SECONDS)) is None:
                        return
                    ray.kill(actor)
                except queue.Empty:
                    self._survey()

    def _survey(self) -> None:
        import ray

        self._draining = compat.draining_nodes()
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in self._draining]
        self.nodes = [node["Resources"] for node in nodes]
        self._count_room()

    def _count_room(self) -> None:
        kind, each = ("GPU", per_gpu(self._fraction)) if self.gpu else ("CPU", 1)
        sizes = [int(node.get(kind, 0)) * each for node in self.nodes]
        if self._memory:
            sizes = [
                min(n, int(node.get("memory", 0) // self._memory)) for n, node in zip(sizes, self.nodes, strict=True)
            ]
        if isinstance(self._cluster, PrivateCluster) and not self.gpu:
            sizes = [self._cluster.cpus]  # Ray's own count is that of the run which started it.
        self._room = sum(sizes)
        self._per_node = max(1, min(max(sizes, default=1), self._most or 1 << 20))

    def _spawn(self) -> Any:
        import ray

        from tilewright.cluster.ray.actor import Actor

        # On a private Ray each run gets the CPU workers that it asked for, whichever run started that Ray.
        cpus = 0 if self.gpu or self._private else 1
        resources: dict[str, Any] = {"num_cpus": cpus, "num_gpus": self._fraction if self.gpu else 0}
        resources |= {"memory": self._memory} if self._memory else {}
        private = self._connection and self._connection.private
        environment = private.worker_environment if private else {}
        # Ray cannot restart an actor whose large arguments were lost, so the pool replaces actors itself.
        remote: Any = ray.remote(max_restarts=0, **resources)(Actor)
        share, path = self.share, sys.path if private else []
        return remote.remote(
            self._version, self.gpu, share, environment, path, self._preemption, self._node, self._per_node
        )

    def send(self, worker: int, command: Command) -> None:
        if member := self._members.get(worker):
            member.mailbox.put(command)

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        members = self._members.copy()
        if not (members := members if among is None else {w: members[w] for w in among if w in members}):
            time.sleep(min(wait, 0.02))
            return []
        import ray

        for member in members.values():
            if member.call is None:
                member.call = member.actor.exchange.remote(member.mailbox.take(), _EXCHANGE_SECONDS)
        calls = [member.call for member in members.values()]
        ray.wait(calls, timeout=wait)
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        now = time.monotonic()
        news: list[tuple[int, WorkerEvent]] = []
        for worker, member in members.items():
            # A long gap means that the driver itself was frozen or busy.
            member.silent += min(now - member.polled, 1.0) if member.node else 0
            member.polled = now
            if member.call in ready:
                news += [(worker, item) for item in self._receive(worker, member)]
            elif member.silent > self._patience:
                news.append((worker, WorkerDied(None, f"it did not answer for {self._patience:g} s")))
                # A task that holds Python's lock looks the same, and must get through in the end.
                self._patience *= 1.5
                self.evict(worker)
            if worker in self._members and member.node in self._draining and not member.leaving:
                member.leaving = True
                news.append((worker, NodeDraining()))
                if not member.listed:  # Nobody will see it off.
                    self.evict(worker)
        return news

    def _receive(self, worker: int, member: _Member) -> list[WorkerEvent]:
        import ray

        call, member.call, member.silent = member.call, None, 0.0
        try:
            reply, member.node, printed = ray.get(call)
        except ray.exceptions.RayError as error:
            self.evict(worker)
            return [self._autopsy(member, error)]
        *lines, member.printed = (member.printed + printed).split("\n")
        for line in lines:
            log.info(f"worker {worker}: {line}")
        return [reply] if member.mailbox.is_current(reply) else []

    def _autopsy(self, member: _Member, error: Exception) -> WorkerDied:
        import ray

        text = str(error)
        if member.node in self._draining or "node has died" in text or "node was terminated" in text:
            return WorkerDied(None, "its node was lost")
        if isinstance(error, ray.exceptions.ActorUnavailableError):
            return WorkerDied(None, "it could not be reached")
        if "error raised in its creation task" in text:
            return WorkerDied(Fault(text.strip().splitlines()[-1], text), "it could not start")
        summary = "The worker's process died: it exited, crashed, or was killed, perhaps for lack of memory."
        return WorkerDied(Fault(summary, text), "its process died")

    def evict(self, worker: int) -> None:
        with self._roster:
            member = self._members.pop(worker, None)
        if member:
            self._doomed.put(member.actor)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for worker in list(self._members):
            self.evict(worker)
        self._doomed.put(None)
        if self._connection:
            self._connection.release(self._errands)
