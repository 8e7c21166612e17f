"""What a run offers to a cluster's monitoring."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class MetricsSample:
    output: str
    stage: str
    added: Counter[str]  # Since the last figures.
    levels: Mapping[str, float]  # By gauge.
