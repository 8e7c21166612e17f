"""The real scheduler, driven by simulated workers on machines that are preempted without notice."""

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.cluster.engine import scheduler as s

WINDOW = 8
TICK_SECONDS = 0.1
ROUND_TRIP_SECONDS = 0.05  # From a tile's end until the driver's answer reaches the worker.
NOTICED_SECONDS = 20.0  # The longest that the pool takes to give up on a silent worker.
REPLACED_SECONDS = 30.0
TAKEOVER_SECONDS = 120.0  # From a driver's death until work resumes: silence, a new Ray, and the audit.


@dataclass
class _Machine:
    pace: float
    joined: float
    free: float = 0.0  # When it will have computed all that it was given.


class Fleet:
    """Machines differ in speed by up to 25% either way, and tiles in cost by up to 50%."""

    def __init__(
        self,
        tiles: int,
        workers: int,
        *,
        tile_seconds: float = 1.0,
        preempted_per_minute: float = 0.05,
        seed: int = 0,
        watch: Callable[[s.Event, float], None] = lambda event, now: None,
    ) -> None:
        self.now = self.useful = self.alive = 0.0  # The last two are summed over workers.
        self.preempted = self.assigned = self.jumps = 0
        self.completions = bytearray(tiles)
        self._scheduler, self._watch, self._random = s.Scheduler(tiles), watch, random.Random(seed)
        self._size, self._tile_seconds, self._hazard = workers, tile_seconds, preempted_per_minute / 60
        self._machines: dict[int, _Machine] = {}
        self._last: dict[int, int] = {}
        self._numbers, self._order = itertools.count(), itertools.count()
        self._agenda: list[tuple] = []

    @property
    def busy(self) -> float:
        """The share of living workers' time that went into results which counted."""
        return self.useful / self.alive

    @property
    def of_full_fleet(self) -> float:
        """The same, with the time for which a preempted machine was missing counted as idle."""
        return self.useful / (self.now * self._size)

    def run(self) -> "Fleet":
        self._at(0, self._tick)
        for _ in range(self._size):
            self._at(self._random.random(), self._join)
        while not self._scheduler.finished:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        self.alive += sum(self.now - machine.joined for machine in self._machines.values())
        return self

    def _at(self, time: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def _tick(self) -> None:
        self._tell(s.Tick(self._size))
        self._at(self.now + TICK_SECONDS, self._tick)

    def _join(self) -> None:
        self._machines[worker := next(self._numbers)] = _Machine(self._random.uniform(0.75, 1.25), self.now)
        self._at(self.now + self._random.expovariate(self._hazard), self._preempt, worker)
        self._tell(s.Joined(worker, WINDOW))

    def _preempt(self, worker: int) -> None:
        self.alive += self.now - self._machines.pop(worker).joined
        self.preempted += 1
        self._at(self.now + NOTICED_SECONDS, self._tell, s.Lost(worker))
        self._at(self.now + REPLACED_SECONDS, self._join)

    def _finish(self, worker: int, unit: int, seconds: float) -> None:
        if worker in self._machines:
            self.useful += 0 if self.completions[unit] else seconds
            self._tell(s.Progressed(worker))
            self._tell(s.Finished(worker, unit))

    def _tell(self, event: s.Event) -> None:
        """A cancelled unit is computed all the same, and counts as idle time."""
        self._watch(event, self.now)
        for order in self._scheduler.handle(event, self.now):
            if isinstance(order, s.Complete):
                self.completions[order.unit] += 1
            elif isinstance(order, s.Assign):
                self.assigned += 1
                self.jumps += self._last.get(order.worker) != order.unit - 1
                self._last[order.worker] = order.unit
                if machine := self._machines.get(order.worker):
                    seconds = self._tile_seconds * machine.pace * self._random.uniform(0.5, 1.5)
                    machine.free = max(machine.free, self.now + ROUND_TRIP_SECONDS) + seconds
                    self._at(machine.free, self._finish, order.worker, order.unit, seconds)
            else:
                assert isinstance(order, s.WarnOfDuplicate | s.Cancel), order


class JoinedFleet(Fleet):
    """Copies that join. A driver lives for the mean lifetime, and all the tiles in flight go with it.

    A new copy is alive for the time that a replacement takes, so `of_full_fleet` is the share of their useful time.
    """

    drivers_lost = 0

    def run(self) -> Fleet:
        self._at(0.5 / self._hazard, self._lose_driver)
        return super().run()

    def _lose_driver(self) -> None:
        self.drivers_lost += 1
        for worker in list(self._machines):
            self._tell(s.Draining(worker))
        for worker in list(self._machines):
            self.alive += self.now - self._machines.pop(worker).joined
            self._tell(s.Lost(worker))
            self._at(self.now + TAKEOVER_SECONDS, self._join)
        self._at(self.now + 1 / self._hazard, self._lose_driver)

    def _preempt(self, worker: int) -> None:
        if worker in self._machines:
            super()._preempt(worker)
