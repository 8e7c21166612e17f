"""What a driver and its workers say to each other. None of it is array data."""

import traceback
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import TilewrightError
from tilewright.core.redaction import redact
from tilewright.storage.checkpoint.ledger import Ledger, Records
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.emit import Stream
from tilewright.tasks.chunkio.meter import Span
from tilewright.tasks.compute.tiling import Tiling


@dataclass(frozen=True)
class Begin:
    """Starts a worker on a stage, in place of whatever it was doing."""

    stage: bytes  # Packed, since it may hold the user's code.
    tiling: Tiling
    record: JobRecord
    ledger: Ledger
    staging: Staging
    memory: int | None
    codec_device: str
    tracing: bool = False
    stream: Stream | None = None
    comparing: bool = False  # Compute nothing, and compare the content of the sources with what records say.


@dataclass(frozen=True)
class Check:
    """Asks whether a sample of the stage's result depends on the tiling."""

    stage: bytes
    candidates: list[int]  # Stored objects of the source that may hold data.
    output: Store


@dataclass(frozen=True)
class Work:
    unit: int
    wanted: NDArray[np.bool_] | None = None  # Which of its objects, if not all.
    decode_on_cpu: bool = False
    ctimes: list[int] | None = None  # For each wanted object, the driver's digest of its sources' ctimes.
    suspects: Records | None = None  # When comparing: the wanted objects' records.


@dataclass(frozen=True)
class Duplicate:
    """The worker with this staging has the unit too."""

    unit: int
    staging: Staging


@dataclass(frozen=True)
class Drop:
    """Another worker has finished this unit."""

    unit: int


@dataclass(frozen=True)
class Finish:
    """Start no more tiles, commit those that are computed, and answer with Stopped."""


Command = Begin | Check | Work | Duplicate | Drop | Finish
# How a pipeline ended: for good, or to go on with a smaller budget or with the full one.
Ending = Literal["finished", "shrink", "restore"]


@dataclass(frozen=True)
class Fault:
    summary: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        if isinstance(error, TilewrightError):
            return cls(redact(str(error)))
        report = traceback.TracebackException.from_exception(error)
        # A task's author wants the frames from their own code on, if there are any.
        calls = [i for i, frame in enumerate(report.stack) if frame.filename.endswith("tasks/steps/task.py")]
        if calls and calls[0] + 1 < len(report.stack):
            del report.stack[: calls[0] + 1]
        return cls(redact(f"{type(error).__name__}: {report}"), redact("".join(report.format())))


@dataclass(frozen=True)
class Ready:
    window: int
    device: str
    decode: str  # Where the codecs run, in words.
    encode: str


@dataclass(frozen=True)
class Done:
    unit: int


@dataclass(frozen=True)
class Dropped:
    unit: int


@dataclass(frozen=True)
class Failed:
    unit: int
    fault: Fault
    written: bool = False  # It failed while being stored, so its records may be published all the same.


@dataclass(frozen=True)
class Broken:
    """This worker cannot go on. If `fatal`, no other could either."""

    fault: Fault
    fatal: bool = False


@dataclass(frozen=True)
class Stopped:
    pass


@dataclass(frozen=True)
class Halted:
    """The worker has stopped, as a source object is gone or these dependencies have changed."""

    conflicts: dict[str, list[str]]


@dataclass(frozen=True)
class CtimesDiffer:
    """This node sees the driver's source objects with other ctimes."""


@dataclass(frozen=True)
class CheckBegun:
    """The tasks are set up."""


@dataclass(frozen=True)
class Checked:
    problem: str | None = None  # Why the job must be refused.
    remark: str | None = None  # Why the check proves nothing.
    conclusive: bool = True  # False if other data might show more.


@dataclass(frozen=True)
class Notice:
    text: str


Report = Ready | Done | Dropped | Failed | Broken | Stopped | Halted | CtimesDiffer | CheckBegun | Checked | Notice


@dataclass(frozen=True)
class Reply:
    """A worker's news since its last reply. An empty one is a heartbeat."""

    session: int  # How many Begin and Check commands it has had.
    reports: list[Report]
    totals: dict[str, float] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)
