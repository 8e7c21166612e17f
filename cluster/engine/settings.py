"""The options of a run that the engine acts on, and the tiling that follows from them."""

from dataclasses import dataclass, field

from tilewright.core.grid import Shape
from tilewright.storage.stream.emit import StreamSettings
from tilewright.tasks.compute.device import default_memory
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import Tiling, plan_tiling


@dataclass(frozen=True)
class EngineSettings:
    """A run's options, already parsed. The jobs of one run have copies, which share `checked_tasks`."""

    tile: Shape | None = None  # None lets each stage choose.
    memory: int | None = None  # Each worker's budget in bytes. None is the device's default.
    codec_device: str = "auto"
    tile_timeout: float | None = None  # Seconds in which a busy worker must finish some tile.
    grace: float = 5.0  # Seconds that a suspension may take.
    check: bool | None = None  # Whether to check halos. None checks those of tasks that have made no chunk yet.
    checked_tasks: set[str] = field(default_factory=set)  # The tasks whose halos this run has checked, for any array.
    tracing: bool = False  # Whether workers report the span of each phase, for a timeline.
    stream: StreamSettings | None = None  # Where `--emit` sends the result.


def tiling_for(stage: Stage, settings: EngineSettings, *, gpu: bool) -> Tiling:
    """How a run with these settings cuts a stage into units."""
    return plan_tiling(stage, settings.tile, settings.memory or default_memory(gpu=gpu), gpu=gpu)
