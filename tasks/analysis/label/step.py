"""The `label` step: its parameters, and the stages that it adds to a job."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.values import whole_number
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.analysis.blocks import WORK
from tilewright.tasks.analysis.label.components import foreground
from tilewright.tasks.analysis.label.mask_labelling import Neighbourhood
from tilewright.tasks.analysis.label.stages import Labelling, label_stages
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.steps.builtin import Type, builtin_step
from tilewright.tasks.steps.checks import numeric_dtype
from tilewright.tasks.steps.step import JobChain, ResolvedStep, Setting


@builtin_step()
def label(
    setting: Setting, connectivity: int | Literal["full"] = 1, *, min_size: int = 1, dtype: Type = "uint32"
) -> ResolvedStep:
    """Numbers the connected non-zero cells 1 to N as SciPy does, less objects below min_size. It ends a chain."""
    array, numbers = setting.array, numeric_dtype(dtype)
    axes = sum(array.spatial)
    reach = axes if connectivity == "full" else whole_number("connectivity", connectivity, least=1)
    if reach > axes:
        raise RefusedError(f"connectivity is from 1, by faces, to {axes}, by corners too, but is {connectivity}.")
    if numbers.kind not in "iu":
        raise RefusedError(f"dtype must be an integer type, but is {numbers}.")
    min_size = max(whole_number("min_size", min_size, least=0), 1)
    parameters = {"connectivity": reach, "min_size": min_size, "dtype": numbers.name}
    identity = {"parameters": parameters, "spatial axes": list(array.spatial)}
    stages = functools.partial(_stages, array, Labelling(Neighbourhood(array.spatial, reach), min_size, numbers))
    return ResolvedStep(array.derived(numbers, categorical=True), (), identity, stages)


@dataclass(frozen=True, kw_only=True, eq=False)
class Foreground(Operation):
    """1 where an element is neither zero nor missing, and 0 elsewhere."""

    def constant(self, value: Any) -> Any:
        return self.apply(np.full(1, value), None)[0]

    def apply(self, tile: Array, context: Context | None) -> Array:
        return foreground(tile, self.nodata).astype(self.dtype)


def _stages(array: ArrayDescription, labelling: Labelling, job: JobChain) -> list[Stage]:
    """Labels the source itself, or else a mask that a first stage makes with the steps before `label`."""
    operations, place = job.chain.operations, (job.output, job.target, job.selection)
    if not operations and not job.selection:
        return label_stages(labelling, job.sources[SOURCE], array.nodata, *place)
    # Labelling reads its input twice, and must find the very same elements both times, on any device.
    binary = np.dtype(np.uint8)
    if not array.binary:
        operations += (Foreground(takes=array.dtype, dtype=binary, halo=(0,) * len(array.shape), nodata=array.nodata),)
    layout = replace(derive_layout(job.target.layout, binary, compressor="blosc", zarr_format=3), fill=b"\0")
    name, chain = " ".join(job.names[:-1]) or "select", replace(job.chain, operations=operations)
    mask = Stage(name, job.sources, chain, Target(layout, f"{WORK}/foreground"), job.selection)
    return [mask, *label_stages(labelling, mask.target.source(job.output), None, *place)]
