"""The messages between a driver and its workers: commands one way, and reports the other. None holds array data.

They travel through one long-polling call, `exchange`, which is also the heartbeat.
"""

import traceback
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Hashes
from tilewright.core.errors import TilewrightError, WrongResultError
from tilewright.core.redaction import redact
from tilewright.storage.checkpoint.ledger import Ledger, Records
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.emit import StreamSettings
from tilewright.tasks.chunkio.meter import Span
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.usercode.payloads import Piece
from tilewright.tasks.usercode.tracebacks import format_traceback


@dataclass(frozen=True)
class Begin:
    """Starts a worker on a stage, in place of whatever it was doing."""

    stage: PackedStage
    tiling: Tiling
    record: JobRecord
    ledger: Ledger
    staging: Staging
    memory: int | None  # The budget in bytes, or None for the device's default.
    codec_device: str  # "auto", "cpu" or "gpu".
    tracing: bool = False  # Whether replies carry a span for each phase.
    stream: StreamSettings | None = None  # Where chunks are sent, for --emit.
    comparing: bool = False  # Compute nothing, and compare the content of the sources with what records say.


@dataclass(frozen=True)
class CheckHalos:
    """Asks whether a sample of the stage's result depends on the tiling."""

    stage: PackedStage
    candidates: list[int]  # Stored objects of the source that may hold data.
    output: Store


@dataclass(frozen=True)
class Work:
    """Gives a worker a unit."""

    unit: int
    wanted: NDArray[np.bool_] | None = None  # A mask of the unit's stored objects to write, or None for all.
    decode_on_cpu: bool = False  # Set if the unit was in flight when a worker crashed.
    ctimes: Hashes | None = None  # For each wanted stored object, the driver's digest of its sources' ctimes.
    suspects: Records | None = None  # When comparing: the records of the wanted stored objects.


@dataclass(frozen=True)
class Duplicate:
    """Tells a worker that another, the one with this staging, has the unit too."""

    unit: int
    staging: Staging


@dataclass(frozen=True)
class Drop:
    """Withdraws a unit, since another worker has finished it."""

    unit: int


@dataclass(frozen=True)
class Finish:
    """Tells a worker to start no more tiles, commit those that are computed, and answer with Stopped."""


Command = Piece | Begin | CheckHalos | Work | Duplicate | Drop | Finish
# How a pipeline ended: for good, or to go on with a smaller budget ("shrink") or with the full one ("restore").
Ending = Literal["finished", "shrink", "restore"]


@dataclass(frozen=True)
class Fault:
    """An error as text, which can be sent between processes and shown to the user."""

    summary: str
    traceback: str = ""
    is_wrong_result: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        """Describes an error, with secrets redacted. Tilewright's own errors get no traceback."""
        if isinstance(error, TilewrightError):
            return cls(redact(str(error)), is_wrong_result=isinstance(error, WrongResultError))
        message = traceback.TracebackException(type(error), error, None)  # Which copes with a broken `__str__`.
        return cls(redact(f"{type(error).__name__}: {message}"), redact(format_traceback(error)))

    @property
    def mention(self) -> str:
        """What to say of it in passing. A wrong result is explained only once, by the error that ends the run."""
        return "the task's result is not as declared." if self.is_wrong_result else self.summary


@dataclass(frozen=True)
class Ready:
    """The worker has set up its stage, and can take units."""

    window: int  # How many units it should be given at once.
    device: str  # The device's name.
    decode: str  # Where decoding runs and with which codecs, such as "GPU (zstd)".
    encode: str  # The same for encoding. Either is empty if there is nothing to code.


@dataclass(frozen=True)
class Done:
    """A unit is written and recorded."""

    unit: int


@dataclass(frozen=True)
class Dropped:
    """The answer to Drop: the worker is no longer busy with the unit."""

    unit: int


@dataclass(frozen=True)
class Failed:
    """A unit could not be finished. The worker can go on with others."""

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
    """The answer to Finish: the worker has committed what it computed, and is idle."""


@dataclass(frozen=True)
class Halted:
    """The worker has stopped, as a source's chunk or shard is gone, or these dependencies have changed."""

    conflicts: dict[str, list[str]]  # The values that each changed dependency has had, by its name.


@dataclass(frozen=True)
class CtimesDiffer:
    """This node sees the same source files as the driver, but with other ctimes."""


@dataclass(frozen=True)
class HaloCheckStarted:
    """The tasks are set up, and the check of their halos has started."""


@dataclass(frozen=True)
class HaloCheckResult:
    """The result of a check of halos. With no problem and no remark, it passed."""

    problem: str | None = None  # Why the job must be refused.
    remark: str | None = None  # Why the check proves nothing.
    conclusive: bool = True  # False if other data might show more.


@dataclass(frozen=True)
class Notice:
    """A line for the driver to show to the user."""

    text: str


Report = (
    Ready
    | Done
    | Dropped
    | Failed
    | Broken
    | Stopped
    | Halted
    | CtimesDiffer
    | HaloCheckStarted
    | HaloCheckResult
    | Notice
)


@dataclass(frozen=True)
class Reply:
    """A worker's news since its last reply. An empty one is a heartbeat."""

    session: int  # How many Begin and CheckHalos commands it has had.
    reports: list[Report]
    totals: dict[str, float] = field(default_factory=dict)  # Counters, and the seconds of each phase.
    spans: list[Span] = field(default_factory=list)  # Empty unless tracing.
    memory: dict[str, int] = field(default_factory=dict)  # The bytes that it holds now, by kind.
