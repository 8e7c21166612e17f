"""Divides a cluster's GPUs, or its CPUs, among jobs. Each driver works out the same division from the same claims."""

import heapq
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

PARTS = 10_000  # Ray counts a GPU or a CPU in so many parts.


@dataclass(frozen=True)
class Claim:
    """What one job has of a cluster, and what it could use."""

    priority: int
    began: float  # Unix time. It only breaks ties, so clocks need not agree.
    parts: int  # What each of its workers takes.
    wanted: int  # The workers that it could use.
    held: int  # The workers that it has.


def fair_shares(claims: Mapping[str, Claim], room: int) -> dict[str, int]:
    """How many workers each job may have, if there are `room` parts for all of them.

    A higher priority gets all that it wants first. Among equals, the next worker goes to the job that has the fewest
    parts, and of two such to the older.
    """
    shares = dict.fromkeys(claims, 0)
    by_priority = sorted(claims, key=lambda job: -claims[job].priority)
    for _, equals in itertools.groupby(by_priority, key=lambda job: claims[job].priority):
        queue = sorted((0, claims[job].began, job) for job in equals)
        while queue:
            parts, began, job = heapq.heappop(queue)
            claim = claims[job]
            if shares[job] < claim.wanted and claim.parts <= room:
                shares[job] += 1
                room -= claim.parts
                heapq.heappush(queue, (parts + claim.parts, began, job))
    return shares


@dataclass(frozen=True)
class Limit:
    """The most workers that a job may have, while another waits for its share."""

    workers: int
    outranked: bool  # Whether a job that waits has a higher priority.


def limit_for(job: str, claims: Mapping[str, Claim], room: int) -> Limit | None:
    """A job's limit. It has none while every other job has its share, so that it can ask an autoscaler for more."""
    shares = fair_shares(claims, room)
    waiting = [claim for other, claim in claims.items() if other != job and claim.held < shares[other]]
    if not waiting:
        return None
    return Limit(shares[job], outranked=any(claim.priority > claims[job].priority for claim in waiting))
