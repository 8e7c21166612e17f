"""Throughput over all the runs of a job, kept small in the lease file for `tilewright report`."""

import math
import time
from dataclasses import replace

from tilewright.cluster.engine.run_stats import RunStats
from tilewright.storage.checkpoint.lease import Holder, Lease
from tilewright.storage.checkpoint.run_status import RunStart, ThroughputHistory
from tilewright.tasks.chunkio.meter import SECTIONS

_MAX_POINTS = 128
_MAX_RUNS = 32
_SAMPLE_SECONDS = 0.2


def history_of(holder: Holder | None, job_id: str) -> ThroughputHistory | None:
    """The job's history in a lease file, or None if the job has computed nothing.

    A lease outlives `--overwrite`, so its history may be another job's.
    """
    history = holder.status.history if holder else None
    return history if isinstance(history, dict) and history.get("job_id") == job_id else None


class ThroughputRecorder:
    """Extends a job's history with this run's work. Its clock runs while a worker is ready, so runs lie end to end."""

    def __init__(self, lease: Lease, job_id: str, stats: RunStats) -> None:
        self._lease = lease
        self._job_id = job_id
        self._stats = stats
        earlier = history_of(lease.previous, job_id)
        # Each point is a time in seconds, and the source bytes processed by then.
        self._points: list[list[float]] = list(earlier["points"]) if earlier else [[0, 0]]
        self._start_seconds, self._start_bytes = self._points[-1]
        earlier_runs = earlier["runs"] if earlier else []
        this_run = RunStart(at=self._start_seconds, began=round(time.time()))
        self._runs = [*earlier_runs, this_run][-_MAX_RUNS:]
        self._sampled_at = 0.0

    def sample(self, *, last: bool = False) -> None:
        """Adds a point if one is due, or is the run's `last`. It is cheap to call often.

        A run that computes nothing leaves the history as it was.
        """
        stats = self._stats
        is_due = last or stats.working_seconds - self._sampled_at >= _SAMPLE_SECONDS
        if not stats.processed_bytes or not is_due:
            return
        self._sampled_at = stats.working_seconds
        seconds = round(self._start_seconds + max(stats.working_seconds, 1e-3), 3)
        total_bytes = self._start_bytes + round(stats.processed_bytes)
        points = [*self._points, [seconds, total_bytes]]
        if len(points) > _MAX_POINTS:
            points = _thinned(points)
        # Only a moment at which work arrived is kept, or slow tiles would show as bursts between stalls.
        work_arrived = total_bytes > self._points[-1][1]
        self._points = points if work_arrived else points[:-1]
        busy = {phase: round(float(stats.totals[phase]), 4) for section in SECTIONS for phase in section}
        history = ThroughputHistory(job_id=self._job_id, points=points, runs=self._runs, busy=busy)
        self._lease.status = replace(self._lease.status, history=history)


def _thinned(points: list[list[float]]) -> list[list[float]]:
    """Half as many points or fewer, evenly spread in time. They are running totals, so no work is lost."""
    # A power of two, so that each thinning keeps some of the same points as the last, and opens no hole.
    interval = 2 ** math.ceil(math.log2(points[-1][0] / (_MAX_POINTS // 2)))
    last_in_interval = {point[0] // interval: point for point in points[1:]}
    return [points[0], *last_in_interval.values()]
