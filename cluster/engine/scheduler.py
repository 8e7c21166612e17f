"""Decides which worker computes which unit. A pure state machine: events and the time in, instructions out."""

import heapq
from collections import Counter, deque
from dataclasses import dataclass, field

from tilewright.tasks.worker.messages import Fault

RETRY_PAUSES = (0.2, 1.0)  # After a unit's first and second error. The third sets it aside.
CRASHES = 2  # Of a worker that had just that unit.
PROBES = 6  # Far-apart units that may fail, with no success at all, before the job is given up.
STRAGGLER_SECONDS = 5.0


@dataclass(frozen=True)
class Joined:
    worker: int
    window: int


@dataclass(frozen=True)
class Finished:
    worker: int
    unit: int


@dataclass(frozen=True)
class Returned:
    """A worker gives a unit back: it failed, or without a `fault` was cancelled."""

    worker: int
    unit: int
    fault: Fault | None = None


@dataclass(frozen=True)
class Progressed:
    """A worker has computed a tile."""

    worker: int


@dataclass(frozen=True)
class Draining:
    worker: int


@dataclass(frozen=True)
class Lost:
    """With a `fault`, one of its units may be to blame. Preemption has none."""

    worker: int
    fault: Fault | None = None


@dataclass(frozen=True)
class Tick:
    expected: int = 0  # Workers, with those still starting.


Event = Joined | Finished | Returned | Progressed | Draining | Lost | Tick


@dataclass(frozen=True)
class Assign:
    worker: int
    unit: int
    decode_on_cpu: bool = False


@dataclass(frozen=True)
class Warn:
    """Tell a worker that another has, or is about to have, its unit too."""

    worker: int
    unit: int
    rival: int


@dataclass(frozen=True)
class Cancel:
    worker: int
    unit: int


@dataclass(frozen=True)
class Evict:
    """End this worker, and answer with Lost."""

    worker: int
    fault: Fault


@dataclass(frozen=True)
class Complete:
    """Given once for each unit, unless it is set aside."""

    unit: int


@dataclass(frozen=True)
class SetAside:
    unit: int
    fault: Fault


Instruction = Assign | Warn | Cancel | Evict | Complete | SetAside


@dataclass
class _Worker:
    window: int
    progressed: float
    run: range = range(0)  # Reserved for it, so that it walks a compact region. Others may take from the end.
    flight: dict[int, float] = field(default_factory=dict)  # When each unit was assigned.
    alone: bool = False  # Its one unit is on trial.
    draining: bool = False


