"""Workers as Ray actors. The pool follows the cluster as nodes come and go.

An autoscaler sees the actors that wait. With --workers N a job asks for N at once. Without, it asks for as many again
as it has, up to 64 more at a time, until the cluster stops growing. It never asks for more workers than it has tiles.
"""

import contextlib
import itertools
import logging
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.cluster.pools.fair_shares import PARTS, Claim, Limit
from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.cluster.pools.pool import WorkerDied, WorkerEvent, WorkerLeaving, WorkerTaken
from tilewright.cluster.pools.preemption import Preemption
from tilewright.cluster.ray import compat, connection, shared_connection
from tilewright.cluster.ray.actor_state import RENEWAL_SECONDS, ActorState, hand_over, renew
from tilewright.cluster.ray.arbiter import Arbiter
from tilewright.cluster.ray.metrics import Metrics
from tilewright.cluster.ray.node import Node, NodeSettings
from tilewright.cluster.ray.shared_connection import Cluster, PrivateCluster, SharedConnection
from tilewright.core.errors import FailedError, TilewrightError
from tilewright.core.version import installed_version
from tilewright.tasks.usercode.payloads import Piece
from tilewright.tasks.worker.messages import Command

log = logging.getLogger(__name__)

SILENCE_SECONDS = 20.0  # A worker that does not answer for so long is taken to be lost.
_EXCHANGE_SECONDS = 0.2  # The longest that a worker with nothing to report holds a call.
_REFRESH_SECONDS = 1.0  # Between two listings of the cluster's nodes.
_WAITING_SECONDS = 2.0  # Before the wait for another run's connection is logged. One that is merely closing is quicker.
_MAX_SPARE_ACTORS = 64  # Actors that wait beyond the cluster's capacity.
_DEMAND_SECONDS = 10.0  # A run that has asked for no worker for so long, as in an audit, claims none.


def workers_per_gpu(fraction: float) -> int:
    """How many workers fit on one GPU if each takes this fraction of it."""
    return PARTS // _gpu_parts(fraction)


def _gpu_parts(fraction: float) -> int:
    """A fraction of a GPU in Ray's whole parts, rounded down."""
    return math.floor(fraction * PARTS + 1e-6)


