"""Keeps a run's status in its lease file up to date, for `tilewright status` and `tilewright report`."""

from dataclasses import replace

from tilewright.cluster.engine.history import ThroughputRecorder
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.storage.checkpoint.lease import Lease

# Every heartbeat rewrites the lease file, so it must stay small.
_MAX_FAILURES = 1000
_MAX_TRACEBACKS = 20


class StatusReporter:
    """Copies a run's failures, devices and throughput into its lease's status, which the next heartbeat stores."""

    def __init__(self, lease: Lease, stats: RunStats) -> None:
        self._lease = lease
        self._stats = stats
        self._history: ThroughputRecorder | None = None
        self._reported_failures = 0
        self._reported_devices = 0

    def start_history(self, job_id: str) -> None:
        """Begins to record throughput, once it is known which job the output holds."""
        self._history = ThroughputRecorder(self._lease, job_id, self._stats)

    def sample_history(self) -> None:
        """Adds the present throughput to the history, if a sample is due."""
        if self._history:
            self._history.sample()

    def report_if_changed(self) -> None:
        """Reports the failures and the devices, if the number of either has changed."""
        stats = self._stats
        if len(stats.failures) != self._reported_failures or len(stats.peak_devices) != self._reported_devices:
            self._report()

    def report_error(self, error: BaseException) -> None:
        """Reports the first line of the error that ends the run."""
        self._lease.status = replace(self._lease.status, error=str(error).partition("\n")[0])

    def report_final(self) -> None:
        """Reports the failures, the devices and the throughput as the run ends."""
        self._report()
        if self._history:
            self._history.sample(last=True)

    def _report(self) -> None:
        stats = self._stats
        self._reported_failures = len(stats.failures)
        self._reported_devices = len(stats.peak_devices)
        failures = [failure.describe() for failure in stats.failures[:_MAX_FAILURES]]
        failures[_MAX_TRACEBACKS:] = [replace(failure, traceback="") for failure in failures[_MAX_TRACEBACKS:]]
        failed = {stage.name: stats.failed_objects(stage) for stage in stats.stages}
        self._lease.status = replace(self._lease.status, failures=failures, failed=failed, devices=stats.peak_devices)
