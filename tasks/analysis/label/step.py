"""The `label` step: its parameters, and the stages that it adds to a job."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.validation import whole_number
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.analysis.blocks import WORK_FOLDER, work_layout
from tilewright.tasks.analysis.label.components import foreground
from tilewright.tasks.analysis.label.mask_labelling import Neighbourhood
from tilewright.tasks.analysis.label.stages import LabelParameters, label_stages
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.steps.builtin import DTypeLike, builtin_step
from tilewright.tasks.steps.checks import numeric_dtype
from tilewright.tasks.steps.step import JobChain, ResolvedStep, StepInput


@builtin_step()
def label(
    step_input: StepInput, connectivity: int | Literal["full"] = 1, *, min_size: int = 1, dtype: DTypeLike = "uint32"
) -> ResolvedStep:
    """Numbers the connected non-zero pixels 1 to N as SciPy does, less objects below min_size. It ends a chain.

    connectivity: which neighbours touch. 1 is by faces, 2 by edges too, and full by corners too.
    min_size: the fewest pixels that an object may have. Smaller ones become background.
    dtype: the integer type of the labels. The job fails if the objects outnumber it.

    The objects that are kept are numbered without gaps. At most 8 axes may be longer than one pixel.
    """
    array = step_input.array
    label_dtype = numeric_dtype(dtype)
    neighbour_rank = checked_connectivity(connectivity, sum(array.spatial))
    if label_dtype.kind not in "iu":
        raise RefusedError(f"dtype must be an integer type, but is {label_dtype}.")
    min_size = max(whole_number("min_size", min_size, least=0), 1)
    identity = {
        "parameters": {"connectivity": neighbour_rank, "min_size": min_size, "dtype": label_dtype.name},
        "spatial axes": list(array.spatial),
    }
    parameters = LabelParameters(Neighbourhood(array.spatial, neighbour_rank), min_size, label_dtype)
    stages = functools.partial(_stages, array, parameters)
    return ResolvedStep(array.derived(label_dtype, categorical=True), (), identity, stages)


def checked_connectivity(connectivity: int | Literal["full"], axes: int) -> int:
    """The parameter `connectivity` as a number, for components that extend along so many axes."""
    neighbour_rank = axes if connectivity == "full" else whole_number("connectivity", connectivity, least=1)
    if neighbour_rank > axes:
        raise RefusedError(f"connectivity is from 1, by faces, to {axes}, by corners too, but is {connectivity}.")
    return neighbour_rank


@dataclass(frozen=True, kw_only=True, eq=False)
class Foreground(Operation):
    """Gives 1 where an element is neither zero nor missing, and 0 elsewhere."""

    def constant_result(self, value: Any) -> Any:
        return self.apply(np.full(1, value), None)[0]

    def apply(self, tile: Array, context: Context | None) -> Array:
        return foreground(tile, self.nodata).astype(self.dtype)


def _stages(array: ArrayDescription, parameters: LabelParameters, job: JobChain) -> list[Stage]:
    """The job's stages. They label the source itself, or else a mask that a first stage makes with the steps before."""
    operations = job.chain.operations
    if not operations and (job.sources[SOURCE].is_intermediate or not job.selection):
        return label_stages(parameters, job.sources[SOURCE], array.nodata, job.output, job.target, job.selection)
    # Labelling reads its input twice, and must find the very same elements both times, on any device.
    mask_dtype = np.dtype(np.uint8)
    if not array.binary:
        no_halo = (0,) * len(array.shape)
        operations += (Foreground(input_dtype=array.dtype, dtype=mask_dtype, halo=no_halo, nodata=array.nodata),)
    layout = work_layout(job.target.layout, mask_dtype)
    name = " ".join(job.names[:-1]) or "select"
    chain = replace(job.chain, operations=operations)
    mask_stage = Stage(name, job.sources, chain, Target(layout, f"{WORK_FOLDER}/foreground"), job.selection)
    mask = mask_stage.target.source(job.output)
    return [mask_stage, *label_stages(parameters, mask, None, job.output, job.target, job.selection)]
