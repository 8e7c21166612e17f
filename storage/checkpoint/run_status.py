"""What a run says about itself in its lease file, for `status` and `report`."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

from tilewright.core.result import TileFailure
from tilewright.storage.arrays.metadata import Document


class RunStart(TypedDict):
    """The start of one of a job's runs."""

    at: float  # On the clock of the history's points.
    began: int  # Unix time.


class ThroughputHistory(TypedDict):
    """The work of all of a job's runs, on a clock that runs only while a worker is ready."""

    job_id: str
    points: list[list[float]]  # Seconds, and the source bytes processed by then.
    runs: list[RunStart]
    busy: dict[str, float]  # The latest run's seconds in each phase of the pipeline.


@dataclass(frozen=True)
class RunStatus:
    """The state of a job's latest run. Only the ledger says which chunks are done."""

    state: str = "running"  # Until it ends: complete, suspended, failed or interrupted.
    command: str | None = None  # The command line that resumes it.
    error: str | None = None
    devices: list[str] = field(default_factory=list)  # One name for each worker.
    failures: list[TileFailure] = field(default_factory=list)
    failed: dict[str, int] = field(default_factory=dict)  # The number of failed objects, by stage.
    batch: tuple[int, int] = (0, 0)  # In a run of many arrays: when it began, in nanoseconds, and how many it has.
    history: ThroughputHistory | None = None  # It passes from each run to the next.

    def encode(self) -> Document:
        """The status's keys in the lease file."""
        return asdict(self)

    @classmethod
    def decode(cls, document: Document) -> "RunStatus":
        """The status in a lease file, which has other keys too and may lack any."""
        found: dict[str, Any] = {each.name: document[each.name] for each in fields(cls) if each.name in document}
        found["failures"] = [TileFailure(**failure) for failure in found.get("failures", ())]
        found["batch"] = tuple(found.get("batch", cls.batch))
        return cls(**found)
