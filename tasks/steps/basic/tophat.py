"""The `tophat` step: an array less its opening."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.grid import Box
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array, DType, array_module, convert
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.operation import Kernel, Mode, Operation
from tilewright.tasks.filters.masking import is_missing, mark_missing
from tilewright.tasks.steps.basic.filter_step import result_nodata
from tilewright.tasks.steps.basic.filters import opening
from tilewright.tasks.steps.builtin import DTypeLike, Sizes, builtin_step
from tilewright.tasks.steps.checks import numeric_dtype
from tilewright.tasks.steps.step import ResolvedStep, StepInput


@dataclass(frozen=True, kw_only=True, eq=False)
class Tophat(Operation):
    """Subtracts a tile's opening from it. The opening pads the tile's edges, which matters only at the array's."""

    opening: Chain
    output_nodata: float | None  # What marks a missing element of the result. None stands for 0.

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        filtering = max(operation.scratch_bytes(input_size, input_size) for operation in self.opening.operations)
        return 2 * input_size * self.input_dtype.itemsize + max(filtering, 24 * result_size)

    def constant_result(self, value: Any) -> Any:
        if self.nodata is not None and is_missing(np.asarray(value), self.nodata):
            return self.dtype.type(self.output_nodata or 0)
        is_flat = self.opening.constant_result(value) == value and np.isfinite(value)
        return self.dtype.type(0) if is_flat and self.output_nodata != 0 else None

    def start(self, device: Device) -> Kernel:
        def kernel(tile: Array, inputs: Mapping[str, Array], context: Context) -> Array:
            box = context._result_box
            own = Box(*(tuple(a - b for a, b in zip(edge, context.origin, strict=True)) for edge in box))
            chain = replace(self.opening, source_description=replace(self.opening.source_description, shape=tile.shape))
            opened = chain.start(device)(own, lambda name, part: tile[part.slices()].copy(), context._run)
            with np.errstate(all="ignore"):
                values = _difference(tile[own.slices()], opened, self.dtype)
            if self.nodata is None:
                return values
            return mark_missing(values, is_missing(tile[own.slices()], self.nodata), self.output_nodata)

        return kernel


def _difference(values: Array, opened: Array, dtype: DType) -> Array:
    """`values - opened` as `dtype`. Between integers it is exact, and never below 0."""
    if values.dtype.kind == "f":
        wide = np.result_type(values.dtype, dtype)
        return convert(values.astype(wide, copy=False) - opened, dtype)
    unsigned = np.dtype(f"u{values.dtype.itemsize}")  # Which holds any difference of signed values.
    return convert(values.astype(unsigned) - array_module(values).minimum(opened, values).astype(unsigned), dtype)


@builtin_step()
def tophat(
    step_input: StepInput, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> ResolvedStep:
    """White top-hat by a box: removes the background, and keeps bright features that are smaller than the box.

    size: the box's side in pixels, which should exceed the features to keep. One number is for every axis of space. Or
        give one for each axis, or by name, as in z:1,y:25,x:25.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.

    It is SciPy's white_tophat, but an integer result is clipped to its type, and is never below 0.
    """
    array = step_input.array
    opened = opening.resolve({"size": size, "mode": mode, "cval": cval}, step_input)
    result_dtype = array.dtype if dtype is None else numeric_dtype(dtype)
    nodata = None if array.nodata is None else result_nodata(step_input, result_dtype, keeps_units=False)
    operation = Tophat(
        input_dtype=array.dtype,
        dtype=result_dtype,
        halo=tuple(2 * halo for halo in opened.operations[0].halo),
        mode="wrap" if mode == "wrap" else None,
        nodata=array.nodata,
        opening=Chain(ArrayDescription(array.shape, array.dtype, array.axes, array.types), opened.operations),
        output_nodata=nodata,
    )
    identity = {"parameters": opened.identity["parameters"] | {"dtype": result_dtype.name}}
    return ResolvedStep(array.derived(result_dtype, nodata=nodata), (operation,), identity)
