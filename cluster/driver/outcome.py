"""Makes a Result of a run's stats."""

from tilewright.cluster.engine.run_stats import RunStats
from tilewright.core.result import Counts, OutputResult, Result, StageResult, TileFailure
from tilewright.tasks.chunkio.meter import bottleneck


def output_of(stats: RunStats, path: str, state: str, command: str | None, error: str | None) -> OutputResult:
    stages = []
    for stage in stats.stages:
        done, computed = int(stage.done.sum()) - stage.outside, int((stage.done & stage.computed).sum())
        counts = Counts(stage.total - stage.outside, done, computed, done - computed, stats.failed(stage))
        stages.append(StageResult(stage.name, counts))
    failures = [TileFailure(**failure.describe()) for failure in stats.failures]
    return OutputResult(path, state, stages, failures, code_changes=stats.code_changes, command=command, error=error)


def result_of(stats: RunStats, outputs: list[OutputResult], state: str, seconds: float, error: str | None) -> Result:
    places = {
        side: " and ".join(sorted({getattr(ready, side) for ready in stats.workers.values()} - {""}))
        for side in ("decode", "encode")
    }
    return Result(
        state=state,
        devices=stats.most_workers,
        seconds=round(seconds, 3),
        outputs=outputs,
        error=error,
        codecs={side: place for side, place in places.items() if place},
        bottleneck=bottleneck(stats.totals),
        absent=stats.absent,
    )
