"""A worker that fails every tile, as on a node whose mount has gone stale, does not fail the job."""

import heapq
import itertools

import pytest

from tilewright.cluster.engine import scheduler as s
from tilewright.tasks.worker.messages import Fault


def set_aside(units, healthy, sick, bad_units=()):
    """Runs a job whose tiles take a second, or fail at once. Returns the units that were set aside."""
    scheduler, agenda, order, failed = s.Scheduler(units), [], itertools.count(), set()
    free_at = dict.fromkeys(range(healthy + sick), 0.0)

    def at(time, event):
        heapq.heappush(agenda, (time, next(order), event))

    for worker in free_at:
        at(0.0, s.Joined(worker, 8))
    at(0.0, s.Tick(len(free_at)))
    while not scheduler.finished:
        now, _, event = heapq.heappop(agenda)
        assert now < 10 * units
        if isinstance(event, s.Tick):
            at(now + 0.1, event)
        for each in scheduler.handle(event, now):
            if isinstance(each, s.SetAside):
                failed.add(each.unit)
            elif isinstance(each, s.Assign):
                fails = each.worker < sick or each.unit in bad_units
                free_at[each.worker] = max(free_at[each.worker], now) + (0.01 if fails else 1)
                ending = (
                    s.Returned(each.worker, each.unit, Fault("no")) if fails else s.Finished(each.worker, each.unit)
                )
                at(free_at[each.worker], ending)
    return failed


@pytest.mark.parametrize(("healthy", "sick"), [(8, 1), (1, 1), (2, 4), (1, 8)])
def test_the_others_compute_its_tiles(healthy, sick):
    assert set_aside(200, healthy, sick) == set()


@pytest.mark.parametrize("healthy", [1, 2, 8])
def test_a_region_that_fails_everywhere_is_set_aside_and_the_rest_finishes(healthy):
    assert set_aside(200, healthy, 0, bad_units=range(100, 150)) == set(range(100, 150))
