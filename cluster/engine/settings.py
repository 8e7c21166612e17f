"""The options of a run that the engine acts on."""

from dataclasses import dataclass, field

from tilewright.core.grid import Shape
from tilewright.storage.stream.emit import Stream


@dataclass(frozen=True)
class EngineSettings:
    tile: Shape | None = None
    memory: int | None = None
    codec_device: str = "auto"
    tile_timeout: float | None = None
    grace: float = 5.0
    check: bool | None = None  # Of halos. None checks those of tasks that have made no chunk yet.
    checked: set[str] = field(default_factory=set)  # The tasks whose halos this run has checked, for any array.
    tracing: bool = False
    stream: Stream | None = None
