"""Makes the stages of a job's steps. Its chain is cut after each step that needs the whole array and has a follower."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.storage.arrays.regrid import regridded_layout
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.analysis.blocks import WORK_FOLDER, work_layout
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage, inputs_read
from tilewright.tasks.steps.step import JobChain, ResolvedStep, single_stage
from tilewright.tasks.usercode.packed_task import code_uses_of

Selector = Callable[[ArrayDescription], Selection | None]  # Gives the part of a result that --region and --mask select.


def stages_of_steps(steps: Sequence[ResolvedStep], job: JobChain, select: Selector) -> list[Stage]:
    """The stages that make a job's result. What a step before the last makes whole is kept in the checkpoint."""
    stages: list[Stage] = []
    source, start, stop = job.sources[SOURCE], 0, 0  # The operations from `start` to `stop` read `source`.
    for count, step in enumerate(steps[:-1], 1):
        stop += len(step.operations)
        if not step.ends_chain:
            continue
        result = replace(step.result, shape=job.chain.descriptions[stop].shape)
        keeps_grid = not job.chain.regrid(stop).changes
        layout = job.target.layout
        if not keeps_grid:
            layout = regridded_layout(
                job.sources[SOURCE].layout, result.from_source, result.shape, result.dtype.itemsize
            )
        target = Target(work_layout(layout, result.dtype), f"{WORK_FOLDER}/step-{count}")
        part = replace(
            _part(job, source, start, stop), names=job.names[:count], target=target, selection=select(result)
        )
        for stage in step.stages(part):  # --tile is for the output's grid.
            stages.append(stage if keeps_grid or stage.tile_multiple else replace(stage, tile_multiple=layout.chunks))
        source, start = target.source(job.output), stop
    return stages + steps[-1].stages(_part(job, source, start, len(job.chain.operations)) if stages else job)


def _part(job: JobChain, source: Source, start: int, stop: int) -> JobChain:
    """The job with just these of its operations, which read `source`, and with the further inputs that they take."""
    operations = job.chain.operations[start:stop]
    sources = inputs_read(job.sources, operations) | {SOURCE: source}
    return replace(job, sources=sources, chain=Chain(job.chain.descriptions[start], operations))


def stage_to_check(steps: Sequence[ResolvedStep], job: JobChain, stages: Sequence[Stage]) -> Stage:
    """The stage on which to check the halos of tasks. That is the first of the steps' stages, if it has them all.

    The input of a task that follows a step that needs the whole array does not exist yet. So such tasks are checked on
    what the chain gives without that step's own stages.
    """
    is_cut = any(step.ends_chain for step in steps[:-1])
    return single_stage(job)[0] if is_cut and code_uses_of(stages[1:]) else stages[0]
