"""Operations that change how values are written, and not what they mean."""

from dataclasses import dataclass

from tilewright.tasks.compute.arrays import Array, array_module
from tilewright.tasks.compute.context import Context
from tilewright.tasks.filters.operations import Pointwise


@dataclass(frozen=True, kw_only=True, eq=False)
class Reinterpret(Pointwise):
    """Takes the bits of signed integers as unsigned ones of the same width, or the other way round."""

    def apply(self, tile: Array, context: Context | None) -> Array:
        return tile.astype(self.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class ReplaceNodata(Pointwise):
    """Converts to the same type or a floating one, and puts `replacement` wherever the input has one of `values`."""

    values: tuple[float, ...]
    replacement: float

    def apply(self, tile: Array, context: Context | None) -> Array:
        result = tile.astype(self.dtype)
        for value in self.values:
            missing = tile == self.input_dtype.type(value)
            array_module(tile).copyto(result, self.dtype.type(self.replacement), where=missing)
        return result
