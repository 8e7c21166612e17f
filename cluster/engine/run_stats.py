"""What a run has done so far, and what steers it from outside."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.grid import Box, Mask
from tilewright.core.result import TileFailure
from tilewright.storage.checkpoint.audit import Audit
from tilewright.tasks.chunkio.meter import Span
from tilewright.tasks.worker.messages import Fault, Ready


@dataclass(frozen=True)
class Failure:
    stage: str
    box: Box
    objects: int
    fault: Fault

    def describe(self) -> TileFailure:
        """The failure as a result lists it, with its text cut to a bounded length."""
        start, stop = list(self.box.start), list(self.box.stop)
        return TileFailure(self.stage, start, stop, self.fault.summary[:2000], self.fault.traceback[-8000:])


@dataclass
class StageStats:
    name: str
    total: int
    done: Mask = field(init=False)
    computed: Mask = field(init=False)  # By this run.
    outside: int = 0  # Of the selection. They count as done, but are no part of the job.

    def __post_init__(self) -> None:
        self.done, self.computed = np.zeros(self.total, bool), np.zeros(self.total, bool)

    def note(self, found: Audit) -> None:
        self.done, self.outside = found.done, int((found.outside & found.done).sum())
        self.computed[found.settled | found.unwanted] = True
        self.computed[found.outside] = False


@dataclass
class RunStats:
    stages: list[StageStats] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    workers: dict[int, Ready] = field(default_factory=dict)
    most_workers: list[str] = field(default_factory=list)  # Their devices, when the pool was at its largest.
    totals: Counter[str] = field(default_factory=Counter)  # As the workers' meters count them.
    memory: dict[str, int] = field(default_factory=dict)  # The most that one worker held.
    spans: list[Span] = field(default_factory=list)
    working: float = 0.0  # Seconds with a worker ready.
    processed: float = 0.0  # Uncompressed source bytes behind what was computed.
    source_objects: int = 0  # Chunks, or shards.
    absent: int = 0  # Of those.
    code_changes: list[str] = field(default_factory=list)  # Between the versions that made the output.

    def absorb(self, other: "RunStats") -> None:
        """Adds what the workers did for another array."""
        self.workers |= other.workers
        self.most_workers = [ready.device for ready in self.workers.values()]
        self.totals.update(other.totals)
        self.memory |= {kind: max(held, self.memory.get(kind, 0)) for kind, held in other.memory.items()}
        self.processed += other.processed
        self.source_objects += other.source_objects
        self.absent += other.absent

    def failed(self, stage: StageStats) -> int:
        return sum(failure.objects for failure in self.failures if failure.stage == stage.name)
