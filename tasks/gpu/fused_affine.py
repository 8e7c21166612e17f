"""`affine` and `deskew` as one kernel, where CuPy's calls would take some seventy."""

from dataclasses import dataclass, fields
from functools import cached_property

import cupy as cp
import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.cuda.compiler import count_blocks, load_kernel
from tilewright.tasks.cuda.streams import upload_table
from tilewright.tasks.filters.resampling import Affine
from tilewright.tasks.gpu.pointwise_source import C_TYPES, convert_source, has_c_types

_THREADS = 256
_MAX_INTERPOLATED_AXES = 4  # Each doubles the kernel's code.


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedAffine(Affine):
    """An `Affine` that affine.cu computes."""

    @classmethod
    def of(cls, operation: Operation) -> "FusedAffine | None":
        """The same operation, if it is an `Affine` without missing values that the kernel can do."""
        if not isinstance(operation, Affine) or operation.nodata is not None or not has_c_types(operation):
            return None
        if len(operation.interpolated_axes) > _MAX_INTERPOLATED_AXES:
            return None
        return cls(**{field.name: getattr(operation, field.name) for field in fields(operation)})

    def apply(self, tile: Array, context: Context) -> Array:
        result = cp.empty(context._result_box.shape, self.dtype)
        axes = upload_table(self._axes(tile.shape, context))
        outside = self.dtype.type(0 if self.outside is None else self.outside)
        arguments = axes, cp.ascontiguousarray(tile), result, np.int64(result.size), outside
        launch = load_kernel("affine.cu", "affine", self._prelude)
        launch((count_blocks(result.size, _THREADS),), (_THREADS,), arguments)
        return result

    def _axes(self, tile_shape: Shape, context: Context) -> Integers:
        """A row for each axis, with the fields of Axis in affine.cu."""
        box = context._result_box
        lengths = np.array([box.start, box.shape, context.origin, tile_shape, context.shape], np.int64).T
        rows = np.ascontiguousarray(np.column_stack([self.offset, self.matrix]), np.float64)
        return np.hstack([lengths, rows.view(np.int64)])

    @cached_property
    def _prelude(self) -> str:
        """The definitions that affine.cu needs."""
        constants = {
            "RANK": len(self.matrix),
            "ORDER": self.order,
            "INTERPOLATED": sum(1 << axis for axis in self.interpolated_axes),
            "IS_FLOAT": self.dtype.kind == "f",
            "HAS_OUTSIDE": self.outside is not None,
        }
        lines = [
            *(f"constexpr int {name} = {int(value)};" for name, value in constants.items()),
            f"typedef {C_TYPES[self.dtype.name]} Value; typedef {C_TYPES[self.work_dtype.name]} Work;",
            f"__device__ Value finish(Work value) {{ return {convert_source('value', self.work_dtype, self.dtype)}; }}",
        ]
        return "\n".join(lines)
