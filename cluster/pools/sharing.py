"""Lends one pool's workers to jobs that run side by side, each on a thread of its own."""

import math
import threading
from collections.abc import Sequence

from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.cluster.pools.pool import Pool, WorkerEvent
from tilewright.tasks.worker.messages import Command


class Lender:
    """While there are more jobs than workers, each job gets one. The last jobs divide them all."""

    def __init__(self, pool: Pool, jobs: int) -> None:
        self.pool = pool
        self.changed = threading.Condition()
        self.size = self.most = 1  # Workers when last counted, and at any time.
        self.heard = False  # From any worker.
        self._unbegun = jobs
        self._wanted: dict[Loan, int] = {}  # Oldest first.

    def open(self) -> "Loan":
        with self.changed:
            self._unbegun -= 1
            self._wanted[loan := Loan(self)] = 0
        return loan

    @property
    def lent(self) -> set[int]:
        with self.changed:
            return {worker for loan in self._wanted for worker in loan.held}

    @property
    def at_work(self) -> bool:
        return self.heard and bool(self.lent)

    def lend(self, loan: "Loan", most: int) -> None:
        with self.changed:
            self._wanted[loan] = most
            workers = self.pool.workers(self._demand())
            if (size := max(len(workers), 1)) != self.size:
                self.size, self.most = size, max(size, self.most)
                self.changed.notify_all()
            loan.held = [worker for worker in loan.held if worker in workers]
            fair = math.ceil(len(workers) / (len(self._wanted) + self._unbegun))
            older = list(self._wanted)[: list(self._wanted).index(loan)]
            owed = sum(bool(self._wanted[other]) and not other.held for other in older)
            loan.held += self._free(workers)[owed:][: max(min(most, fair) - len(loan.held), 0)]

    def take_back(self, loan: "Loan", workers: Sequence[int], wanted: int | None) -> None:
        """`wanted` is None from a job that has ended."""
        with self.changed:
            loan.held = [worker for worker in loan.held if worker not in workers]
            if wanted is None:
                del self._wanted[loan]
            else:
                self._wanted[loan] = wanted
            if wanted and not self._unbegun:
                self.pool.release(self._demand(), self._free(self.pool.workers(0)))
            self.changed.notify_all()

    def _demand(self) -> int:
        return self._unbegun + sum(max(wanted, len(loan.held), 1) for loan, wanted in self._wanted.items())

    def _free(self, workers: Sequence[int]) -> list[int]:
        lent = self.lent
        return [worker for worker in workers if worker not in lent]


class Loan:
    """One job's view of the pool."""

    def __init__(self, lender: Lender) -> None:
        self._lender, self._pool = lender, lender.pool
        self.gpu, self.local_workers = lender.pool.gpu, lender.pool.local_workers
        self.held: list[int] = []

    def prepare(self) -> None:
        with self._lender.changed:
            self._pool.prepare()

    def is_taken(self) -> bool:
        return not self.held and bool(self._lender.lent)

    def workers(self, most: int) -> list[int]:
        self._lender.lend(self, most)
        return list(self.held)

    def send(self, worker: int, command: Command) -> None:
        self._pool.send(worker, command)

    def poll(self, wait: float, among: Sequence[int] | None = None) -> list[tuple[int, WorkerEvent]]:
        with self._lender.changed:
            if not self.held:
                self._lender.changed.wait(wait)
                return []
        news = self._pool.poll(wait, self.held)
        self._lender.heard |= bool(news)
        return news

    def evict(self, worker: int) -> None:
        with self._lender.changed:
            self._pool.evict(worker)
            self.held = [other for other in self.held if other != worker]

    def release(self, most: int, idle: Sequence[int]) -> list[int]:
        surplus = list(idle if most else self.held)[: max(len(self.held) - most, 0)]
        self._lender.take_back(self, surplus, most)
        return surplus

    def publish(self, figures: MetricsSample) -> None:
        with self._lender.changed:
            self._pool.publish(figures)

    def close(self) -> None:
        self._lender.take_back(self, self.held, None)
