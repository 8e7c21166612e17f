"""What a run has done so far: the counts behind its progress, its status and its result."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.grid import Box, Mask
from tilewright.core.result import TileFailure
from tilewright.storage.checkpoint.audit import Audit
from tilewright.tasks.chunkio.meter import Span
from tilewright.tasks.worker.messages import Fault, Ready


@dataclass(frozen=True)
class Failure:
    """A unit that was set aside, and why."""

    stage: str
    box: Box  # In the array's elements.
    objects: int  # How many stored objects it leaves undone.
    fault: Fault

    def describe(self) -> TileFailure:
        """The failure as a result lists it, with its text cut to a bounded length."""
        start, stop = list(self.box.start), list(self.box.stop)
        return TileFailure(self.stage, start, stop, self.fault.summary[:2000], self.fault.traceback[-8000:])


@dataclass
class StageStats:
    """The state of one stage, as masks over the numbers of its stored objects."""

    name: str
    total: int  # The number of stored objects, selected or not.
    done: Mask = field(init=False)
    computed: Mask = field(init=False)  # Done by this run, and not reused.
    outside: int = 0  # How many lie outside the selection. They count as done, but are no part of the job.

    def __post_init__(self) -> None:
        self.done = np.zeros(self.total, bool)
        self.computed = np.zeros(self.total, bool)

    def update_from_audit(self, audit: Audit) -> None:
        """Takes over what an audit has found done. What is newly blank, or is to be removed, counts as computed."""
        self.done = audit.done
        self.outside = int((audit.outside & audit.done).sum())
        self.computed[audit.newly_blank | audit.unwanted] = True
        self.computed[audit.outside] = False


@dataclass
class RunStats:
    """The counts of one job's run, or the sums for a run of many arrays."""

    stages: list[StageStats] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    workers: dict[int, Ready] = field(default_factory=dict)  # What each worker said of itself, by number.
    peak_devices: list[str] = field(default_factory=list)  # The workers' devices, when most were ready.
    totals: Counter[str] = field(default_factory=Counter)  # The sums of the workers' meters.
    memory: dict[str, int] = field(default_factory=dict)  # The most bytes of each kind that one worker held.
    spans: list[Span] = field(default_factory=list)  # The workers' phases, if the run is traced.
    working_seconds: float = 0.0  # Seconds with a worker ready.
    processed_bytes: float = 0.0  # Uncompressed source bytes behind what was computed.
    source_objects: int = 0  # How many chunks, or shards, the sources could have.
    absent_objects: int = 0  # How many of the sources' chunks, or shards, are not stored.
    code_changes: list[str] = field(default_factory=list)  # How the versions that made the output differ.
    earlier_meaning: str | None = None  # Says so if the job keeps a meaning that a new one would not have.

    def merge(self, other: "RunStats") -> None:
        """Adds what the workers did for another array."""
        self.workers |= other.workers
        self.peak_devices = [ready.device for ready in self.workers.values()]
        self.totals.update(other.totals)
        self.record_memory(other.memory)
        self.processed_bytes += other.processed_bytes
        self.source_objects += other.source_objects
        self.absent_objects += other.absent_objects

    def record_memory(self, held: Mapping[str, int]) -> None:
        """Raises the peak of each kind of memory to what a worker now holds."""
        self.memory |= {kind: max(size, self.memory.get(kind, 0)) for kind, size in held.items()}

    def failed_objects(self, stage: StageStats) -> int:
        """How many of a stage's stored objects were set aside."""
        return sum(failure.objects for failure in self.failures if failure.stage == stage.name)
