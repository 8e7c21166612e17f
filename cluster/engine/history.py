"""Throughput over all the runs of a job, kept small in the lease's notes for `tilewright report`."""

import math
import time
from dataclasses import replace

from tilewright.cluster.engine.run_stats import RunStats
from tilewright.storage.checkpoint.lease import Holder, Lease
from tilewright.storage.checkpoint.run_status import RunStart, ThroughputHistory
from tilewright.tasks.chunkio.meter import SECTIONS

_POINTS, _RUNS = 128, 32
_SAMPLE_SECONDS = 0.2


def history_of(holder: Holder | None, job_id: str) -> ThroughputHistory | None:
    """None if the job has computed nothing. A lease outlives `--overwrite`, so its history may be another job's."""
    found = holder.status.history if holder else None
    return found if isinstance(found, dict) and found.get("job_id") == job_id else None


class History:
    """Its clock runs while a worker is ready, so a job's runs lie end to end."""

    def __init__(self, lease: Lease, job_id: str, stats: RunStats) -> None:
        self._lease, self._job_id, self._stats = lease, job_id, stats
        earlier = history_of(lease.previous, job_id)
        self._points: list[list[float]] = list(earlier["points"]) if earlier else [[0, 0]]
        self._origin = self._points[-1]
        self._runs = [*(earlier["runs"] if earlier else []), RunStart(at=self._origin[0], began=round(time.time()))][
            -_RUNS:
        ]
        self._sampled = 0.0

    def sample(self, *, last: bool = False) -> None:
        """Cheap to call often. A run that computes nothing leaves the history as it was."""
        stats = self._stats
        if not stats.processed or not (last or stats.working - self._sampled >= _SAMPLE_SECONDS):
            return
        self._sampled = stats.working
        now = [round(self._origin[0] + max(stats.working, 1e-3), 3), self._origin[1] + round(stats.processed)]
        points = [*self._points, now]
        if len(points) > _POINTS:
            points = _thinned(points)
        # Only a moment at which work arrived is kept, or slow tiles would show as bursts between stalls.
        self._points = points if now[1] > self._points[-1][1] else points[:-1]
        busy = {phase: round(float(stats.totals[phase]), 4) for section in SECTIONS for phase in section}
        history = ThroughputHistory(job_id=self._job_id, points=points, runs=self._runs, busy=busy)
        self._lease.status = replace(self._lease.status, history=history)


def _thinned(points: list[list[float]]) -> list[list[float]]:
    """Half as many or fewer, evenly spread in time. They are running totals, so no work is lost."""
    # A power of two, so that each thinning keeps some of the same points as the last, and opens no hole.
    gap = 2 ** math.ceil(math.log2(points[-1][0] / (_POINTS // 2)))
    return [points[0], *{point[0] // gap: point for point in points[1:]}.values()]
