"""The outcome of a run, or the state of an output, as callers and `--json` see it."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from tilewright.core.errors import TilewrightError
from tilewright.core.grid import Box


@dataclass(frozen=True)
class Counts:
    """In stored objects: chunks, or shards if the array has them."""

    total: int = 0
    done: int = 0
    computed: int = 0
    reused: int = 0
    failed: int = 0


@dataclass(frozen=True)
class StageResult:
    name: str
    objects: Counts


@dataclass(frozen=True)
class TileFailure:
    stage: str
    start: list[int]
    stop: list[int]
    error: str
    traceback: str


@dataclass(frozen=True)
class OutputResult:
    path: str
    state: str
    stages: list[StageResult]
    failures: list[TileFailure] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # Keys, from `verify`.
    missing: list[str] = field(default_factory=list)  # Keys, from `receive` and `status`.
    edited: list[str] = field(default_factory=list)  # Keys, from `verify`.
    code_changes: list[str] = field(default_factory=list)  # Between the versions of its tasks that made it.
    command: str | None = None  # That resumes it, if it was begun from the command line.
    error: str | None = None
    source: str | None = None  # From `measure` and `stats`: the array that they read.
    table: dict[str, Any] | None = None  # From `measure`: its path and how many rows it has.
    statistics: list[dict[str, Any]] | None = None  # From `stats`, for each channel.


@dataclass(frozen=True, kw_only=True)
class Result:
    state: str
    devices: list[str] = field(default_factory=list)
    seconds: float = 0.0
    outputs: list[OutputResult] = field(default_factory=list)
    error: str | None = None
    codecs: dict[str, str] = field(default_factory=dict)  # Where "decode" and "encode" ran.
    bottleneck: str | None = None
    absent: int = 0  # Chunks or shards of the sources, which count as fill.
    plan: dict[str, Any] | None = None  # From a dry run.
    submission: str | None = None  # Its name on Ray's job server.
    table: dict[str, Any] | None = None  # That of the only output.
    statistics: list[dict[str, Any]] | None = None  # Likewise.

    @property
    def objects(self) -> Counts:
        return summed(stage for output in self.outputs for stage in output.stages)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        fields = asdict(self)
        first = {name: fields.pop(name) for name in ("state", "devices", "seconds")}
        return {**first, "objects": asdict(self.objects), **fields}


def tile_of(failure: TileFailure) -> Box:
    return Box(tuple(failure.start), tuple(failure.stop))


def by_error(failures: Iterable[TileFailure]) -> list[list[TileFailure]]:
    alike: dict[str, list[TileFailure]] = {}
    for failure in failures:
        alike.setdefault(failure.error, []).append(failure)
    return list(alike.values())


def summed(stages: Iterable[StageResult]) -> Counts:
    return Counts(*map(sum, zip(*(astuple(stage.objects) for stage in stages), strict=True)))


def error_result(error: TilewrightError) -> Result:
    """Even for a job that never started."""
    return error.result or Result(state=error.state, error=str(error))


def result_from(described: dict[str, Any]) -> Result:
    """Undoes `to_dict`."""

    def output(fields: dict[str, Any]) -> OutputResult:
        stages = [StageResult(**{**stage, "objects": Counts(**stage["objects"])}) for stage in fields["stages"]]
        failures = [TileFailure(**failure) for failure in fields["failures"]]
        return OutputResult(**{**fields, "stages": stages, "failures": failures})

    fields = {name: value for name, value in described.items() if name != "objects"}
    return Result(**{**fields, "outputs": [output(each) for each in fields.get("outputs", ())]})
