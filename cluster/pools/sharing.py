"""Divides one pool's workers among jobs that run side by side, each on a thread of its own."""

import math
import threading
from collections.abc import Sequence

from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.cluster.pools.pool import Pool, WorkerEvent
from tilewright.tasks.worker.messages import Command


class SharedPool:
    """Assigns a pool's workers to a known number of jobs.

    While there are more jobs than workers, each job gets one. The last jobs divide them all.
    """

    def __init__(self, pool: Pool, jobs: int) -> None:
        self.pool = pool
        self.changed = threading.Condition()  # Guards the assignments. Notified when workers may have come free.
        self.worker_count = 1  # The number of workers when they were last counted.
        self.peak_worker_count = 1  # The largest number of workers so far.
        self.has_heard = False  # Whether a poll has brought an event from any worker.
        self._unstarted_jobs = jobs
        self._wanted: dict[PoolView, int] = {}  # How many workers each running job asks for, oldest job first.

    def start_job(self) -> "PoolView":
        """Starts one of the jobs, and returns its view of the pool."""
        with self.changed:
            self._unstarted_jobs -= 1
            view = PoolView(self)
            self._wanted[view] = 0
        return view

    @property
    def assigned(self) -> set[int]:
        """The workers that some job holds."""
        with self.changed:
            return {worker for view in self._wanted for worker in view.held}

    @property
    def is_working(self) -> bool:
        """Whether workers are up, and some job holds one."""
        return self.has_heard and bool(self.assigned)

    def assign(self, view: "PoolView", limit: int) -> None:
        """Gives a job free workers, up to its fair share or `limit`, and forgets those of its own that are gone."""
        with self.changed:
            self._wanted[view] = limit
            workers = self.pool.workers(self._demand())
            count = max(len(workers), 1)
            if count != self.worker_count:
                self.worker_count = count
                self.peak_worker_count = max(count, self.peak_worker_count)
                self.changed.notify_all()
            view.held = [worker for worker in view.held if worker in workers]

            fair_share = math.ceil(len(workers) / (len(self._wanted) + self._unstarted_jobs))
            shortfall = max(min(limit, fair_share) - len(view.held), 0)
            # One free worker is kept back for each older job that wants some and has none.
            views = list(self._wanted)
            reserved = sum(1 for older in views[: views.index(view)] if self._wanted[older] and not older.held)
            view.held += self._free(workers)[reserved : reserved + shortfall]

    def take_back(self, view: "PoolView", workers: Sequence[int], wanted: int | None) -> None:
        """Frees some of a job's workers. `wanted` is how many it now asks for, or None from a job that has ended."""
        with self.changed:
            view.held = [worker for worker in view.held if worker not in workers]
            if wanted is None:
                del self._wanted[view]
            else:
                self._wanted[view] = wanted
            if wanted and not self._unstarted_jobs:
                self.pool.release(self._demand(), self._free(self.pool.workers(0)))
            self.changed.notify_all()

    def _demand(self) -> int:
        """How many workers the jobs could use: at least one each, be they running or yet to start."""
        return self._unstarted_jobs + sum(max(wanted, len(view.held), 1) for view, wanted in self._wanted.items())

    def _free(self, workers: Sequence[int]) -> list[int]:
        """Those of these workers that no job holds."""
        assigned = self.assigned
        return [worker for worker in workers if worker not in assigned]


class PoolView:
    """One job's view of a shared pool: a `Pool` of just the workers that the job holds."""

    def __init__(self, shared: SharedPool) -> None:
        self._shared = shared
        self._pool = shared.pool
        self.gpu = shared.pool.gpu
        self.local_workers = shared.pool.local_workers
        self.held: list[int] = []  # The workers assigned to this job.

    def prepare(self) -> None:
        with self._shared.changed:
            self._pool.prepare()

    def is_busy_elsewhere(self) -> bool:
        return not self.held and bool(self._shared.assigned)

    def workers(self, limit: int) -> list[int]:
        self._shared.assign(self, limit)
        return list(self.held)

    def send(self, worker: int, command: Command) -> None:
        self._pool.send(worker, command)

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        """Polls this job's workers. If it has none, waits for some to come free instead."""
        with self._shared.changed:
            if not self.held:
                self._shared.changed.wait(wait)
                return []
        events = self._pool.poll(wait, self.held)
        if events:
            self._shared.has_heard = True
        return events

    def evict(self, worker: int) -> None:
        with self._shared.changed:
            self._pool.evict(worker)
            self.held = [other for other in self.held if other != worker]

    def release(self, limit: int, idle: Sequence[int]) -> list[int]:
        """Hands the `idle` workers beyond `limit` to the other jobs. With a limit of 0 it hands over all of them."""
        candidates = idle if limit else self.held
        excess = max(len(self.held) - limit, 0)
        surplus = list(candidates)[:excess]
        self._shared.take_back(self, surplus, limit)
        return surplus

    def publish(self, sample: MetricsSample) -> None:
        with self._shared.changed:
            self._pool.publish(sample)

    def close(self) -> None:
        """Ends this job's use of the pool, which stays open."""
        self._shared.take_back(self, self.held, None)
