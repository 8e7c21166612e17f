"""The scheduler, fed events by hand and by a seeded simulation."""

import random
from collections import Counter

import pytest
from support.fleet import WINDOW, Fleet

from tilewright.cluster.engine import scheduler as s
from tilewright.tasks.worker.messages import Fault

BOOM = Fault("boom")


class World:
    """Obeys a scheduler with make-believe workers, checking every instruction."""

    def __init__(self, total, timeout=None):
        self.scheduler, self.now = s.Scheduler(total, timeout), 0.0
        self.held, self.windows, self.draining, self.cancelled = {}, {}, set(), set()
        self.complete, self.aside, self.finished, self.assigned = [], {}, set(), Counter()
        self.warned = set()

    def send(self, event):
        for order in self.scheduler.handle(event, self.now):
            match order:
                case s.Assign(worker, unit):
                    assert unit not in (*self.complete, *self.aside, *self.held[worker])
                    assert worker not in self.draining
                    rivals = {other for other, units in self.held.items() if unit in units}
                    assert all({(worker, unit, other), (other, unit, worker)} <= self.warned for other in rivals)
                    self.held[worker].append(unit)
                    self.assigned[unit] += 1
                    assert len(self.held[worker]) <= self.windows[worker]
                case s.Warn(worker, unit, rival):
                    self.warned.add((worker, unit, rival))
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
def test_every_unit_ends_once_and_only_the_guilty_are_set_aside(seed):
    chance = random.Random(seed)
    total = chance.randrange(1, 120)
    world = World(total, timeout=1000)
    guilty = {chance.randrange(total): kind for kind in ("raises", "crashes", "hangs") if chance.random() < 0.5}
    for _ in range(20_000):
        if world.scheduler.finished:
            break
        worker, roll = chance.choice([*world.held, None]), chance.random()
        if worker is None:
            if len(world.held) < 5:
                world.join(chance.randint(1, 8))
            stuck = all(guilty.get(units[0]) == "hangs" for units in world.held.values() if units)
            world.tick(300 if stuck else chance.choice([0.01, 0.1, 6]))
        elif roll < 0.03 or (worker in world.draining and roll < 0.3):
            world.lose(worker)  # Preemption, which must cost no unit a retry.
        elif roll < 0.05:
            world.draining.add(worker)
            world.send(s.Draining(worker))
        elif world.held[worker]:
            unit = world.held[worker][0]
            if guilty.get(unit) == "crashes":
                world.lose(worker, BOOM)
            elif guilty.get(unit) == "raises":
                world.give_back(worker, unit, BOOM)
            elif (worker, unit) in world.cancelled and roll < 0.5:
                world.give_back(worker, unit)
            elif unit not in guilty:
                world.finish(worker)
    assert sorted(world.complete) == sorted(set(range(total)) - set(guilty))
    assert set(world.aside) == set(guilty)


def test_workers_walk_compact_runs_and_the_idle_take_from_the_busiest():
    world = World(100)
    first, second = world.join(2), world.join(2)
    assert (world.held[first], world.held[second]) == ([0, 1], [51, 52])
    for _ in range(49):
        world.finish(second)
    assert world.complete == list(range(51, 100))
    assert world.held[second] == [26, 27]


def test_a_newcomer_takes_from_the_run_that_is_longest_now():
    world = World(100)
    first, second = world.join(1), world.join(1)
    for _ in range(30):
        world.finish(first)
    assert world.held[world.join(1)] == [75]
    world.lose(second)
    assert [world.held[world.join(1)] for _ in range(3)] == [[50], [51], [88]]


@pytest.mark.parametrize("seed", range(3))
def test_a_fleet_stays_busy_while_its_machines_are_preempted(seed):
    fleet = Fleet(30_000, 50, seed=seed).run()
    assert set(fleet.completions) == {1}
    assert fleet.preempted > 10
    assert fleet.busy > 0.95
    assert fleet.assigned - 30_000 <= WINDOW * (fleet.preempted + 1)
    assert fleet.jumps < 0.03 * fleet.assigned  # Each jump costs a worker its cached halo.


def test_an_early_worker_leaves_a_share_for_those_still_starting():
    world = World(8)
    world.send(s.Tick(expected=4))
    assert world.held[world.join(16)] == [0, 1]


def test_a_stragglers_units_go_to_an_idle_worker_too():
    world = World(4)
    slow, quick = world.join(2), world.join(2)
    while world.held[quick]:
        world.finish(quick)
    world.tick(s.STRAGGLER_SECONDS - 1)
    assert not world.held[quick]
    world.tick(2)
    while world.held[quick]:
        world.finish(quick)
    assert world.scheduler.finished
    assert world.cancelled == {(slow, 0), (slow, 1)}


def test_an_error_is_retried_after_a_growing_pause():
    world, times = World(1), []
    worker = world.join(1)
    while not world.scheduler.finished:
        if world.held[worker]:
            times.append(world.now)
            world.give_back(worker, 0, BOOM)
        world.tick(0.125)
    assert times == [0, 0.25, 1.25]
    assert world.aside == {0: BOOM}


@pytest.mark.parametrize("crashes", [False, True])
def test_a_job_whose_every_tile_fails_stops_early(crashes):
    world = World(1_000_000)
    while not world.scheduler.finished:
        worker = next(iter(world.held), None) if world.held else world.join(8)
        if world.held[worker]:
            world.lose(worker, BOOM) if crashes else world.give_back(worker, world.held[worker][0], BOOM)
        world.tick()
    assert world.scheduler.gave_up
    assert world.assigned.total() <= 8 + s.PROBES
    assert len(world.aside) >= s.PROBES


def test_a_bad_corner_does_not_pass_for_a_bad_job():
    world = World(100)
    worker = world.join(8)
    while not world.scheduler.finished:
        for unit in list(world.held[worker]):
            world.give_back(worker, unit, BOOM) if unit < 30 else world.finish(worker, unit)
        world.tick()
    assert sorted(world.complete) == list(range(30, 100))
