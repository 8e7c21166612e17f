"""The base of all operations. A step resolves to one or more of them for a given array."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.tasks.compute.arrays import Array, DType, work_type
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.device import Device

Mode = Literal["reflect", "constant", "nearest", "mirror", "wrap"]
Kernel = Callable[[Array, Mapping[str, Array], Context], Array]


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """Maps a tile with its halo to values of `dtype`.

    With a `mode` the halo is padded at the array's edge; without one it stops there.
    """

    takes: DType
    dtype: DType
    halo: Shape
    mode: Mode | None = None
    cval: Any = 0
    inputs: tuple[str, ...] = ()  # Further arrays, given with the same extent as the tile.
    tile: Shape | None = None  # Set if the result depends on the tiling.
    trims: bool = True  # The result has no halo. Otherwise it has the extent of the tile.
    position: int = 0  # Of its step in the job.
    nodata: float | None = None  # Of what it takes.
    regrid: Regrid | None = None  # Set if the result has other axes or lengths, or `reads` is its own.
    inner: float = 1.0  # The cells that it works on, for each of its result.
    caches_predictions: bool = False  # It uses the worker's prediction cache.
    runs_ahead: bool = False  # It has so many launches that a GPU would idle at each tile's start.

    def reads(self, axis: int, spans: Spans, length: int) -> Spans:
        """With a `regrid`: for spans of the result along an axis, the cells that it is given of the input's `length`.

        They begin where a cell of the result does, and may stick out of the array.
        """
        assert self.regrid
        origin, scale, *_ = self.regrid.axes[axis]
        assert origin is not None
        made, taken = scale.as_integer_ratio()
        halo = -(-self.halo[origin] // taken)
        return (spans[0] // made - halo) * taken, (-(-spans[1] // made) + halo) * taken

    def start(self, device: Device) -> Kernel:
        """Called on each worker, for each stage."""

        def kernel(tile: Array, inputs: Mapping[str, Array], context: Context) -> Array:
            with np.errstate(all="ignore"):  # NaN and overflow have a defined result here.
                return self.apply(tile, context)

        return kernel

    def apply(self, tile: Array, context: Context) -> Array:
        raise NotImplementedError

    def constant(self, value: Any) -> Any:
        """The result where every cell has this value, if that is sure to the bit on every device. Otherwise None."""
        return None

    @property
    def work(self) -> DType:
        return work_type(self.takes, self.dtype)

    @property
    def pads_itself(self) -> bool:
        """Whether it can take a tile without its padding, and the indices that pad it in `context._indices`."""
        return False

    def scratch_bytes(self, given: int, result: int) -> int:
        """The memory that it takes besides its tile and its result, which have so many elements. An estimate."""
        return 0


def extent(operation: Operation, box: Box, shape: Shape) -> Box:
    """The tile that an operation is given in order to compute `box`."""
    if operation.regrid:
        spans = (
            (0, length)
            if axis is None
            else operation.reads(axis, (np.array(box.start[axis]), np.array(box.stop[axis])), length)
            for axis, length in zip(operation.regrid.followers, shape, strict=True)
        )
        grown = Box(*(tuple(map(int, edges)) for edges in zip(*spans, strict=True)))
    else:
        grown = box.grown(operation.halo)
    return grown if operation.mode else grown.clipped(shape)
