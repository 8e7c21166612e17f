"""What a run says about itself in its lease file, for `status` and `report`."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

from tilewright.core.result import TileFailure
from tilewright.storage.arrays.documents import Document


class RunStart(TypedDict):
    """The start of one of a job's runs."""

    at: float  # Seconds on the history's clock.
    began: int  # Unix time.


class ThroughputHistory(TypedDict):
    """The work of all of a job's runs, on a clock that runs only while a worker is ready.

    It passes from each holder of the lease to the next, `verify` included. A run that computes nothing leaves it as it
    is, and only `report` depends on it. Another job's history is ignored.

    `points` has up to 128 pairs, whose bytes are uncompressed. They are taken at most five times a second, and thinned
    evenly in time. `runs` has the last 32 that computed. `busy` is of the last such run, with each phase's seconds
    divided by its threads and summed over workers.
    """

    job_id: str
    points: list[list[float]]  # Pairs of running totals: seconds, and source bytes processed.
    runs: list[RunStart]
    busy: dict[str, float]  # The latest run's seconds in each phase of the pipeline.


@dataclass(frozen=True)
class RunStatus:
    """The state of a job's latest run. Only the ledger says which chunks are done."""

    state: str = "running"  # Once it has ended: complete, suspended, failed or interrupted.
    command: str | None = None  # The command line that resumes it.
    error: str | None = None
    devices: list[str] = field(default_factory=list)  # One name for each worker.
    failures: list[TileFailure] = field(default_factory=list)  # The first 1,000, with tracebacks for 20.
    failed: dict[str, int] = field(default_factory=dict)  # The number of stored objects that failed, by stage.
    batch: tuple[int, int] = (0, 0)  # In a run of many arrays: when it began, in nanoseconds, and how many it has.
    history: ThroughputHistory | None = None  # It passes from each run to the next.
    notice: Document | None = None  # Only in the lease that leads joined copies: what their driver tells them.

    def encode(self) -> Document:
        """The status's keys in the lease file."""
        return asdict(self)

    @classmethod
    def decode(cls, document: Document) -> "RunStatus":
        """The status in a lease file, which has other keys too and may lack any."""
        names = [status_field.name for status_field in fields(cls)]
        values: dict[str, Any] = {name: document[name] for name in names if name in document}
        values["failures"] = [TileFailure(**failure) for failure in values.get("failures", ())]
        values["batch"] = tuple(values.get("batch", cls.batch))
        return cls(**values)
