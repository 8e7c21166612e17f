"""What a run offers to a cluster's monitoring."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class MetricsSample:
    """The counters and gauges of one stage of one output, at one moment."""

    output: str
    stage: str
    increments: Counter[str]  # What each counter has gained since the last sample.
    gauges: Mapping[str, float]  # Each gauge's present value.