class RayPool:
    """A `Pool` of Ray actors for one run. Make one with `private`, `on_cluster` or `joinable`.

    Pools on other threads may share its connection to Ray. Calls to Ray's head block while that is down, so the
    driver's own thread makes none: a background thread kills actors and lists the nodes.
    """

    def __init__(self, cluster: Cluster, *, gpu: bool | None, max_workers: int | None, fraction: float) -> None:
        self.gpu = bool(gpu)
        self._detects_device = gpu is None
        self._cluster = cluster
        self._is_private = isinstance(cluster, PrivateCluster)
        self._max_workers = max_workers
        self._gpu_fraction = _gpu_parts(fraction) / PARTS  # For each worker.
        self._reserved_memory = 0  # Bytes that each worker reserves on its node.
        self._preemption: Preemption | None = None
        self._version = installed_version()
        self._keep_for = 0.0  # Seconds for which a private Ray and its workers stay after the run.

        # Its share of a cluster that other jobs use too.
        self._arbiter: Arbiter | None = None
        self._priority = 0
        self._grace = math.inf  # Seconds in which a worker must make way for a higher priority.
        self._began = time.time()
        self._demand = (0, -math.inf)  # The most workers that the run last asked for, and when.
        self._limit: Limit | None = None

        # The connection, and the thread that uses it.
        self._connection: SharedConnection | None = None
        self._log_wait_at: float | None = None  # When to say that it waits for another run's connection.
        self._background = threading.Thread(target=self._run_background, name="ray-pool", daemon=True)
        self._kill_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Actors. None ends the background thread.
        self._ready = threading.Event()  # Set once Ray can be used, and on an error too.
        self._error: BaseException | None = None  # What ended the background thread.
        self._closed = False
        self._metrics: Metrics | None = None

        # The cluster, as last seen.
        self.nodes: list[dict[str, float]] = []  # The resources of each node that is alive and not draining.
        self._driver_node = ""
        self._draining_nodes: set[str] = set()
        self._capacity = 0  # How many workers the nodes have room for.
        self._workers_per_node = 1  # On the largest node.

        # The workers.
        self._actors: dict[int, ActorState] = {}
        self._spares: list[ActorState] = []  # Those of an earlier run, until this one needs them.
        self._lock = threading.Lock()  # Held to add or remove a worker, or to go through them.
        self._numbers = itertools.count()
        self._silence_limit = SILENCE_SECONDS
        self._stored_pieces: dict[Piece, Any] = {}  # Ray's reference to each piece that is in its object store.
        self._storing = threading.Lock()  # The jobs of a run poll on threads of their own.

    @classmethod
    def private(cls, *, gpus: int, workers: int, fraction: float | None = None, keep_for: float = 0.0) -> "RayPool":
        """A pool on a private Ray, which is not started until it is needed. More workers than GPUs share them."""
        if not fraction:
            fraction = 1 / math.ceil(workers / gpus) if gpus else 1.0
        pool = cls(PrivateCluster(workers, gpus), gpu=gpus > 0, max_workers=workers, fraction=fraction)
        pool._keep_for = keep_for
        return pool

    @classmethod
    def on_cluster(
        cls,
        address: str | None,
        interrupt: Callable[[], None],
        *,
        gpu: bool | None,
        max_workers: int | None,
        fraction: float = 1.0,
        preemption: Preemption | None = None,
        priority: int = 0,
        grace: float = math.inf,
    ) -> "RayPool":
        """A pool on a cluster that exists. Returns once it is connected.

        Without an address it uses the caller's connection. With `gpu=None` it uses GPUs if the cluster offers any.
        """
        pool = cls(address, gpu=gpu, max_workers=max_workers, fraction=fraction)
        pool._preemption = preemption
        pool._priority = priority
        pool._grace = grace
        try:
            pool.connect(interrupt)
        except BaseException:
            # Or the connection would never close. A silent head must not delay the exit.
            threading.Thread(target=pool.close, name="close", daemon=True).start()
            raise
        return pool

    @classmethod
    def joinable(cls, head: NodeSettings, fraction: float) -> "RayPool":
        """A pool on a new cluster, which other nodes may join. Each has room for as many workers as it offers CPUs."""
        return cls(head, gpu=head.gpus > 0, max_workers=None, fraction=fraction)

    def connect(self, interrupt: Callable[[], None]) -> None:
        """Returns once Ray can be used."""
        while not self._wait_until_ready(0.05):
            interrupt()

    @property
    def own_head(self) -> Node | None:
        """The cluster's head, if this process has started it."""
        return self._connection.own_head.node if self._connection and self._connection.own_head else None

    @property
    def _worker_cpus(self) -> int:
        """The CPUs that each worker reserves."""
        if isinstance(self._cluster, NodeSettings):
            return 1
        # On a private Ray each run gets the CPU workers that it asked for, whichever run started that Ray.
        return 0 if self.gpu or self._is_private else 1

    @property
    def local_workers(self) -> int | None:
        """How many workers a private Ray has. None on a cluster."""
        return self._cluster.cpus if isinstance(self._cluster, PrivateCluster) else None

    @property
    def share(self) -> float:
        """Each worker's part of its GPU, or of its node's memory."""
        return self._gpu_fraction if self.gpu else 1 / self._workers_per_node

    def limit_workers(self, workers: int) -> None:
        """Makes a private Ray of CPU workers smaller, before it starts."""
        self._max_workers = workers
        self._cluster = PrivateCluster(workers, 0)

    def reserve_memory(self, size: int) -> None:
        """Has a cluster start a worker only where it has so many bytes to spare."""
        self._reserved_memory = size
        self._update_capacity()

    def _wait_until_ready(self, wait: float) -> bool:
        """Waits up to `wait` seconds, and returns whether Ray can be used. Raises the error if it never will be."""
        self.prepare()
        ready = self._ready.wait(wait)
        if isinstance(self._error, TilewrightError):
            raise self._error
        if self._error:
            raise FailedError(f"Ray failed: {self._error!r}. --inline runs without it.") from self._error
        return ready

    def prepare(self) -> None:
        """Begins connecting to Ray, unless this process's other runs are connected to another."""
        if self._connection or self._closed:
            return
        self._connection = shared_connection.acquire(self._cluster)
        if self._connection:
            self._background.start()
        elif self._log_wait_at is None:
            self._log_wait_at = time.monotonic() + _WAITING_SECONDS
        elif time.monotonic() > self._log_wait_at:
            self._log_wait_at = math.inf
            log.info("Waiting for this process's other runs to end: they use another Ray, and it can join only one.")

    def is_busy_elsewhere(self) -> bool:
        return False

    def workers(self, limit: int) -> list[int]:
        if limit:
            self._demand = limit, time.monotonic()
        with self._lock:
            return self._scale_up(limit) if self._wait_until_ready(0) else []

    def _scale_up(self, limit: int) -> list[int]:
        """Creates the actors that are lacking, and returns the workers that the engine may count on."""
        staying = [state for state in self._actors.values() if not state.leaving]
        started = sum(state.node is not None for state in staying)
        # Pending actors are what asks an autoscaler for nodes. With no cap, each answer doubles the request.
        uncapped = max(self._capacity, started + min(started, _MAX_SPARE_ACTORS), 1)
        wanted = min(limit, self._max_workers or uncapped)
        if self._limit:
            wanted = min(wanted, self._limit.workers)
        for _ in range(wanted - len(staying)):
            self._actors[next(self._numbers)] = self._spares.pop() if self._spares else self._create_actor()

        # The scheduler keeps tiles back for every worker that it expects, so it hears only of those with room.
        # While none has started, it hears of one all the same.
        vacancies = max(self._capacity - started, 0 if started else 1)
        pending = (worker for worker, state in self._actors.items() if state.node is None and not state.taken)
        expected = list(itertools.islice(pending, vacancies))
        listed = [worker for worker, state in self._actors.items() if state.node or state.taken] + expected
        for worker in listed:
            self._actors[worker].listed = True
        return listed

    def release(self, limit: int, idle: Sequence[int]) -> list[int]:
        if self._is_private:  # The run's next stage or array would have to start them again.
            return []
        # These go first, or they would take the room of the idle ones.
        pending = [worker for worker, state in reversed(self._actors.copy().items()) if state.node is None]
        candidates = list(dict.fromkeys([*pending, *idle]))
        surplus = candidates[: max(len(self._actors) - limit, 0)]
        for worker in surplus:
            self.evict(worker)
        return surplus

    def publish(self, sample: MetricsSample) -> None:
        if self._metrics:
            self._metrics.record(sample)

    def _run_background(self) -> None:
        """The body of the background thread, which makes the calls to Ray's head."""
        assert self._connection
        try:
            self._connection.wait()
            if not self._closed:
                self._inspect_cluster()
                self._ready.set()
                self._kill_and_refresh()
                self._leave_spares()
        except BaseException as error:  # Unreported, it would leave the run waiting for room that is never freed.
            self._error = error
            self._ready.set()

    def _inspect_cluster(self) -> None:
        """Learns what must be known of the cluster before the first actor is created."""
        import ray

        if self._detects_device:
            self.gpu = connection.offers_gpus()
        if not self.own_head:
            self._metrics = Metrics()
            self._arbiter = Arbiter("GPU" if self.gpu else "CPU")
        self._driver_node = ray.get_runtime_context().get_node_id()
        self._refresh_nodes()
        self._adopt_spares()

    def _adopt_spares(self) -> None:
        """Takes those of an earlier run's actors that this run would have made just so, and kills the others."""
        import ray

        assert self._connection
        for spare in self._connection.take_spares():
            if state := ActorState.find(spare):
                fits = self._keep_for and spare.settings == self._actor_settings()
                if fits and not self._ready.is_set() and len(self._spares) < (self._max_workers or 0):
                    self._spares.append(state)
                else:
                    ray.kill(state.actor)

    def _leave_spares(self) -> None:
        """Leaves a worker for the next run in place of each that this run has had.

        One that may remember anything of this run, as it may after a task, is replaced by a new process.
        """
        import ray

        assert self._connection
        used = list(self._actors.values())
        if self._connection.users > 1:  # Another run may be waiting for their GPUs.
            for state in (*used, *self._spares):
                ray.kill(state.actor)
            return
        for state, is_renewed in zip(used, renew(used), strict=True):
            if not is_renewed:
                ray.kill(state.actor)
            self._spares.append(state if is_renewed else self._create_actor())
        self._connection.spares += [state.spare for state in self._spares if state.spare]

    def _kill_and_refresh(self) -> None:
        """Kills the evicted actors, and follows the nodes and the other jobs, until the pool closes."""
        import ray

        refresh_at = time.monotonic() + _REFRESH_SECONDS
        while True:
            with contextlib.suppress(ray.exceptions.RayError):
                try:
                    actor = self._kill_queue.get(timeout=max(refresh_at - time.monotonic(), 0))
                except queue.Empty:
                    refresh_at = time.monotonic() + _REFRESH_SECONDS
                    self._refresh_nodes()
                    self._keep_to_share()
                    self._adopt_spares()  # Those of a run that ended just as this one began.
                    continue
                if actor is None:
                    break
                ray.kill(actor)
        if self._arbiter:
            self._arbiter.withdraw()

    def _keep_to_share(self) -> None:
        """Posts the run's claim on the cluster, and gives up the workers that other jobs have a better claim to."""
        if not self._arbiter:
            return
        demand, asked_at = self._demand
        wanted = min(demand, self._max_workers or demand, self._capacity)
        claim = Claim(
            self._priority,
            self._began,
            parts=PARTS // workers_per_gpu(self._gpu_fraction) if self.gpu else PARTS,  # With what it leaves unusable.
            wanted=wanted if time.monotonic() - asked_at < _DEMAND_SECONDS else 0,
            held=sum(1 for state in self._actors.copy().values() if state.node and not state.taken),
        )
        total = sum(node.get("GPU" if self.gpu else "CPU", 0) for node in self.nodes)
        self._limit = self._arbiter.limit(claim, total)
        if self._limit:
            with self._lock:
                for state in hand_over(list(self._actors.values()), self._limit, self._grace):
                    self._kill_queue.put(state.actor)

    def _refresh_nodes(self) -> None:
        import ray

        self._draining_nodes = compat.draining_nodes()
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in self._draining_nodes]
        self.nodes = [node["Resources"] for node in nodes]
        self._update_capacity()

    def _update_capacity(self) -> None:
        """Works out how many workers the nodes have room for."""
        if isinstance(self._cluster, PrivateCluster) and not self.gpu:
            capacities = [self._cluster.cpus]  # Ray's own count is that of the run which started it.
        else:
            capacities = [self._node_capacity(resources) for resources in self.nodes]
        self._capacity = sum(capacities)
        largest = max(capacities, default=1)
        self._workers_per_node = max(1, min(largest, self._max_workers or largest))

    def _node_capacity(self, resources: dict[str, float]) -> int:
        """How many workers fit on a node with these resources."""
        workers = cpus = int(resources.get("CPU", 0))
        if self.gpu:
            workers = int(resources.get("GPU", 0)) * workers_per_gpu(self._gpu_fraction)
        if self._worker_cpus:
            workers = min(workers, cpus)
        if self._reserved_memory:
            workers = min(workers, int(resources.get("memory", 0) // self._reserved_memory))
        return workers

    def _actor_settings(self) -> dict[str, Any]:
        """The resources of a new actor, and the arguments of its constructor."""
        resources: dict[str, Any] = {"num_cpus": self._worker_cpus, "num_gpus": self._gpu_fraction if self.gpu else 0}
        if self._reserved_memory:
            resources["memory"] = self._reserved_memory
        arguments = {
            "version": self._version,
            "gpu": self.gpu,
            "share": self.share,
            "path": list(dict.fromkeys(sys.path)) if self.own_head else None,
            "preemption": self._preemption,
            "driver_node": self._driver_node,
            "workers_per_node": self._workers_per_node,
        }
        return {"resources": resources, "arguments": arguments}

    def _create_actor(self) -> ActorState:
        return ActorState.create(self._actor_settings(), outlives_run=bool(self._keep_for))

    def send(self, worker: int, command: Command) -> None:
        if state := self._actors.get(worker):
            state.mailbox.put(command)

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        """Keeps one call under way to each worker, and collects those that have returned. Evicts a silent worker."""
        polled = self._actors.copy()
        if among is not None:
            polled = {worker: polled[worker] for worker in among if worker in polled}
        if not polled:
            time.sleep(min(wait, 0.02))
            return []
        import ray

        for state in polled.values():
            if state.call is None:
                commands = [self._by_reference(command) for command in state.mailbox.take()]
                state.call = state.actor.exchange.remote(commands, _EXCHANGE_SECONDS)
        calls = [state.call for state in polled.values()]
        ray.wait(calls, timeout=wait)  # For the first to return.
        returned = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        now = time.monotonic()
        events: list[tuple[int, WorkerEvent]] = []
        for worker, state in polled.items():
            if state.node:
                # A long gap means that the driver itself was frozen or busy.
                state.silent_seconds += min(now - state.last_polled, 1.0)
            state.last_polled = now
            if state.taken:
                self.evict(worker)
                events.append((worker, WorkerTaken()))
            elif state.call in returned:
                if event := self._receive(worker, state):
                    events.append((worker, event))
            elif state.silent_seconds > self._silence_limit:
                events.append((worker, WorkerDied(None, f"it did not answer for {self._silence_limit:g} s")))
                # A task that holds Python's lock looks the same, and must get through in the end.
                self._silence_limit *= 1.5
                self.evict(worker)
            if state.node in self._draining_nodes:
                state.leaving = "its node is draining"
            if worker in self._actors and state.leaving:
                events.append((worker, WorkerLeaving(state.leaving)))
                if not state.listed:  # The engine does not know of it, and so will not end it.
                    self.evict(worker)
        return events

    def _by_reference(self, command: Command) -> Any:
        """A command as it is sent. A piece of a task goes to a cluster's object store, whence each node copies it once.

        A private Ray has one node, and no room to keep the pieces.
        """
        import ray

        if self._is_private or not isinstance(command, Piece):
            return command
        with self._storing:
            if command not in self._stored_pieces:
                self._stored_pieces[command] = ray.put(command)
            return self._stored_pieces[command]

    def _receive(self, worker: int, state: ActorState) -> WorkerEvent | None:
        """Takes the outcome of a call, and logs what the worker printed. None for a reply of an earlier session."""
        import ray

        try:
            reply, lines = state.take_reply()
        except ray.exceptions.RayError as error:
            self.evict(worker)
            return state.classify_death(error, is_draining=state.node in self._draining_nodes)
        for line in lines:
            log.info(f"worker {worker}: {line}")
        return reply if state.mailbox.is_current(reply) else None

    def evict(self, worker: int) -> None:
        with self._lock:
            state = self._actors.pop(worker, None)
        if state:
            self._kill_queue.put(state.actor)

    def close(self) -> None:
        """Kills the actors or leaves them for the next run, and releases the connection. It may be called again."""
        if self._closed:
            return
        self._closed = True
        if not self._keep_for:
            for worker in list(self._actors):
                self.evict(worker)
        self._stored_pieces.clear()
        self._kill_queue.put(None)
        if self._connection:
            leaves_spares = bool(self._keep_for) and self._ready.is_set()
            try:
                if leaves_spares:
                    self._background.join(2 * RENEWAL_SECONDS)
            finally:
                has_failed = self._error or (leaves_spares and self._background.is_alive())
                self._connection.release(self._background, 0.0 if has_failed else self._keep_for)