class Scheduler:
    """The units are the numbers below `total`, and neighbours in number are neighbours in space."""

    def __init__(self, total: int, tile_timeout: float | None = None) -> None:
        self.remaining = total
        self.gave_up = False
        self._timeout = tile_timeout
        self._workers: dict[int, _Worker] = {}
        self._expected = 0
        self._runs = deque([range(total)] if total else [])  # That no worker has reserved.
        self._richest: list[tuple[int, int]] = []  # A heap of (minus the length of its run when noted, worker).
        self._retries: list[tuple[float, int]] = []
        self._suspects: deque[int] = deque()
        self._holders: dict[int, set[int]] = {}
        self._errors: Counter[int] = Counter()
        self._crashes: Counter[int] = Counter()
        self._faults: dict[int, Fault] = {}  # The last of each unit that will be tried again.
        self._backed_up: set[int] = set()  # Once only, or a unit that hangs would never be left alone to blame.
        self._troubled = False
        self._failed_probes: set[int] = set()
        self._latency: float | None = None  # A running mean, from assignment to finish.
        self._out: list[Instruction] = []

    @property
    def finished(self) -> bool:
        return self.gave_up or not self.remaining

    def flight(self, worker: int) -> list[int]:
        return list(self._workers[worker].flight) if worker in self._workers else []

    def handle(self, event: Event, now: float) -> list[Instruction]:
        if isinstance(event, Tick):
            self._tick(event, now)
        elif isinstance(event, Joined):
            self._workers[event.worker] = _Worker(event.window, now)
            self._fill(event.worker, now)
        elif (state := self._workers.get(event.worker)) is None:
            pass
        elif isinstance(event, Lost):
            self._lose(event, now)
        elif isinstance(event, Draining):
            state.draining = True
            self._release_run(state)
        else:
            state.progressed = now
            if not isinstance(event, Progressed) and event.unit in state.flight:
                self._settle(event, now)
                self._fill(event.worker, now)
        out, self._out = self._out, []
        return out

    def _settle(self, event: Finished | Returned, now: float) -> None:
        state, unit = self._workers[event.worker], event.unit
        latency, alone = now - state.flight.pop(unit), state.alone
        state.alone = False
        if event.worker not in self._holders.get(unit, ()):
            return
        if isinstance(event, Finished):
            self._latency = latency if self._latency is None else 0.9 * self._latency + 0.1 * latency
            self._out += [Cancel(other, unit) for other in self._holders.pop(unit) - {event.worker}]
            self._close(Complete(unit))
        elif self._let_go(event.worker, unit):
            if event.fault is None:
                heapq.heappush(self._retries, (now, unit))
                return
            self._errors[unit] += 1
            if self._blame(unit, event.fault, alone=alone, final=self._errors[unit] > len(RETRY_PAUSES)):
                heapq.heappush(self._retries, (now + RETRY_PAUSES[self._errors[unit] - 1], unit))

    def _lose(self, event: Lost, now: float) -> None:
        state = self._workers.pop(event.worker)
        self._release_run(state)
        for unit in state.flight:
            if not self._let_go(event.worker, unit):
                continue
            if event.fault is None:
                heapq.heappush(self._retries, (now, unit))
            elif len(state.flight) > 1:  # Any of them may have done it, so each is tried alone.
                self._troubled = True
                self._suspects.append(unit)
            else:
                self._crashes[unit] += 1
                if self._blame(unit, event.fault, alone=True, final=self._crashes[unit] >= CRASHES):
                    self._suspects.append(unit)

    def _let_go(self, worker: int, unit: int) -> bool:
        """Whether the unit is unfinished, and now has no worker."""
        holders = self._holders.get(unit, set())
        if worker not in holders:
            return False
        holders.remove(worker)
        if not holders:
            del self._holders[unit]
        return not holders

    def _blame(self, unit: int, fault: Fault, *, alone: bool, final: bool) -> bool:
        """Returns whether to try the unit again."""
        if self.gave_up:
            return False
        self._troubled = True
        self._faults[unit] = fault
        if alone and self._latency is None:
            self._failed_probes.add(unit)
            self.gave_up = len(self._failed_probes) >= PROBES
        if self.gave_up:
            for hopeless, its_fault in list(self._faults.items()):
                self._close(SetAside(hopeless, its_fault))
        elif final:
            self._close(SetAside(unit, fault))
        return not (self.gave_up or final)

    def _close(self, instruction: Complete | SetAside) -> None:
        self.remaining -= 1
        self._faults.pop(instruction.unit, None)
        self._out.append(instruction)

    def _release_run(self, state: _Worker) -> None:
        if state.run:
            self._runs.append(state.run)
        state.run = range(0)

    def _tick(self, event: Tick, now: float) -> None:
        self._expected = event.expected
        idle = []
        for worker, state in self._workers.items():
            if state.flight and self._timeout and now - state.progressed > self._timeout:
                fault = Fault(f"The worker finished no tile in {self._timeout:g} s, the limit set by --tile-timeout.")
                self._out.append(Evict(worker, fault))
            elif not state.flight and not state.draining:
                idle.append(worker)
        while idle:
            self._fill(idle[-1], now)
            if not self._workers[idle[-1]].flight:  # Nothing waits, for the others either.
                self._back_up_stragglers(idle, now)
                return
            idle.pop()

    def _back_up_stragglers(self, idle: list[int], now: float) -> None:
        if self._latency is None or self.finished:
            return
        cutoff = now - max(STRAGGLER_SECONDS, 3 * self._latency)
        overdue = [
            unit
            for worker, state in self._workers.items()
            for unit, since in state.flight.items()
            if since < cutoff
            and not state.alone
            and unit not in self._backed_up
            and self._holders.get(unit) == {worker}
        ]
        for i, unit in enumerate(reversed(overdue)):
            state = self._workers[worker := idle[i % len(idle)]]
            if len(state.flight) < state.window:
                self._backed_up.add(unit)
                (straggler,) = self._holders[unit]
                self._out += [Warn(straggler, unit, worker), Warn(worker, unit, straggler)]
                self._assign(worker, unit, now)

    def _fill(self, worker: int, now: float) -> None:
        state = self._workers[worker]
        if state.draining or state.alone or self.finished:
            return
        probing = self._troubled and self._latency is None
        if not state.flight:
            # While nothing has worked, look elsewhere: the trouble may be one corner's, or every tile's.
            unit = self._probe() if probing else None
            if unit is not None or self._suspects:
                self._assign(worker, self._suspects.popleft() if unit is None else unit, now, alone=True)
                return
        elif probing:
            return
        # Near the end no worker may hoard what others could be computing.
        share = -(-self.remaining // max(len(self._workers), self._expected))
        while len(state.flight) < min(state.window, share) and (unit := self._next(worker, now)) is not None:
            self._assign(worker, unit, now)

    def _assign(self, worker: int, unit: int, now: float, *, alone: bool = False) -> None:
        state = self._workers[worker]
        if not state.flight:
            state.progressed = now
        state.flight[unit], state.alone = now, alone
        self._holders.setdefault(unit, set()).add(worker)
        self._out.append(Assign(worker, unit, decode_on_cpu=alone))

    def _next(self, worker: int, now: float) -> int | None:
        if self._retries and self._retries[0][0] <= now:
            return heapq.heappop(self._retries)[1]
        state = self._workers[worker]
        if not state.run:
            state.run = self._runs.popleft() if self._runs else self._steal()
            if not state.run:
                return None
            heapq.heappush(self._richest, (-len(state.run), worker))
        unit, state.run = state.run[0], state.run[1:]
        return unit

    def _steal(self) -> range:
        """Half of the longest run. Runs only shrink, so the first entry that is up to date is the longest."""
        while self._richest:
            noted, worker = self._richest[0]
            state = self._workers.get(worker)
            if state is None or not state.run:
                heapq.heappop(self._richest)
            elif len(state.run) != -noted:
                heapq.heapreplace(self._richest, (-len(state.run), worker))
            else:
                half = len(state.run) // 2
                state.run, taken = state.run[:half], state.run[half:]
                return taken
        return range(0)

    def _probe(self) -> int | None:
        for state in self._workers.values():
            self._release_run(state)
        if not self._runs:
            return None
        longest = max(self._runs, key=len)
        self._runs.remove(longest)
        middle = len(longest) // 2
        self._runs.extend(part for part in (longest[:middle], longest[middle + 1 :]) if part)
        return longest[middle]
