"""The scheduler, fed events by hand and by a seeded simulation."""

import random
from collections import Counter

import pytest
from support.fleet import WINDOW, Fleet

from tilewright.cluster.engine import scheduler as s
from tilewright.tasks.worker.messages import Fault

BOOM = Fault("boom")


class Harness:
    """Obeys a scheduler with make-believe workers, checking every instruction."""

    def __init__(self, total, timeout=None):
        self.scheduler, self.now = s.Scheduler(total, timeout), 0.0
        self.held, self.windows, self.draining, self.cancelled = {}, {}, set(), set()
        self.complete, self.aside, self.finished, self.assigned = [], {}, set(), Counter()
        self.warned = set()

    def send(self, event):
        for instruction in self.scheduler.handle(event, self.now):
            match instruction:
                case s.Assign(worker, unit):
                    assert unit not in (*self.complete, *self.aside, *self.held[worker])
                    assert worker not in self.draining
                    holders = {other for other, units in self.held.items() if unit in units}
                    assert all({(worker, unit, other), (other, unit, worker)} <= self.warned for other in holders)
                    self.held[worker].append(unit)
                    self.assigned[unit] += 1
                    assert len(self.held[worker]) <= self.windows[worker]
                case s.WarnOfDuplicate(worker, unit, other):
                    self.warned.add((worker, unit, other))
                case s.Cancel(worker, unit):
                    assert unit in self.held[worker]
                    self.cancelled.add((worker, unit))
                case s.Evict(worker, fault):
                    self.lose(worker, fault)
                case s.Complete(unit):
                    assert unit in self.finished
                    self.complete.append(unit)
                case s.SetAside(unit, fault):
                    assert unit not in self.aside
                    self.aside[unit] = fault

    def join(self, window):
        self.windows[worker := len(self.windows)], self.held[worker] = window, []
        self.send(s.Joined(worker, window))
        return worker

    def finish(self, worker, unit=None):
        self.held[worker].remove(unit := self.held[worker][0] if unit is None else unit)
        self.finished.add(unit)
        self.send(s.Finished(worker, unit))

    def give_back(self, worker, unit, fault=None):
        self.held[worker].remove(unit)
        self.send(s.Returned(worker, unit, fault))

    def lose(self, worker, fault=None):
        del self.held[worker]
        self.send(s.Lost(worker, fault))

    def tick(self, seconds=0.1):
        self.now += seconds
        self.send(s.Tick())


@pytest.mark.parametrize("seed", range(150))
def test_every_unit_ends_once_and_only_the_faulty_are_set_aside(seed):
    chance = random.Random(seed)
    total = chance.randrange(1, 120)
    harness = Harness(total, timeout=1000)
    faulty = {chance.randrange(total): kind for kind in ("raises", "crashes", "hangs") if chance.random() < 0.5}
    for _ in range(20_000):
        if harness.scheduler.finished:
            break
        worker, roll = chance.choice([*harness.held, None]), chance.random()
        if worker is None:
            if len(harness.held) < 5:
                harness.join(chance.randint(1, 8))
            stuck = all(faulty.get(units[0]) == "hangs" for units in harness.held.values() if units)
            harness.tick(300 if stuck else chance.choice([0.01, 0.1, 6]))
        elif roll < 0.03 or (worker in harness.draining and roll < 0.3):
            harness.lose(worker)  # Preemption, which must cost no unit a retry.
        elif roll < 0.05:
            harness.draining.add(worker)
            harness.send(s.Draining(worker))
        elif harness.held[worker]:
            unit = harness.held[worker][0]
            if faulty.get(unit) == "crashes":
                harness.lose(worker, BOOM)
            elif faulty.get(unit) == "raises":
                harness.give_back(worker, unit, BOOM)
            elif (worker, unit) in harness.cancelled and roll < 0.5:
                harness.give_back(worker, unit)
            elif unit not in faulty:
                harness.finish(worker)
    assert sorted(harness.complete) == sorted(set(range(total)) - set(faulty))
    assert set(harness.aside) == set(faulty)


def test_workers_walk_compact_runs_and_the_idle_take_from_the_busiest():
    harness = Harness(100)
    first, second = harness.join(2), harness.join(2)
    assert (harness.held[first], harness.held[second]) == ([0, 1], [51, 52])
    for _ in range(49):
        harness.finish(second)
    assert harness.complete == list(range(51, 100))
    assert harness.held[second] == [26, 27]


def test_a_newcomer_takes_from_the_run_that_is_longest_now():
    harness = Harness(100)
    first, second = harness.join(1), harness.join(1)
    for _ in range(30):
        harness.finish(first)
    assert harness.held[harness.join(1)] == [75]
    harness.lose(second)
    assert [harness.held[harness.join(1)] for _ in range(3)] == [[50], [51], [88]]


@pytest.mark.parametrize("seed", range(3))
def test_a_fleet_stays_busy_while_its_machines_are_preempted(seed):
    fleet = Fleet(30_000, 50, seed=seed).run()
    assert set(fleet.completions) == {1}
    assert fleet.preempted > 10
    assert fleet.busy > 0.95
    assert fleet.assigned - 30_000 <= WINDOW * (fleet.preempted + 1)
    assert fleet.jumps < 0.03 * fleet.assigned  # Each jump costs a worker its cached halo.


def test_an_early_worker_leaves_a_share_for_those_still_starting():
    harness = Harness(8)
    harness.send(s.Tick(expected=4))
    assert harness.held[harness.join(16)] == [0, 1]


def test_a_stragglers_units_go_to_an_idle_worker_too():
    harness = Harness(4)
    slow, quick = harness.join(2), harness.join(2)
    while harness.held[quick]:
        harness.finish(quick)
    harness.tick(s.STRAGGLER_SECONDS - 1)
    assert not harness.held[quick]
    harness.tick(2)
    while harness.held[quick]:
        harness.finish(quick)
    assert harness.scheduler.finished
    assert harness.cancelled == {(slow, 0), (slow, 1)}


def test_an_error_is_retried_after_a_growing_pause():
    harness, times = Harness(1), []
    worker = harness.join(1)
    while not harness.scheduler.finished:
        if harness.held[worker]:
            times.append(harness.now)
            harness.give_back(worker, 0, BOOM)
        harness.tick(0.125)
    assert times == [0, 0.25, 1.25]
    assert harness.aside == {0: BOOM}


@pytest.mark.parametrize("crashes", [False, True])
def test_a_job_whose_every_tile_fails_stops_early(crashes):
    harness = Harness(1_000_000)
    while not harness.scheduler.finished:
        worker = next(iter(harness.held), None) if harness.held else harness.join(8)
        if harness.held[worker]:
            harness.lose(worker, BOOM) if crashes else harness.give_back(worker, harness.held[worker][0], BOOM)
        harness.tick()
    assert harness.scheduler.gave_up
    assert harness.assigned.total() <= 8 + s.MAX_FAILED_PROBES
    assert len(harness.aside) >= s.MAX_FAILED_PROBES


def test_a_bad_corner_does_not_pass_for_a_bad_job():
    harness = Harness(100)
    worker = harness.join(8)
    while not harness.scheduler.finished:
        for unit in list(harness.held[worker]):
            harness.give_back(worker, unit, BOOM) if unit < 30 else harness.finish(worker, unit)
        harness.tick()
    assert sorted(harness.complete) == list(range(30, 100))
