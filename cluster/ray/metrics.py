"""A run's counters and gauges as Ray metrics, which Ray serves to Prometheus.

Ray puts `ray_tilewright_` before each name below, and `_total` after a counter's. Each has the labels `output` and
`stage`, and `busy_seconds_total` also has `phase`. A Ray that Tilewright starts serves none.
"""

from tilewright.cluster.pools.metrics_sample import MetricsSample
from tilewright.tasks.chunkio.meter import SECTIONS

# Each counter's metric name and description, by the name under which a run counts it.
_COUNTERS = {
    "objects computed": ("computed_objects", "Chunks or shards computed and recorded."),
    "source bytes": ("source_bytes", "Uncompressed source bytes behind the computed chunks or shards."),
    "bytes read": ("read_bytes", "Stored bytes read."),
    "bytes written": ("written_bytes", "Stored bytes written."),
    "workers lost": ("lost_workers", "Workers that crashed, went silent or lost their node."),
}
_GAUGES = {
    "objects": "Chunks or shards in the stage.",
    "done_objects": "Those that are done, by this run or an earlier one.",
    "failed_objects": "Those that were set aside.",
    "workers": "Workers that are ready.",
    "source_bytes_per_second": "Uncompressed source bytes per second, over the last ten seconds.",
}


class Metrics:
    """Tilewright's metrics in Ray. Recording stays in this process, so it does not wait for Ray's head."""

    def __init__(self) -> None:
        from ray.util import metrics

        tags = "output", "stage"
        self._counters = {
            key: metrics.Counter(f"tilewright_{name}", text, tags) for key, (name, text) in _COUNTERS.items()
        }
        self._gauges = {name: metrics.Gauge(f"tilewright_{name}", text, tags) for name, text in _GAUGES.items()}
        self._busy = metrics.Counter("tilewright_busy_seconds", "Workers' time in each phase.", (*tags, "phase"))

    def record(self, sample: MetricsSample) -> None:
        """Advances the counters, and sets the gauges."""
        tags = {"output": sample.output, "stage": sample.stage}
        increments = {key: amount for key, amount in sample.increments.items() if amount > 0}  # Ray refuses a 0.
        for key in increments.keys() & self._counters.keys():
            self._counters[key].inc(increments[key], tags)
        for phase in increments.keys() & {phase for section in SECTIONS for phase in section}:
            self._busy.inc(increments[phase], {**tags, "phase": phase})
        for name, gauge in self._gauges.items():
            gauge.set(sample.gauges[name], tags)
