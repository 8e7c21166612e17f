import random

import pytest

from tilewright.cluster.pools.fair_shares import PARTS, Claim, Limit, fair_shares, limit_for


def claim(wanted=100, held=0, priority=0, began=0.0, fraction=1.0):
    return Claim(priority, began, round(fraction * PARTS), wanted, held)


@pytest.mark.parametrize(
    ("claims", "gpus", "shares"),
    [
        ([claim(), claim()], 8, [4, 4]),
        ([claim(began=2), claim(began=1)], 3, [1, 2]),
        ([claim(wanted=1), claim(), claim()], 9, [1, 4, 4]),
        ([claim(), claim(priority=1)], 8, [0, 8]),
        ([claim(), claim(), claim(wanted=2, priority=1), claim(priority=-1)], 8, [3, 3, 2, 0]),
        ([claim(fraction=0.25), claim()], 4, [8, 2]),
    ],
)
def test_shares(claims, gpus, shares):
    assert list(fair_shares(dict(zip("abcd", claims, strict=False)), gpus * PARTS).values()) == shares


@pytest.mark.parametrize("seed", range(50))
def test_every_driver_finds_one_division_that_wastes_nothing(seed):
    draw = random.Random(seed)
    claims = {str(job): claim(draw.randrange(12), 0, draw.randrange(3), draw.randrange(3)) for job in range(6)}
    gpus = draw.randrange(30)
    shares = fair_shares(claims, gpus * PARTS)
    assert shares == fair_shares(dict(draw.sample(list(claims.items()), 6)), gpus * PARTS)
    assert sum(shares.values()) == min(gpus, sum(each.wanted for each in claims.values()))
    for job, own in claims.items():
        if shares[job] < own.wanted:
            assert not any(shares[other] for other in claims if claims[other].priority < own.priority)
            assert all(shares[other] <= shares[job] + 1 for other in claims if claims[other].priority == own.priority)


def test_a_job_has_a_limit_only_while_another_waits():
    room = 4 * PARTS
    assert limit_for("a", {"a": claim(held=4)}, room) is None
    assert limit_for("a", {"a": claim(held=4), "b": claim(priority=-1)}, room) is None
    assert limit_for("a", {"a": claim(held=4), "b": claim()}, room) == Limit(2, outranked=False)
    assert limit_for("a", {"a": claim(held=2), "b": claim(held=2)}, room) is None
    assert limit_for("a", {"a": claim(held=4), "b": claim(wanted=3, priority=1)}, room) == Limit(1, outranked=True)
