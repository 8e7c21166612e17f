"""What a run would do, found without writing anything."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.cluster.driver.memory_plan import MemoryPlan
from tilewright.cluster.driver.outcome import output_result, require_any_job
from tilewright.cluster.engine.auditor import Auditor
from tilewright.cluster.engine.review import Review
from tilewright.cluster.engine.run_stats import RunStats, StageStats
from tilewright.cluster.engine.settings import EngineSettings, tiling_for
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import SuspendControl
from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.core.result import Result
from tilewright.tasks.compute.chain import ChainTables
from tilewright.tasks.compute.job import Job
from tilewright.tasks.compute.tiling import Tiling
from tilewright.tasks.planning.request import PlannedJob


def dry_run(
    planned_jobs: Sequence[PlannedJob],
    settings: EngineSettings,
    control: SuspendControl,
    command: str | None,
    pool: Pool,
    memory: MemoryPlan,
) -> Result:
    """Audits each job, and returns the plan. That describes the first output, but counts the bytes and tiles of all."""
    outputs, plans, gpu = [], [], pool.gpu
    for planned in planned_jobs:
        try:
            audited = None if planned.job is None or planned.error else _audited(planned.job, pool, control)
        except RefusedError as error:
            planned.error, audited = error, None
        if planned.job is None or audited is None:
            outputs.append(planned.result(command))
            continue
        stats, suspects = audited
        stats.earlier_meaning = planned.job.output.record.earlier_meaning
        outputs.append(output_result(stats, planned.path, "planned", command, None))
        plans.append(_plan(planned.job, stats, replace(settings, tile=planned.tile), gpu) | {"compare": suspects})
    require_any_job(planned_jobs)
    replacements = [planned.job.output.replacement() for planned in planned_jobs if planned.job and not planned.error]
    plan = {
        **plans[0],
        **{key: sum(each[key] for each in plans) for key in ("bytes", "tiles", "compare", "temporary_bytes")},
        "deletes": list(dict.fromkeys(path for each in replacements for path in each.deleted)),
        "keeps": list(dict.fromkeys(path for each in replacements for path in each.kept)),
        "device": "gpu" if gpu else "cpu",
        "memory": memory.budget,
        "least_memory": memory.least,
        "workers": memory.workers,
        "notes": memory.notes,
    }
    return Result(state="planned", outputs=outputs, plan=plan)


def _audited(job: Job, pool: Pool, control: SuspendControl) -> tuple[RunStats, int]:
    """What a run would find done, and how many more objects it would compare by content. It refuses as a run would."""
    review = Review(job, job.output.inspect(), pool, control.check)
    resumes = review.resumes and not review.afresh
    auditor = review.auditor if resumes == review.resumes else Auditor(job, job.output.record, control.check)
    stats, suspects = RunStats([StageStats(stage.name, stage.target.layout.total) for stage in job.stages]), 0
    for number, stage in enumerate(stats.stages):
        if not all(earlier.done.all() for earlier in stats.stages[:number]):
            break  # Whether the rest can be reused is known only once those are done.
        stage.update_from_audit(found := (review.audits[number] if resumes else auditor.audit(number)).audit)
        if not resumes:  # Whatever is there would be deleted first.
            stage.done, stage.outside = found.done | found.unwanted, int(found.outside.sum())
        stage.computed[:] = False
        suspects += len(found.suspects)
    return stats, suspects


def _plan(job: Job, stats: RunStats, settings: EngineSettings, gpu: bool) -> dict[str, Any]:
    """One job's part of the plan."""
    layout = job.output.metadata.layout
    described = layout.describe()
    tilings = [tiling_for(stage, settings, gpu=gpu) for stage in job.stages]
    temporaries = [
        (counts.total - counts.outside) * stage.target.layout.chunk_bytes
        for stage, counts in zip(job.stages, stats.stages, strict=True)
        if stage.target.is_temporary
    ]
    plan = {
        **{key: described[key] for key in ("shape", "dtype", "chunks", "shards", "zarr_format", "compressor")},
        "bytes": math.prod(layout.shape) * layout.dtype.itemsize,
        "tile": list(_shown_tile(job, tilings)),
        "passes": 1 + len(temporaries),
        "temporary_bytes": sum(temporaries),
        "tiles": _pending_tiles(job, stats, tilings),
    }
    if job.file:
        plan["table"] = True
    return plan


def _shown_tile(job: Job, tilings: Sequence[Tiling]) -> Shape:
    """The tile in pixels of the first stage that has one and is no temporary pass. Empty if there is no such stage."""
    for stage, tiling in zip(job.stages, tilings, strict=True):
        if stage.target.is_temporary:
            continue
        if isinstance(stage.computation, ChainTables):
            return stage.computation.tile  # Its tiling counts tables, not pixels.
        if not stage.makes_tables:
            return tiling.tile
    return ()


def _pending_tiles(job: Job, stats: RunStats, tilings: Sequence[Tiling]) -> int:
    """How many tiles a run would compute."""
    if job.file:  # Its first stage has a table for each tile, and the last only joins those.
        return int((~stats.stages[0].done).sum())
    return sum(len(tiling.pending(stage.done)) for tiling, stage in zip(tilings, stats.stages, strict=True))
