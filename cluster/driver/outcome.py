"""Makes the result of a run from the outcomes of its jobs."""

from collections.abc import Sequence

from tilewright.cluster.engine.run_stats import RunStats
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_first_few
from tilewright.core.result import Counts, OutputResult, Result, StageResult, error_pattern
from tilewright.tasks.chunkio.meter import bottleneck
from tilewright.tasks.planning.request import PlannedJob

_MOST_PROBLEMS = 20


def output_result(stats: RunStats, path: str, state: str, command: str | None, error: str | None) -> OutputResult:
    """The result of one job."""
    stages = []
    for stage in stats.stages:
        done, computed = int(stage.done.sum()) - stage.outside, int((stage.done & stage.computed).sum())
        counts = Counts(stage.total - stage.outside, done, computed, done - computed, stats.failed_objects(stage))
        stages.append(StageResult(stage.name, counts))
    failures = [failure.describe() for failure in stats.failures]
    return OutputResult(
        path,
        state,
        stages,
        failures,
        code_changes=stats.code_changes,
        earlier_meaning=stats.earlier_meaning,
        command=command,
        error=error,
    )


def run_result(stats: RunStats, outputs: list[OutputResult], state: str, seconds: float, error: str | None) -> Result:
    """The result of a whole run."""
    places = {
        side: " and ".join(sorted({getattr(ready, side) for ready in stats.workers.values()} - {""}))
        for side in ("decode", "encode")
    }
    return Result(
        state=state,
        devices=stats.peak_devices,
        seconds=round(seconds, 3),
        outputs=outputs,
        error=error,
        codecs={side: place for side, place in places.items() if place},
        bottleneck=bottleneck(stats.totals),
        absent=stats.absent_objects,
        table=outputs[0].table if len(outputs) == 1 else None,
        statistics=outputs[0].statistics if len(outputs) == 1 else None,
    )


def refuse_whole_groups(planned_jobs: Sequence[PlannedJob]) -> None:
    """Refuses every job of a group in which one is refused, by that one's path."""
    members = [(planned, planned.job.output.group) for planned in planned_jobs if planned.job]
    errors = {
        group: RefusedError(f"{planned.path}: {planned.error}")
        for planned, group in reversed(members)
        if planned.error and group and group.size > 1
    }
    for planned, group in members:
        if group and group in errors:
            planned.error = errors[group]


def require_any_job(planned_jobs: Sequence[PlannedJob]) -> None:
    """Refuses a run whose jobs are all refused."""
    errors = [planned.error for planned in planned_jobs if planned.error]
    if len(errors) == len(planned_jobs):
        if len({str(error) for error in errors}) == 1:
            raise errors[0]
        raise RefusedError(
            problem_text([planned.result(None) for planned in planned_jobs], len(planned_jobs), len(planned_jobs))
        )


def problem_text(problems: Sequence[OutputResult], unfinished: int, total: int) -> str:
    """The error of a run of many. It gives each different problem once, with the first output that has it."""
    alike: dict[object, list[OutputResult]] = {}
    for output in problems:
        tile_errors = frozenset(error_pattern(failure.error) for failure in output.failures)
        alike.setdefault((output.state, tile_errors or output.error), []).append(output)
    lines = [f"{unfinished:,} of {total:,} outputs are not complete."]
    for outputs in list(alike.values())[:_MOST_PROBLEMS]:
        error = str(outputs[0].error)
        where = format_first_few([outputs[0].path], len(outputs), 1)
        lines.append(error if error.startswith(f"{where} ") else f"{where}: {error}")
    if len(alike) > _MOST_PROBLEMS:
        lines.append("--json lists the rest.")
    return "\n".join(lines)
