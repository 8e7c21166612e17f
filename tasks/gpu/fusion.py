"""Replaces operations by the kernels of filters.cu and affine.cu wherever those apply.

The choice never depends on a tile's shape, and a folded step does the arithmetic that it would do
alone, so neither tiling nor chaining changes a bit.

A fused filter leaves missing values out in the same kernel, by filtering their mask beside the values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cupy as cp
import numpy as np

from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.cuda.compiler import count_blocks, load_kernel
from tilewright.tasks.filters import windows
from tilewright.tasks.filters.masking import Masked
from tilewright.tasks.filters.operations import Cast, Composite, Median, Separable
from tilewright.tasks.gpu.fused_affine import FusedAffine
from tilewright.tasks.gpu.pointwise_source import (
    C_TYPES,
    convert_source,
    function_source,
    has_c_types,
    has_source,
    mark_source,
    missing_source,
)

_MAX_SEPARABLE_WINDOW = 49  # The longest window along one axis that fits in shared memory.
_MAX_MEDIAN_WINDOW = 125  # The most elements of a window that fit in registers.
_MAX_RUNNING_SUMS = 100  # The most that a thread keeps in registers.
_DEPTH = 64  # The planes along z that one block of a separable filter writes.


def fuse(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """The same operations, with each run that one kernel can do replaced by a `Fused`. Casts to the same type go."""
    fused: list[Operation] = []
    for operation in operations:
        previous = fused[-1] if fused and isinstance(fused[-1], Fused) else None
        if isinstance(operation, Cast) and operation.input_dtype == operation.dtype:
            continue
        if has_source(operation) and previous:
            fused[-1] = replace(previous, dtype=operation.dtype, after=(*previous.after, operation))
        elif has_source(operation):
            fused.append(
                Fused(input_dtype=operation.input_dtype, dtype=operation.dtype, halo=operation.halo, after=(operation,))
            )
        elif _has_kernel(core := operation.original if isinstance(operation, Masked) else operation):
            assert isinstance(core, Separable | Median)
            # A constant is padded before the kernel runs, so earlier steps must not be applied to it.
            before = previous.after if previous and previous.core is None and operation.mode != "constant" else ()
            fused.append(
                Fused(
                    input_dtype=fused.pop().input_dtype if before else operation.input_dtype,
                    dtype=operation.dtype,
                    halo=operation.halo,
                    mode=operation.mode,
                    cval=operation.cval,
                    before=before,
                    core=core,
                    masking=operation if isinstance(operation, Masked) else None,
                )
            )
        elif isinstance(operation, Composite):
            # Each part is fused by itself. One that fusing would remove is kept as it is.
            fused.append(replace(operation, parts=tuple((*fuse([part]), part)[0] for part in operation.parts)))
        else:
            fused.append(FusedAffine.of(operation) or operation)
    return tuple(fused)


def _has_kernel(operation: Operation) -> bool:
    """Whether an operation is a filter that filters.cu can do."""
    if not isinstance(operation, Separable | Median) or not has_c_types(operation):
        return False
    window = operation.window
    if len(window) < 2 or math.prod(window[:-3]) > 1:
        return False
    if isinstance(operation, Median):
        return math.prod(window) <= _MAX_MEDIAN_WINDOW and operation.input_dtype.itemsize <= 4
    leading = operation.weights[:-3]
    is_plain = not operation.pads_each_pass and all(weights is None for weights in leading)
    return is_plain and operation.work_dtype == np.float32 and max(window) <= _MAX_SEPARABLE_WINDOW


@dataclass(frozen=True, kw_only=True, eq=False)
class Fused(Operation):
    """One kernel of filters.cu: a filter with the pointwise operations around it, or pointwise operations alone."""

    before: tuple[Operation, ...] = ()  # Pointwise operations on each value that is read.
    core: Separable | Median | None = None  # The filter, if there is one.
    masking: Masked | None = None  # The filter with its no-data values, if it leaves missing values out.
    after: tuple[Operation, ...] = ()  # Pointwise operations on each value that is written.

    def apply(self, tile: Array, context: Context) -> Array:
        core = self.core
        launch = load_kernel("filters.cu", "filter", self._prelude)
        tile = cp.ascontiguousarray(core.crop_to_windows(tile) if core else tile)
        result = cp.empty(windows.filtered_shape(tile.shape, core.window) if core else tile.shape, self.dtype)
        if core is None:
            launch((min(count_blocks(tile.size, 1024), 1 << 16),), (256,), (tile, result, np.int64(tile.size)))
            return result
        shape: Shape = (1, *result.shape)
        batch, (depth, height, width) = shape[:-3], shape[-3:]
        # A block of threads writes a box of dz x dy x 32. These must agree with filters.cu.
        if isinstance(core, Median):
            threads = (32, 4)
            dz, dy = 1, 4
        else:
            threads = (32, 8)
            dz, dy = _DEPTH, 8 * self._rows_per_thread
        grid = math.prod(batch) * count_blocks(depth, dz) * count_blocks(height, dy) * count_blocks(width, 32)
        launch((grid,), threads, (tile, result, *map(np.int32, (depth, height, width))))
        return result

    @property
    def _rows_per_thread(self) -> int:
        """The rows that a thread of a separable filter writes: as many as it has registers for their running sums."""
        assert self.core
        sums_per_row = (1, *self.core.window)[-3] * (2 if self.masking else 1)
        return next(rows for rows in (4, 2, 1) if rows * sums_per_row <= _MAX_RUNNING_SUMS)

    @cached_property
    def _prelude(self) -> str:
        """The types, constants and functions that filters.cu needs to become this kernel."""
        core = self.core
        value_type = core.input_dtype if core else self.input_dtype
        lines = [
            f"#define {type(core).__name__.upper() if core else 'POINTWISE'}",
            f"typedef {C_TYPES[self.input_dtype.name]} In;",
            f"typedef {C_TYPES[value_type.name]} Value;",
            f"typedef {C_TYPES[self.dtype.name]} Out;",
            function_source("before", self.input_dtype, self.before),
            function_source("after", core.dtype if core else value_type, self.after),
        ]
        if core:
            lines += _filter_source(core, self.masking)
        if isinstance(core, Separable):
            lines.append(f"constexpr int ROWS = {self._rows_per_thread}, DEPTH = {_DEPTH};")
            lines.append(f"constexpr bool AVERAGES = {'false' if core.gain is None else 'true'};")
            lines.append(f"constexpr float GAIN = {_float_literal(core.gain or 0)};")
            for axis, weights in zip("ZYX", (None, *core.weights)[-3:], strict=True):
                taps = ", ".join(map(_float_literal, [1] if weights is None else weights))
                lines.append(f"__device__ constexpr float W{axis}[] = {{{taps}}};")
        return "\n".join(lines)


def _filter_source(core: Separable | Median, masking: Masked | None) -> list[str]:
    """A filter's window, its test for a missing value, and the function that converts and marks its result."""
    filtered_type = np.dtype(np.float32) if isinstance(core, Separable) else core.input_dtype
    missing = missing_source("value", core.input_dtype, masking.nodata) if masking else "false"
    marked = mark_source("result", "missing", core.dtype, masking.output_nodata) if masking else "result"
    result_type = C_TYPES[core.dtype.name]
    return [
        "constexpr int NZ = {}, NY = {}, NX = {};".format(*(1, *core.window)[-3:]),
        f"constexpr bool MASKED = {'true' if masking else 'false'};",
        f"__device__ bool is_missing(Value value) {{ return {missing}; }}",
        f"__device__ {result_type} finish({C_TYPES[filtered_type.name]} filtered, bool missing) {{",
        f"    const {result_type} result = {convert_source('filtered', filtered_type, core.dtype)};",
        f"    return {marked};",
        "}",
    ]


def _float_literal(value: float) -> str:
    return f"{float(np.float32(value))!r}f"
