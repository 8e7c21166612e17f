"""The outcome of a run, or the state of an output, as callers and `--json` see it.

The commands `jobs`, `cancel`, `ops` and `doctor` print other objects, which their --help describes.
"""

import re
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError
from tilewright.core.grid import Box

MAX_MISSING_KEYS = 10_000  # An output lists no more under `missing`, though its message counts them all.


@dataclass(frozen=True)
class Counts:
    """Progress, counted in chunks, or in shards if the array has them."""

    total: int = 0
    done: int = 0  # Computed or reused.
    computed: int = 0  # Done by this run.
    reused: int = 0  # Done, but not computed by this run.
    failed: int = 0


@dataclass(frozen=True)
class StageResult:
    """The progress of one stage of a job."""

    name: str
    objects: Counts


@dataclass(frozen=True)
class TileFailure:
    """A tile that could not be computed, and why."""

    stage: str  # The stage's name.
    start: list[int]  # The tile's first element in the stage's result.
    stop: list[int]  # The end of the tile along each axis, exclusive.
    error: str
    traceback: str


@dataclass(frozen=True)
class OutputResult:
    """The state of one output: an array, or the file of `measure` or `stats`."""

    path: str
    state: str  # One of the states of a `Result`.
    stages: list[StageResult]  # Empty if no run has begun this output.
    failures: list[TileFailure] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # From `verify`: the keys of damaged chunks or shards.
    missing: list[str] = field(default_factory=list)  # From `receive` and `status`: the keys of missing ones.
    edited: list[str] = field(default_factory=list)  # From `verify`: the keys of edited chunks or shards.
    code_changes: list[str] = field(default_factory=list)  # What differs among the versions of the tasks that made it.
    earlier_meaning: str | None = None  # Says so if an earlier version began it, and a new job would differ.
    command: str | None = None  # The command that resumes the job, if it was begun from the command line.
    error: str | None = None
    source: str | None = None  # From `measure` and `stats`: the array that they read.
    table: dict[str, Any] | None = None  # Of a table: its path, how many rows it has, and any physical units.
    statistics: list[dict[str, Any]] | None = None  # From `stats`: the statistics of each channel.


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a run, or the state of its outputs. Its attributes are the fields that `--json` prints.

    - `state` is `interrupted` if the run was killed, and `planned` for a dry run.
    - `objects` has `total`, `done`, `computed`, `reused` and `failed`. The tables of an analysis count too.
    - `outputs` has an `OutputResult` for each output.
    - `devices` has each worker's, when the pool was at its largest.
    - `seconds` is 0 from `status`, `pause` and a dry run.
    - `codecs` says where `decode` and `encode` ran, such as "GPU (zstd)".
    - `bottleneck` is read, decode, compute, encode, write or record, which is syncing folders and the ledger.
    - `table` has a table's `path`, its number of `rows`, and any physical `units`.
    - `export` has the file's `path`, `format`, `axes`, `dtype`, `levels`, `method` and `bytes`.

    The `plan` of a dry run has:

    - the first output's `shape`, `dtype`, `chunks`, `shards`, `zarr_format`, `compressor`, `tile` and number of
      `passes`;
    - the uncompressed `bytes` and the `temporary_bytes` of all outputs;
    - the `tiles` left to compute, and how many chunks it would first `compare` by their sources' content;
    - the `device`, each worker's `memory`, and the `least_memory` that the smallest tile needs, in bytes;
    - the number of `workers`, or None on a cluster, and `notes` on where they or the memory differ from what was asked;
    - the arrays that `overwrite` `deletes` and `keeps`.
    """

    # One of complete, running, suspended, interrupted (killed), failed, refused, planned (a dry run) and submitted.
    state: str
    devices: list[str] = field(default_factory=list)  # The device of each worker, when the pool was at its largest.
    seconds: float = 0.0  # How long the work took.
    outputs: list[OutputResult] = field(default_factory=list)
    error: str | None = None
    codecs: dict[str, str] = field(default_factory=dict)  # Where "decode" and "encode" ran.
    bottleneck: str | None = None  # The phase of the workers' pipeline that set the pace.
    absent: int = 0  # How many chunks or shards of the sources are absent, and count as fill.
    plan: dict[str, Any] | None = None  # From a dry run: what the run would do.
    submission: str | None = None  # A submitted job's name.
    table: dict[str, Any] | None = None  # The output's `table`, if there is only one output.
    statistics: list[dict[str, Any]] | None = None  # The output's `statistics`, if there is only one output.
    export: dict[str, Any] | None = None  # From `export`: the file that it wrote.

    def open(self, which: int | str | None = None) -> Any:
        """Opens a complete output: an array as a read-only `zarr.Array`, and a table as a dict of NumPy columns.

        which: chooses among several outputs, by position or by a name in the path, such as a variable's.

        An image opens at its full resolution. The array has the stored numbers, even if they are packed.
        """
        from tilewright._results import open_output  # It needs stores, and they import this module.

        return open_output(self, which)

    def _repr_html_(self) -> str:
        from tilewright._results import html_table

        return html_table(self)

    @property
    def objects(self) -> Counts:
        """The counts of chunks or shards, summed over every stage of every output."""
        return total_counts(stage for output in self.outputs for stage in output.stages)

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that `--json` prints."""
        fields = asdict(self)
        leading = {name: fields.pop(name) for name in ("state", "devices", "seconds")}
        return {**leading, "objects": asdict(self.objects), **fields}


def failed_tile(failure: TileFailure) -> Box:
    """The box of the tile that failed."""
    return Box(tuple(failure.start), tuple(failure.stop))


def error_pattern(message: str) -> str:
    """What the messages of one error have in common, whatever the tile: all but the numbers outside of paths."""
    return " ".join(word if "/" in word else re.sub(r"-?\b\d+\b", "#", word) for word in message.split())


def group_by_error(failures: Iterable[TileFailure]) -> list[list[TileFailure]]:
    """The failures in groups that have the same error, in the order in which the errors first appear."""
    groups: dict[str, list[TileFailure]] = {}
    for failure in failures:
        groups.setdefault(error_pattern(failure.error), []).append(failure)
    return list(groups.values())


def total_counts(stages: Iterable[StageResult]) -> Counts:
    """The sum of the stages' counts, field by field."""
    rows = [astuple(stage.objects) for stage in stages]
    return Counts(*(sum(column) for column in zip(*rows, strict=True)))


def error_result(error: TilewrightError) -> Result:
    """The result that an error carries. If its job never started, one with just its state and message."""
    return error.result or Result(state=error.state, error=str(error))


def require_success(result: Result) -> Result:
    """Returns another process's result if its run returned, and otherwise raises what that run raised."""
    if result.state in ("complete", "planned"):
        return result
    error_types = {"refused": RefusedError, "suspended": SuspendedError, "running": SuspendedError}
    error = error_types.get(result.state, FailedError)(result.error)
    error.result = result
    raise error


def result_from_dict(document: dict[str, Any]) -> Result:
    """The inverse of `Result.to_dict`. Only the state is required."""
    fields = {name: value for name, value in document.items() if name != "objects"}
    fields["outputs"] = [_output_from_dict(output) for output in document.get("outputs", ())]
    return Result(**fields)


def _output_from_dict(fields: dict[str, Any]) -> OutputResult:
    stages = [StageResult(**{**stage, "objects": Counts(**stage["objects"])}) for stage in fields["stages"]]
    failures = [TileFailure(**failure) for failure in fields["failures"]]
    return OutputResult(**{**fields, "stages": stages, "failures": failures})
