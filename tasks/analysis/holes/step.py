"""The `fill_holes` step: its parameters, and the stages that it adds to a job."""

import functools
from typing import Literal

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.analysis.blocks import WORK_FOLDER, Blocks, work_layout
from tilewright.tasks.analysis.holes.stages import hole_stages
from tilewright.tasks.analysis.holes.walls import WallFinder
from tilewright.tasks.analysis.label.components import Labeller
from tilewright.tasks.analysis.label.mask_labelling import Neighbourhood
from tilewright.tasks.analysis.label.stages import require_few_axes
from tilewright.tasks.analysis.label.step import Foreground, checked_connectivity
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.passes.temporaries import InputCopy
from tilewright.tasks.steps.builtin import AxisList, builtin_step
from tilewright.tasks.steps.checks import axis_indices
from tilewright.tasks.steps.step import JobChain, ResolvedStep, StepInput


@builtin_step(reads_lengths=True)
def fill_holes(
    step_input: StepInput,
    axes: AxisList | None = None,
    *,
    connectivity: int | Literal["full"] = 1,
    labels: bool | None = None,
) -> ResolvedStep:
    """SciPy's binary_fill_holes on the whole array, or in each slice with axes=y,x. Labels keep their numbers.

    axes: the axes along which a hole must be closed. By default those of space.
    connectivity: how the background connects, from 1, by faces, to full, by corners too.
    labels: whether the input holds labels, so that a hole gets the number of the one around it. By default the
        metadata says.

    A mask comes out as uint8, 0 or 1. Among labels, a gap that several border stays 0, and missing pixels stay missing.
    A flat image whose named z has length 1 is filled in 2-D. Later steps read the result from the checkpoint, where it
    stays.
    """
    array = step_input.array
    hole_axes = _default_axes(array) if axes is None else sorted(axis_indices("axes", axes, array))
    connected = tuple(axis in hole_axes for axis in range(len(array.shape)))
    neighbourhood = Neighbourhood(connected, checked_connectivity(connectivity, len(hole_axes)))
    if labels not in (None, True, False):
        raise RefusedError(f"labels is true or false, but is {labels!r}.")
    keeps_labels = array.categorical if labels is None else bool(labels)
    if keeps_labels and array.dtype.kind not in "iu":
        raise RefusedError(f"labels are integers, but it gets {array.dtype}. Leave out labels=, or cast them first.")
    require_few_axes(array.shape)

    operations: tuple[Foreground, ...] = ()
    if keeps_labels:
        result = array.derived(array.dtype, nodata=array.nodata, categorical=True, keeps_units=True)
    else:
        result = array.derived(np.dtype(np.uint8), binary=True)
        if not array.binary:
            no_halo = (0,) * len(array.shape)
            operations = (Foreground(input_dtype=array.dtype, dtype=result.dtype, halo=no_halo, nodata=array.nodata),)
    identity = {"parameters": {"axes": hole_axes, "connectivity": neighbourhood.connectivity, "labels": keeps_labels}}
    stages = functools.partial(_stages, array, result, neighbourhood, len(operations))
    return ResolvedStep(result, operations, identity, stages, repacks=False, may_be_followed=True)


def _default_axes(array: ArrayDescription) -> list[int]:
    """The axes of space. A flat image that is stored with a z of length 1 is all edge along that, so it is left out."""
    space = [axis for axis, spatial in enumerate(array.spatial) if spatial]
    extended = [axis for axis in space if array.shape[axis] > 1]
    return extended if array.knows_space and len(extended) >= 2 else space


def _stages(
    array: ArrayDescription, result: ArrayDescription, neighbourhood: Neighbourhood, own_operations: int, job: JobChain
) -> list[Stage]:
    """The step's stages. They read the source itself, or else what a first stage makes with the steps before."""
    layout, source = job.target.layout, job.sources[SOURCE]
    labeller = Labeller(Blocks(layout.shape, choose_block(layout)), neighbourhood, min_size=1, nodata=None)
    finder = WallFinder(labeller, result.dtype, keeps_labels=result.categorical)
    occurrence = job.names.count(job.names[-1])
    suffix = f" {occurrence}" if occurrence > 1 else ""
    if len(job.chain.operations) == own_operations and (source.is_intermediate or not job.selection):
        return hole_stages(finder, source, array.nodata, job, suffix)
    # The input is read twice, and must be the very same both times, on any device.
    target = Target(work_layout(layout, result.dtype), f"{WORK_FOLDER}/unfilled-{occurrence}")
    computation = job.chain if job.chain.operations else InputCopy()
    first = Stage(" ".join(job.names[:-1]) or "select", job.sources, computation, target, job.selection)
    return [first, *hole_stages(finder, target.source(job.output), result.nodata, job, suffix)]
