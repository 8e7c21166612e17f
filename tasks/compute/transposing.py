"""Puts the axes of a tile, or of a whole stage's result, in another order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.target import Target
from tilewright.tasks.compute.arrays import Array, DType
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import Computation, Evaluate
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Operation


@dataclass(frozen=True, kw_only=True, eq=False)
class Transpose(Operation):
    """Permutes axes as its `regrid` says. Any that it drops must have length 1. The result is a view of the tile."""

    regrid: Regrid

    @classmethod
    def of(cls, dtype: DType, regrid: Regrid) -> "Transpose":
        """The operation that permutes an array of `dtype`."""
        return cls(input_dtype=dtype, dtype=dtype, halo=(0,) * regrid.rank, regrid=regrid)

    def apply(self, tile: Array, context: Context | None) -> Array:
        return self.regrid.permute(tile).reshape(self.regrid.shape(tile.shape))

    def constant_result(self, value: Any) -> Any:
        return value


def transposed_stage(stage: Stage, regrid: Regrid, target: Target, selection: Selection | None) -> Stage:
    """The stage that computes the same values and permutes their axes. `target` and `selection` have the new order."""
    layout, computation = stage.target.layout, stage.computation
    transpose = Transpose.of(layout.dtype, regrid)
    if isinstance(computation, Chain):
        computation = replace(computation, operations=(*computation.operations, transpose))
    else:
        computation = _Transposed(computation, layout.shape, transpose)
    multiple = stage.tile_multiple and regrid.map_axes(stage.tile_multiple, lambda axis: 1)
    return replace(
        stage, computation=computation, target=target, selection=selection, tile_multiple=multiple, reordering=regrid
    )


@dataclass(frozen=True)
class _Transposed(Computation):
    """A computation that is no chain, such as the last of `label`, followed by a `Transpose`."""

    inner: Computation
    inner_shape: Shape  # The shape of its result.
    transpose: Transpose

    @property
    def splittable(self) -> bool:
        return self.inner.splittable

    @property
    def expansion(self) -> float:
        return self.inner.expansion

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return self.inner.working_bytes(self._inner_box(box), itemsizes)

    def result_axes(self, name: str) -> tuple[int | None, ...]:
        places = self.transpose.regrid.result_axes
        inner_axes = self.inner.result_axes(name) or range(len(places))
        return tuple(None if axis is None else places[axis] for axis in inner_axes)

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        return self.inner.reach(name, self.transpose.regrid.result_axes.index(axis), spans)

    def constant_result(self, value: Any) -> Any:
        return self.inner.constant_result(value)

    def start(self, device: Device) -> Evaluate:
        evaluate = self.inner.start(device)
        return lambda box, read, run: self.transpose.apply(evaluate(self._inner_box(box), read, run), None)

    def _inner_box(self, box: Box) -> Box:
        return self.transpose.regrid.input_box(box, self.inner_shape)
