"""The base of all operations. A step resolves to one or more of them for a given array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.tasks.compute.arrays import Array, DType, work_dtype_for
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.reach import only_box, parts_of

Mode = Literal["reflect", "constant", "nearest", "mirror", "wrap"]  # The ways to pad an edge, as SciPy names them.
# Computes an operation from its tile, the tiles of its further inputs by name, and the context.
Kernel = Callable[[Array, Mapping[str, Array], Context], Array]


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """Maps a tile with its halo to values of `dtype`.

    With a `mode` the halo is padded at the array's edge; without one it stops there.
    """

    input_dtype: DType
    dtype: DType  # The result's type.
    halo: Shape  # How far it reads to either side, along each axis.
    mode: Mode | None = None
    cval: Any = 0  # The value that the mode "constant" pads with.
    inputs: tuple[str, ...] = ()  # The names of further arrays, which are given with the same extent as the tile.
    # For those with other axes than the tile, the tile's axis that each stored one runs along, or None for one of
    # length 1 that runs along none. They are given with a length of 1 along the tile's other axes.
    moved_inputs: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    tile: Shape | None = None  # The shape of its tiles. Set only if the result depends on the tiling.
    owns_tile: bool = False  # It chose that shape itself, whatever --tile says.
    trims_halo: bool = True  # The result has no halo. Otherwise it has the extent of the tile.
    position: int = 0  # Its step's position in the job.
    nodata: float | None = None  # The input's no-data value.
    regrid: Regrid | None = None  # Set if the result has other axes or lengths, or if `input_spans` is overridden.
    expansion: float = 1.0  # The elements that it works on, for each element of its result.
    caches_predictions: bool = False  # It uses the worker's prediction cache.
    shape_dependent_axes: tuple[int, ...] = ()  # Those whose length may affect its result far from their ends.
    runs_ahead: bool = False  # It has so many launches that a GPU would idle at each tile's start.

    def input_spans(self, axis: int, spans: Spans, length: int) -> Spans:
        """For spans of the result along an axis, the spans that it is given of the input's axis, of `length`.

        It applies only with a `regrid`. The spans begin where an element of the result does, and may stick out of the
        array.
        """
        assert self.regrid
        result_axis = self.regrid.axes[axis]
        assert result_axis.origin is not None
        # Each group of `taken` elements of the input gives `made` of the result, and is read whole.
        made, taken = result_axis.scale.as_integer_ratio()
        halo_groups = -(-self.halo[result_axis.origin] // taken)
        start_group, stop_group = spans[0] // made, -(-spans[1] // made)
        return (start_group - halo_groups) * taken, (stop_group + halo_groups) * taken

    def start(self, device: Device) -> Kernel:
        """Returns the kernel that computes it on a device. Called on each worker, for each stage."""

        def kernel(tile: Array, inputs: Mapping[str, Array], context: Context) -> Array:
            with np.errstate(all="ignore"):  # NaN and overflow have a defined result here.
                return self.apply(tile, context)

        return kernel

    def apply(self, tile: Array, context: Context) -> Array:
        """Computes the result for one tile. An operation overrides either this or `start`."""
        raise NotImplementedError

    def input_axes(self, name: str, rank: int) -> tuple[int | None, ...]:
        """For each stored axis of an input, the axis of the tile that it runs along."""
        return self.moved_inputs.get(name) or tuple(range(rank))

    def decode_input(self, name: str, values: Array) -> Array:
        """Stored values of a further input, as the operation is to be given them. They are padded afterwards."""
        return values

    def constant_result(self, value: Any) -> Any:
        """The result where every element has this value, if that is sure to the bit on every device. Otherwise None."""
        return None

    @property
    def work_dtype(self) -> DType:
        """The floating type that it computes in."""
        return work_dtype_for(self.input_dtype, self.dtype)

    @property
    def commutes_with_scaling(self) -> bool:
        """Whether scaling its input by a positive number, and shifting it, does just that to its result."""
        return False

    @property
    def pads_itself(self) -> bool:
        """Whether it can take a tile without its padding, and the indices that pad it in `context._pad_indices`."""
        return False

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        """An estimate of the memory that it takes besides its tile and its result, which have so many elements."""
        return 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Remapping(Operation):
    """An operation that takes each element from another place, as a crop or a rotation does. It has no halo."""

    regrid: Regrid = field()  # Required here, unlike in the base class.

    @property
    def density(self) -> float:
        """About how many elements of the input lie within the reach of each element of the result."""
        raise NotImplementedError

    def input_boxes(self, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        """For boxes of the result, those that it is given of an input of `shape`. All lie within their arrays.

        None may be empty, and that of a box must hold those of its parts.
        """
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class Folding(Operation):
    """An operation that drops axes by combining the elements along them, and can do so in several passes."""

    folded_axes: tuple[int, ...]  # The axes of its input that it drops, in the order in which it folds them.
    factors: Shape | None = None  # Set if it only shrinks them so much, as the first operation of a `split`.

    def split(self, factors: Shape) -> tuple[Operation, "Folding"]:
        """An operation that shrinks the folded axes by these powers of two, and one that does the rest.

        Together they give the very same result, if each axis is folded whole before the next is begun. The result of
        the first has a new leading axis, for its partial results, and then all the axes of the data.
        """
        raise NotImplementedError


def input_box(operation: Operation, box: Box, shape: Shape) -> Box:
    """The tile of an input of this shape that an operation is given in order to compute `box`."""
    if isinstance(operation, Remapping):
        return only_box(operation.input_boxes(parts_of(box, box.shape, box.stop), shape))
    if operation.regrid:
        starts, stops = [], []
        for axis, length in zip(operation.regrid.result_axes, shape, strict=True):
            if axis is None:
                starts.append(0)
                stops.append(length)
            else:
                span = np.array(box.start[axis]), np.array(box.stop[axis])
                start, stop = operation.input_spans(axis, span, length)
                starts.append(int(start))
                stops.append(int(stop))
        tile = Box(tuple(starts), tuple(stops))
    else:
        tile = box.grown(operation.halo)
    return tile if operation.mode else tile.clipped(shape)
