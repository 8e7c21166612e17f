"""Replaces operations by the kernels of filters.cu wherever those apply.

The choice never depends on a tile's shape, and a folded step does the arithmetic that it would do
alone, so neither tiling nor chaining changes a bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cupy as cp
import numpy as np

from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array, DType, integer_range
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.cuda.compiler import count_blocks, load_kernel
from tilewright.tasks.filters import windows
from tilewright.tasks.filters.operations import Cast, Composite, Median, Pointwise, Rescale, Separable, Threshold

_C_TYPES = {
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "float32": "float",
    "float64": "double",
}
_MAX_SEPARABLE_WINDOW = 49  # The longest window along one axis that fits in shared memory.
_MAX_MEDIAN_WINDOW = 125  # The most elements of a window that fit in registers.
_DEPTH = 64  # The planes along z that one block of a separable filter writes.


def fuse(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """The same operations, with each run that one kernel can do replaced by a `Fused`. Casts to the same type go."""
    fused: list[Operation] = []
    for operation in operations:
        previous = fused[-1] if fused and isinstance(fused[-1], Fused) else None
        if isinstance(operation, Composite):
            # Each part is fused by itself. One that fusing would remove is kept as it is.
            fused.append(replace(operation, parts=tuple((*fuse([part]), part)[0] for part in operation.parts)))
        elif isinstance(operation, Cast) and operation.input_dtype == operation.dtype:
            continue
        elif _is_pointwise(operation) and previous:
            fused[-1] = replace(previous, dtype=operation.dtype, after=(*previous.after, operation))
        elif _is_pointwise(operation):
            fused.append(
                Fused(input_dtype=operation.input_dtype, dtype=operation.dtype, halo=operation.halo, after=(operation,))
            )
        elif _has_kernel(operation):
            assert isinstance(operation, Separable | Median)
            # A constant is padded before the kernel runs, so earlier steps must not be applied to it.
            before = previous.after if previous and previous.core is None and operation.mode != "constant" else ()
            padding = {"halo": operation.halo, "mode": operation.mode, "cval": operation.cval}
            takes = fused.pop().input_dtype if before else operation.input_dtype
            fused.append(Fused(input_dtype=takes, dtype=operation.dtype, before=before, core=operation, **padding))
        else:
            fused.append(operation)
    return tuple(fused)


def _has_supported_types(operation: Operation) -> bool:
    return operation.input_dtype.name in _C_TYPES and operation.dtype.name in _C_TYPES


def _is_pointwise(operation: Operation) -> bool:
    """Whether an operation works on each value alone, in types that the kernels have."""
    return isinstance(operation, Pointwise) and _has_supported_types(operation)


def _has_kernel(operation: Operation) -> bool:
    """Whether an operation is a filter that filters.cu can do."""
    if not isinstance(operation, Separable | Median) or not _has_supported_types(operation):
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
        """The rows that a thread of a separable filter writes. For each it keeps the window's depth in registers."""
        return 4 if self.core is None or (1, *self.core.window)[-3] <= 25 else 2

    @cached_property
    def _prelude(self) -> str:
        """The types, constants and functions that filters.cu needs to become this kernel."""
        core = self.core
        value_type = core.input_dtype if core else self.input_dtype
        filtered_type = np.dtype(np.float32) if isinstance(core, Separable) else value_type
        final_cast = [Cast(input_dtype=filtered_type, dtype=core.dtype, halo=core.halo)] if core else []
        lines = [
            f"#define {type(core).__name__.upper() if core else 'POINTWISE'}",
            f"typedef {_C_TYPES[self.input_dtype.name]} In;",
            f"typedef {_C_TYPES[value_type.name]} Value;",
            f"typedef {_C_TYPES[self.dtype.name]} Out;",
            _pointwise_source("before", self.input_dtype, self.before),
            _pointwise_source("after", filtered_type, [*final_cast, *self.after]),
        ]
        if core:
            lines.append("constexpr int NZ = {}, NY = {}, NX = {};".format(*(1, *core.window)[-3:]))
        if isinstance(core, Separable):
            lines.append(f"constexpr int ROWS = {self._rows_per_thread}, DEPTH = {_DEPTH};")
            for axis, weights in zip("ZYX", (None, *core.weights)[-3:], strict=True):
                taps = ", ".join(f"{float(np.float32(w))!r}f" for w in ([1] if weights is None else weights))
                lines.append(f"__device__ constexpr float W{axis}[] = {{{taps}}};")
        return "\n".join(lines)


def _pointwise_source(name: str, takes: DType, operations: Sequence[Operation]) -> str:
    """The CUDA source of a function that applies these pointwise operations in turn."""
    body = []
    for i, operation in enumerate(operations):
        value, dtype = f"v{i}", operation.input_dtype
        if isinstance(operation, Threshold):
            value = (
                "1"
                if operation.floor is None
                else f"{value} > ({_C_TYPES[dtype.name]}){_double_literal(operation.floor)}"
            )
            dtype = operation.dtype
        elif isinstance(operation, Rescale):
            origin, scale, offset = map(_double_literal, (operation.origin, operation.scale, operation.offset))
            body.append(f"double r{i} = __dadd_rn(__dmul_rn(__dadd_rn({value}, -{origin}), {scale}), {offset});")
            value, dtype = f"r{i}", np.dtype(np.float64)
            if operation.bounds:
                value = _clip_source(value, *map(_double_literal, operation.bounds))
        body.append(
            f"const {_C_TYPES[operation.dtype.name]} v{i + 1} = {_convert_source(value, dtype, operation.dtype)};"
        )
    result = _C_TYPES[(operations[-1].dtype if operations else takes).name]
    return f"__device__ {result} {name}({_C_TYPES[takes.name]} v0) {{ {' '.join(body)} return v{len(operations)}; }}"


def _convert_source(value: str, takes: DType, dtype: DType) -> str:
    """A CUDA expression that converts as `arrays.convert` does. To integers it rounds and clips, and NaN is 0."""
    if dtype.kind != "f" and takes != dtype:
        low, high = integer_range(dtype)
        if takes.kind != "f":
            value = _clip_source(f"(long long){value}", f"{low}LL", f"{high}LL")
        elif takes == np.float32 and dtype.itemsize < 4:
            value = f"({value} != {value} ? 0.f : {_clip_source(f'rintf({value})', f'{low}.f', f'{high}.f')})"
        else:
            value = f"({value} != {value} ? 0. : {_clip_source(f'rint((double){value})', f'{low}.', f'{high}.')})"
    return f"({_C_TYPES[dtype.name]})({value})"


def _clip_source(value: str, low: str, high: str) -> str:
    """A CUDA expression that clips a value. NaN stays NaN."""
    return f"({value} < {low} ? {low} : {value} > {high} ? {high} : {value})"


def _double_literal(value: float) -> str:
    """A CUDA expression for exactly this double, by its bits."""
    return f"__longlong_as_double((long long){int(np.float64(value).view(np.uint64))}ULL)"
