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
from tilewright.tasks.compute.arrays import Array, DType, limits
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.cuda.compiler import blocks, kernel
from tilewright.tasks.filters import windows
from tilewright.tasks.filters.operations import Cast, Composite, Median, Pointwise, Rescale, Separable, Threshold

_TYPES = {
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "float32": "float",
    "float64": "double",
}
_LONGEST_WEIGHTS = 49  # What fits in shared memory.
_LARGEST_MEDIAN = 125  # What fits in registers.
_DEPTH = 64


def fuse(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    fused: list[Operation] = []
    for operation in operations:
        last = fused[-1] if fused and isinstance(fused[-1], Fused) else None
        if isinstance(operation, Composite):
            fused.append(replace(operation, parts=tuple((*fuse([part]), part)[0] for part in operation.parts)))
        elif isinstance(operation, Cast) and operation.takes == operation.dtype:
            continue
        elif _is_pointwise(operation) and last:
            fused[-1] = replace(last, dtype=operation.dtype, after=(*last.after, operation))
        elif _is_pointwise(operation):
            fused.append(Fused(takes=operation.takes, dtype=operation.dtype, halo=operation.halo, after=(operation,)))
        elif _has_kernel(operation):
            assert isinstance(operation, Separable | Median)
            # A constant is padded before the kernel runs, so earlier steps must not be applied to it.
            before = last.after if last and last.core is None and operation.mode != "constant" else ()
            edge = {"halo": operation.halo, "mode": operation.mode, "cval": operation.cval}
            takes = fused.pop().takes if before else operation.takes
            fused.append(Fused(takes=takes, dtype=operation.dtype, before=before, core=operation, **edge))
        else:
            fused.append(operation)
    return tuple(fused)


def _has_types(operation: Operation) -> bool:
    return operation.takes.name in _TYPES and operation.dtype.name in _TYPES


def _is_pointwise(operation: Operation) -> bool:
    return isinstance(operation, Pointwise) and _has_types(operation)


def _has_kernel(operation: Operation) -> bool:
    if not isinstance(operation, Separable | Median) or not _has_types(operation):
        return False
    window = operation.window
    if len(window) < 2 or math.prod(window[:-3]) > 1:
        return False
    if isinstance(operation, Median):
        return math.prod(window) <= _LARGEST_MEDIAN and operation.takes.itemsize <= 4
    leading = operation.weights[:-3]
    plain = not operation.pads_each_pass and all(weights is None for weights in leading)
    return plain and operation.work == np.float32 and max(window) <= _LONGEST_WEIGHTS


@dataclass(frozen=True, kw_only=True, eq=False)
class Fused(Operation):
    before: tuple[Operation, ...] = ()
    core: Separable | Median | None = None
    after: tuple[Operation, ...] = ()

    def apply(self, tile: Array, context: Context) -> Array:
        core, launch = self.core, kernel("filters.cu", "filter", self._prelude)
        tile = cp.ascontiguousarray(core.used(tile) if core else tile)
        result = cp.empty(windows.shrunk(tile.shape, core.window) if core else tile.shape, self.dtype)
        if core is None:
            launch((min(blocks(tile.size, 1024), 1 << 16),), (256,), (tile, result, np.int64(tile.size)))
            return result
        shape: Shape = (1, *result.shape)
        batch, (depth, height, width) = shape[:-3], shape[-3:]
        threads, (dz, dy) = ((32, 4), (1, 4)) if isinstance(core, Median) else ((32, 8), (_DEPTH, 8 * self._rows))
        grid = math.prod(batch) * blocks(depth, dz) * blocks(height, dy) * blocks(width, 32)
        launch((grid,), threads, (tile, result, *map(np.int32, (depth, height, width))))
        return result

    @property
    def _rows(self) -> int:
        """Each thread keeps this many times the window's depth in registers."""
        return 4 if self.core is None or (1, *self.core.window)[-3] <= 25 else 2

    @cached_property
    def _prelude(self) -> str:
        core = self.core
        value = core.takes if core else self.takes
        filtered = np.dtype(np.float32) if isinstance(core, Separable) else value
        finish = [Cast(takes=filtered, dtype=core.dtype, halo=core.halo)] if core else []
        lines = [
            f"#define {type(core).__name__.upper() if core else 'POINTWISE'}",
            f"typedef {_TYPES[self.takes.name]} In;",
            f"typedef {_TYPES[value.name]} Value;",
            f"typedef {_TYPES[self.dtype.name]} Out;",
            _function("before", self.takes, self.before),
            _function("after", filtered, [*finish, *self.after]),
        ]
        if core:
            lines.append("constexpr int NZ = {}, NY = {}, NX = {};".format(*(1, *core.window)[-3:]))
        if isinstance(core, Separable):
            lines.append(f"constexpr int ROWS = {self._rows}, DEPTH = {_DEPTH};")
            for axis, weights in zip("ZYX", (None, *core.weights)[-3:], strict=True):
                taps = ", ".join(f"{float(np.float32(w))!r}f" for w in ([1] if weights is None else weights))
                lines.append(f"__device__ constexpr float W{axis}[] = {{{taps}}};")
        return "\n".join(lines)


def _function(name: str, takes: DType, operations: Sequence[Operation]) -> str:
    """CUDA source for these pointwise operations in turn."""
    body = []
    for i, operation in enumerate(operations):
        value, dtype = f"v{i}", operation.takes
        if isinstance(operation, Threshold):
            value = "1" if operation.floor is None else f"{value} > ({_TYPES[dtype.name]}){_double(operation.floor)}"
            dtype = operation.dtype
        elif isinstance(operation, Rescale):
            origin, scale, offset = map(_double, (operation.origin, operation.scale, operation.offset))
            body.append(f"double r{i} = __dadd_rn(__dmul_rn(__dadd_rn({value}, -{origin}), {scale}), {offset});")
            value, dtype = f"r{i}", np.dtype(np.float64)
            if operation.bounds:
                value = _clipped(value, *map(_double, operation.bounds))
        body.append(f"const {_TYPES[operation.dtype.name]} v{i + 1} = {_converted(value, dtype, operation.dtype)};")
    result = _TYPES[(operations[-1].dtype if operations else takes).name]
    return f"__device__ {result} {name}({_TYPES[takes.name]} v0) {{ {' '.join(body)} return v{len(operations)}; }}"


def _converted(value: str, takes: DType, dtype: DType) -> str:
    """As `arrays.convert`."""
    if dtype.kind != "f" and takes != dtype:
        low, high = limits(dtype)
        if takes.kind != "f":
            value = _clipped(f"(long long){value}", f"{low}LL", f"{high}LL")
        elif takes == np.float32 and dtype.itemsize < 4:
            value = f"({value} != {value} ? 0.f : {_clipped(f'rintf({value})', f'{low}.f', f'{high}.f')})"
        else:
            value = f"({value} != {value} ? 0. : {_clipped(f'rint((double){value})', f'{low}.', f'{high}.')})"
    return f"({_TYPES[dtype.name]})({value})"


def _clipped(value: str, low: str, high: str) -> str:
    """NaN stays NaN."""
    return f"({value} < {low} ? {low} : {value} > {high} ? {high} : {value})"


def _double(value: float) -> str:
    return f"__longlong_as_double((long long){int(np.float64(value).view(np.uint64))}ULL)"
