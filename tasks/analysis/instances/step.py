"""A task with `instances=True`: its declarations, its tile, and the stages that it adds to a job.

One number as its halo is for the axes of space, and all slices along the others share one numbering. The task may
return any integer type. The output is uint32 unless it declares a `dtype`, and the job fails if the objects outnumber
that. The tile need not align with the chunks, and depends neither on the device nor on the memory.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.errors import RefusedError, WrongResultError
from tilewright.core.grid import Shape
from tilewright.core.validation import per_axis, whole_number, whole_numbers
from tilewright.storage.arrays.regrid import Regrid
from tilewright.tasks.analysis.instances.stages import instance_stages
from tilewright.tasks.compute.arrays import DType
from tilewright.tasks.steps.checks import per_spatial_axis
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.steps.task import Task, UserOperation

# The default tile's length, by the number of axes that objects extend along. It is part of a job, so neither the device
# nor the memory may decide it, nor the array's shape, which may grow.
_TILE_LENGTHS = {1: 1 << 20, 2: 1024, 3: 128}
_SHORTEST_TILE = 32  # With more axes.
_HALOS_PER_TILE = 4  # A default tile is at least so many halos long, or most of the work would be on halos.
_NEEDS_HALO = (
    "instances=True needs a halo, in which neighbouring tiles' objects are matched. "
    "Declare about the diameter of an object, such as halo=32."
)


class InstanceTask(Task, kind="instances"):
    """A task that returns labels of objects, numbered any way in each tile."""

    @classmethod
    def completed(cls, declared: dict[str, Any]) -> dict[str, Any]:
        if declared["halo"] is None:
            raise RefusedError(_NEEDS_HALO)
        unsuited = {
            "mode": declared["mode"] is not None,
            "add_axes": declared["add_axes"] is not None,
            "nodata": declared.get("nodata") is not None,
            "labels": declared["labels"] is False,
            "tolerance": declared["tolerance"] != 0,
        }
        if name := next((name for name, is_declared in unsuited.items() if is_declared), None):
            raise RefusedError(
                f"instances=True takes no {name}=. The task returns one label for each pixel of its tile, "
                "with 0 for background. Leave that out."
            )
        dtype = "uint32" if declared["dtype"] is None else declared["dtype"]
        return {"min_size": 1} | declared | {"dtype": dtype, "labels": True, "nodata": None}

    def _finished(self, step: ResolvedStep, declared: Mapping[str, Any], step_input: StepInput) -> ResolvedStep:
        *decoding, operation = step.operations
        array = step_input.array
        regrid = operation.regrid or Regrid.identity(len(array.shape))
        if declared["halo"] is None:
            raise RefusedError(_NEEDS_HALO)
        given_halo = whole_numbers("halo", per_spatial_axis("halo", declared["halo"], array, neutral=0), least=0)
        halos = zip(regrid.map_axes(given_halo, lambda axis: 0), regrid.axes, strict=True)
        halo = tuple(math.ceil(length * axis.scale) for length, axis in halos)  # In pixels of the result.
        if not any(halo):
            raise RefusedError(_NEEDS_HALO)
        tile = _tile(halo, step_input.tile)
        min_size = max(whole_number("min_size", declared["min_size"], least=0), 1)
        segmenting = replace(_Segmenting(**vars(operation)), halo=given_halo, tile=tile)
        identity = step.identity | {"halo": list(given_halo), "tile": list(tile), "instances": {"min_size": min_size}}
        stages = functools.partial(instance_stages, tile, halo, min_size)
        return replace(step, operations=(*decoding, segmenting), identity=identity, stages=stages)


def _tile(halo: Shape, asked: Shape | int | None) -> Shape:
    """The task's tile. It is one slice thick along an axis with no halo, where any other seam would cut objects."""
    if asked is None:
        length = _TILE_LENGTHS.get(sum(map(bool, halo)), _SHORTEST_TILE)
        asked = tuple(max(length, _SHORTEST_TILE * math.ceil(_HALOS_PER_TILE * n / _SHORTEST_TILE)) for n in halo)
    return tuple(length if n else 1 for length, n in zip(per_axis("--tile", asked, len(halo)), halo, strict=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Segmenting(UserOperation):
    """Calls an instance task. Its `dtype` is that of the final numbers, so it may return any integers."""

    def _require_dtype(self, returned: DType) -> None:
        if returned.kind not in "iu":
            raise WrongResultError(
                f"{self.name} returned {returned}, but with instances=True it must return integers: a label for each "
                "object, and 0 for background. Convert the result, or number a mask's objects with ndi.label."
            )
