"""Decides which worker computes which unit. A pure state machine: events and the time in, instructions out.

A unit is the least work that a worker is given: a box of whole stored objects, which is one tile, or one shard that
holds several. Here units are numbered from 0 among those that are not done.

- Each worker reserves a run of consecutive units, and an idle one steals half of the longest run.
- A unit that fails is retried, and then set aside. After a crash, each unit that the worker had is tried in isolation.
- A worker whose units keep failing leaves the retries to others, and rests, since its node may be what is wrong.
- While nothing has succeeded, a failure makes it probe far-apart units, and it gives up if those fail too.
- When nothing else waits, an idle worker duplicates a straggler's units, and the first copy to finish counts.
"""

import heapq
import math
from collections import Counter, deque
from dataclasses import dataclass, field

from tilewright.tasks.worker.messages import Fault

RETRY_PAUSES = (0.2, 1.0)  # Seconds after a unit's first and second error. The third sets it aside.
MAX_CRASHES = 2  # A unit is set aside once so many workers have crashed with just that unit.
MAX_FAILED_PROBES = 6  # Far-apart units that may fail, with no success at all, before the job is given up.
MAX_FAILURES_IN_A_ROW = 3  # After so many, a worker is not trusted until it has a success.
REST_SECONDS = 5.0  # After each further failure, such a worker gets no unit for so long, if another is trusted.
STRAGGLER_SECONDS = 5.0  # A unit is not duplicated before it has taken so long, and three times the mean.


@dataclass(frozen=True)
class Joined:
    """A worker is ready for units."""

    worker: int
    window: int  # How many units it takes at once.


@dataclass(frozen=True)
class Finished:
    """A worker has stored and recorded a unit."""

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
    """A worker is about to leave. It may still finish its units, but gets no more."""

    worker: int


@dataclass(frozen=True)
class Lost:
    """A worker is gone. With a `fault`, one of its units may be to blame. Preemption has none."""

    worker: int
    fault: Fault | None = None


@dataclass(frozen=True)
class Tick:
    """Time has passed, so timeouts, retries and stragglers are looked at."""

    expected: int = 0  # The number of workers, with those still starting.


Event = Joined | Finished | Returned | Progressed | Draining | Lost | Tick


@dataclass(frozen=True)
class Assign:
    """Send a unit to a worker."""

    worker: int
    unit: int
    decode_on_cpu: bool = False  # For a unit in isolation, in case the GPU's decoder is what fails.


@dataclass(frozen=True)
class WarnOfDuplicate:
    """Tell a worker that another has, or is about to have, its unit too."""

    worker: int
    unit: int
    other_worker: int


@dataclass(frozen=True)
class Cancel:
    """Tell a worker to drop a unit, which another has finished."""

    worker: int
    unit: int


@dataclass(frozen=True)
class Evict:
    """End this worker, and answer with Lost."""

    worker: int
    fault: Fault


@dataclass(frozen=True)
class Complete:
    """Count a unit as done. It is given once for each unit, unless that is set aside."""

    unit: int


@dataclass(frozen=True)
class SetAside:
    """Count a unit as failed. It is not tried again."""

    unit: int
    fault: Fault


Instruction = Assign | WarnOfDuplicate | Cancel | Evict | Complete | SetAside


@dataclass
class _WorkerState:
    """What the scheduler knows of one worker."""

    window: int
    last_progress: float  # When it last reported anything, or went from idle to busy.
    run: range = range(0)  # Reserved for it, so that it walks a compact region. Others may take from the end.
    in_flight: dict[int, float] = field(default_factory=dict)  # Its units, and when each was assigned.
    isolated: bool = False  # It has one unit and gets no other, so that a crash can be blamed on that.
    draining: bool = False
    failures_in_a_row: int = 0


