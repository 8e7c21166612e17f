"""What a run would do, found without writing anything."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import _outcome
from tilewright._batch import Item, unbegun
from tilewright._memory import MemoryPlan
from tilewright._result import Result
from tilewright.cluster.engine import audit_stage, tiling_for
from tilewright.cluster.tally import Control, Options, StageTally, Tally
from tilewright.storage.output import INTENT
from tilewright.tasks.job import Job


def dry_run(
    items: Sequence[Item], options: Options, control: Control, command: str | None, gpu: bool, memory: MemoryPlan
) -> Result:
    """The plan describes the first output, but counts the bytes and tiles of all."""
    outputs, plans = [], []
    for item in items:
        if item.job is None or item.error:
            outputs.append(unbegun(item, command))
            continue
        tally = _audited(item.job, control)
        outputs.append(_outcome.output_of(tally, item.path, "planned", command, None))
        plans.append(_plan(item.job, tally, replace(options, tile=item.tile), gpu))
    replacements = [item.job.output.replacement() for item in items if item.job and not item.error]
    plan = {
        **plans[0],
        **{key: sum(each[key] for each in plans) for key in ("bytes", "tiles")},
        "deletes": list(dict.fromkeys(path for each in replacements for path in each.deleted)),
        "keeps": list(dict.fromkeys(path for each in replacements for path in each.kept)),
        "device": "gpu" if gpu else "cpu",
        "memory": memory.budget,
        "least_memory": memory.least,
        "workers": memory.workers,
        "notes": memory.notes,
    }
    return Result(state="planned", outputs=outputs, plan=plan)


def _audited(job: Job, control: Control) -> Tally:
    output = job.output
    tally = Tally([StageTally(stage.name, stage.target.layout.total) for stage in job.stages])
    resumed = None if output.store.get(INTENT) else output.inspect()
    for number, stage in enumerate(tally.stages):
        if not all(earlier.done.all() for earlier in tally.stages[:number]):
            break  # Whether the rest can be reused is known only once those are done.
        stage.note(found := audit_stage(job, resumed or output.record, number, None, control.check))
        if resumed is None:  # Whatever is there would be deleted first.
            stage.done, stage.outside = found.done | found.unwanted, int(found.outside.sum())
        stage.computed[:] = False
    return tally


def _plan(job: Job, tally: Tally, options: Options, gpu: bool) -> dict[str, Any]:
    layout, tilings = job.output.metadata.layout, [tiling_for(stage, options, gpu=gpu) for stage in job.stages]
    described = layout.describe()
    return {
        **{key: described[key] for key in ("shape", "dtype", "chunks", "shards", "zarr_format", "compressor")},
        "bytes": math.prod(layout.shape) * layout.dtype.itemsize,
        "tile": list(next(tiling.tile for tiling in tilings if not tiling.layout.tables)),
        "tiles": sum(len(tiling.pending(stage.done)) for tiling, stage in zip(tilings, tally.stages, strict=True)),
    }