class Scheduler:
    """Assigns units to workers.

    The units are the numbers below `total`, and neighbours in number are neighbours in space.
    """

    def __init__(self, total: int, tile_timeout: float | None = None) -> None:
        self.remaining = total  # Units that are neither complete nor set aside.
        self.gave_up = False  # Every probe has failed, so the other units are not tried.
        self._tile_timeout = tile_timeout
        self._workers: dict[int, _WorkerState] = {}
        self._trusted: set[int] = set()  # The workers that take new units, and whose last ones have not all failed.
        self._expected_workers = 0
        self._instructions: list[Instruction] = []  # The answer to the event being handled.

        # Units that wait for a worker.
        self._free_runs = deque([range(total)] if total else [])  # The runs that no worker has reserved.
        self._longest_runs: list[tuple[int, int]] = []  # A heap of (minus the length of its run when pushed, worker).
        self._retries: list[tuple[float, int]] = []  # A heap of (when it is due, unit).
        self._crash_suspects: deque[int] = deque()  # Each is to be tried in isolation.

        # Units under way.
        self._holders: dict[int, set[int]] = {}  # The workers that have each unfinished unit.
        self._duplicated: set[int] = set()  # Once only, or a unit that hangs would never be left alone to blame.
        self._mean_latency: float | None = None  # A running mean, from assignment to finish. None until a success.

        # Failures.
        self._has_failures = False
        self._errors: Counter[int] = Counter()  # How often each unit has raised.
        self._crashes: Counter[int] = Counter()  # How often a worker has crashed with each unit alone.
        self._last_faults: dict[int, Fault] = {}  # The last fault of each unit that will be tried again.
        self._failed_probes: set[int] = set()

    @property
    def finished(self) -> bool:
        """Whether nothing more will be assigned."""
        return self.gave_up or not self.remaining

    def in_flight(self, worker: int) -> list[int]:
        """The units that a worker has been given, and has neither finished nor returned."""
        return list(self._workers[worker].in_flight) if worker in self._workers else []

    def handle(self, event: Event, now: float) -> list[Instruction]:
        """Takes in one event, and returns what to do about it. Events about unknown workers are ignored."""
        if isinstance(event, Tick):
            self._tick(event, now)
        elif isinstance(event, Joined):
            self._workers[event.worker] = _WorkerState(event.window, now)
            self._trusted.add(event.worker)
            self._fill_window(event.worker, now)
        elif event.worker in self._workers:
            self._handle_worker_event(event, now)
        instructions = self._instructions
        self._instructions = []
        return instructions

    def _handle_worker_event(self, event: Finished | Returned | Progressed | Draining | Lost, now: float) -> None:
        state = self._workers[event.worker]
        if isinstance(event, Lost):
            self._lose_worker(event, now)
        elif isinstance(event, Draining):
            state.draining = True
            self._trusted.discard(event.worker)
            self._release_run(state)
        else:
            state.last_progress = now
            if not isinstance(event, Progressed) and event.unit in state.in_flight:
                self._end_assignment(event, now)
                self._fill_window(event.worker, now)

    def _end_assignment(self, event: Finished | Returned, now: float) -> None:
        """Takes a unit from a worker, and completes it, queues it again or sets it aside."""
        state = self._workers[event.worker]
        unit = event.unit
        latency = now - state.in_flight.pop(unit)
        isolated = state.isolated
        state.isolated = False
        self._update_trust(event)
        if event.worker not in self._holders.get(unit, ()):  # Another worker's copy finished first.
            return
        if isinstance(event, Finished):
            self._mean_latency = latency if self._mean_latency is None else 0.9 * self._mean_latency + 0.1 * latency
            self._instructions += [Cancel(other, unit) for other in self._holders.pop(unit) - {event.worker}]
            self._close_unit(Complete(unit))
        elif self._drop_holder(event.worker, unit):
            if event.fault is None:
                heapq.heappush(self._retries, (now, unit))
                return
            self._errors[unit] += 1
            final = self._errors[unit] > len(RETRY_PAUSES)
            if self._record_failure(unit, event.fault, isolated=isolated, final=final):
                heapq.heappush(self._retries, (now + RETRY_PAUSES[self._errors[unit] - 1], unit))

    def _update_trust(self, event: Finished | Returned) -> None:
        state = self._workers[event.worker]
        if isinstance(event, Finished):
            state.failures_in_a_row = 0
        elif event.fault:
            state.failures_in_a_row += 1
        if state.draining or state.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            self._trusted.discard(event.worker)
        else:
            self._trusted.add(event.worker)

    def _is_suspect(self, worker: int) -> bool:
        """Whether a worker's units keep failing, while another's do not."""
        return bool(self._trusted) and worker not in self._trusted

    def _lose_worker(self, event: Lost, now: float) -> None:
        """Forgets a worker, and queues its units again unless they are to be set aside."""
        state = self._workers.pop(event.worker)
        self._trusted.discard(event.worker)
        self._release_run(state)
        for unit in state.in_flight:
            if not self._drop_holder(event.worker, unit):
                continue
            if event.fault is None:
                heapq.heappush(self._retries, (now, unit))
            elif len(state.in_flight) > 1:  # Any of them may have done it, so each is tried alone.
                self._has_failures = True
                self._crash_suspects.append(unit)
            else:
                self._crashes[unit] += 1
                if self._record_failure(unit, event.fault, isolated=True, final=self._crashes[unit] >= MAX_CRASHES):
                    self._crash_suspects.append(unit)

    def _drop_holder(self, worker: int, unit: int) -> bool:
        """Removes a worker from a unit's holders. Returns whether the unit is unfinished, and now has no worker."""
        holders = self._holders.get(unit, set())
        if worker not in holders:
            return False
        holders.remove(worker)
        if not holders:
            del self._holders[unit]
        return not holders

    def _record_failure(self, unit: int, fault: Fault, *, isolated: bool, final: bool) -> bool:
        """Counts a failure, which may set the unit aside or give up the job. Returns whether to try the unit again."""
        if self.gave_up:
            return False
        self._has_failures = True
        self._last_faults[unit] = fault
        if isolated and self._mean_latency is None:
            self._failed_probes.add(unit)
            self.gave_up = len(self._failed_probes) >= MAX_FAILED_PROBES
        if self.gave_up:
            for failed_unit, its_fault in list(self._last_faults.items()):
                self._close_unit(SetAside(failed_unit, its_fault))
        elif final:
            self._close_unit(SetAside(unit, fault))
        return not (self.gave_up or final)

    def _close_unit(self, instruction: Complete | SetAside) -> None:
        """Ends a unit for good."""
        self.remaining -= 1
        self._last_faults.pop(instruction.unit, None)
        self._instructions.append(instruction)

    def _release_run(self, state: _WorkerState) -> None:
        """Frees the run that a worker has reserved."""
        if state.run:
            self._free_runs.append(state.run)
        state.run = range(0)

    def _tick(self, event: Tick, now: float) -> None:
        """Evicts the workers that have timed out, and finds work for the idle ones."""
        self._expected_workers = event.expected
        idle = []
        for worker, state in self._workers.items():
            if state.in_flight and self._tile_timeout and now - state.last_progress > self._tile_timeout:
                fault = Fault(
                    f"The worker finished no tile in {self._tile_timeout:g} s, the limit set by --tile-timeout."
                )
                self._instructions.append(Evict(worker, fault))
            elif not state.in_flight and not state.draining:
                if self._is_suspect(worker):
                    self._fill_window(worker, now)
                else:
                    idle.append(worker)
        while idle:
            self._fill_window(idle[-1], now)
            if not self._workers[idle[-1]].in_flight:  # Nothing waits, for the others either.
                self._duplicate_stragglers(idle, now)
                return
            idle.pop()

    def _duplicate_stragglers(self, idle: list[int], now: float) -> None:
        """Gives idle workers copies of the overdue units. Each worker's last ones go first."""
        if self._mean_latency is None or self.finished:
            return
        cutoff = now - max(STRAGGLER_SECONDS, 3 * self._mean_latency)
        overdue = [
            unit
            for worker, state in self._workers.items()
            for unit, since in state.in_flight.items()
            if since < cutoff
            and not state.isolated
            and unit not in self._duplicated
            and self._holders.get(unit) == {worker}
        ]
        for i, unit in enumerate(reversed(overdue)):
            worker = idle[i % len(idle)]
            state = self._workers[worker]
            if len(state.in_flight) < state.window:
                self._duplicated.add(unit)
                (straggler,) = self._holders[unit]
                self._instructions += [
                    WarnOfDuplicate(straggler, unit, worker),
                    WarnOfDuplicate(worker, unit, straggler),
                ]
                self._assign(worker, unit, now)

    def _fill_window(self, worker: int, now: float) -> None:
        """Assigns a worker as many units as it may have, or else one in isolation."""
        state = self._workers[worker]
        if state.draining or state.isolated or self.finished:
            return
        if self._is_suspect(worker) and now - state.last_progress < REST_SECONDS:
            return
        probing = self._has_failures and self._mean_latency is None
        if not state.in_flight:
            # While nothing has worked, look elsewhere: the trouble may be one corner's, or every tile's.
            unit = self._take_probe() if probing else None
            if unit is None and self._crash_suspects and not self._is_suspect(worker):
                unit = self._crash_suspects.popleft()
            if unit is not None:
                self._assign(worker, unit, now, isolated=True)
                return
        elif probing:
            return
        # Near the end no worker may hoard what others could be computing.
        fair_share = math.ceil(self.remaining / max(len(self._workers), self._expected_workers))
        while len(state.in_flight) < min(state.window, fair_share):
            unit = self._next_unit(worker, now)
            if unit is None:
                return
            self._assign(worker, unit, now)

    def _assign(self, worker: int, unit: int, now: float, *, isolated: bool = False) -> None:
        state = self._workers[worker]
        if not state.in_flight:
            state.last_progress = now
        state.in_flight[unit] = now
        state.isolated = isolated
        self._holders.setdefault(unit, set()).add(worker)
        self._instructions.append(Assign(worker, unit, decode_on_cpu=isolated))

    def _next_unit(self, worker: int, now: float) -> int | None:
        """Takes a retry that is due, or else the next unit of the worker's run, which is renewed if it is used up."""
        if self._retries and self._retries[0][0] <= now and not self._is_suspect(worker):
            return heapq.heappop(self._retries)[1]
        state = self._workers[worker]
        if not state.run:
            state.run = self._free_runs.popleft() if self._free_runs else self._steal()
            if not state.run:
                return None
            heapq.heappush(self._longest_runs, (-len(state.run), worker))
        unit = state.run[0]
        state.run = state.run[1:]
        return unit

    def _steal(self) -> range:
        """Takes half of the longest run. Runs only shrink, so the first entry that is up to date is the longest."""
        while self._longest_runs:
            negated_length, worker = self._longest_runs[0]
            state = self._workers.get(worker)
            if state is None or not state.run:
                heapq.heappop(self._longest_runs)
            elif len(state.run) != -negated_length:
                heapq.heapreplace(self._longest_runs, (-len(state.run), worker))
            else:
                half = len(state.run) // 2
                stolen = state.run[half:]
                state.run = state.run[:half]
                return stolen
        return range(0)

    def _take_probe(self) -> int | None:
        """Frees every run, and takes the middle unit of the longest: the one farthest from those already tried."""
        for state in self._workers.values():
            self._release_run(state)
        if not self._free_runs:
            return None
        longest = max(self._free_runs, key=len)
        self._free_runs.remove(longest)
        middle = len(longest) // 2
        self._free_runs.extend(part for part in (longest[:middle], longest[middle + 1 :]) if part)
        return longest[middle]
