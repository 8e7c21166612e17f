"""What a stage computes, and what that needs of each input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Shape
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.reach import whole_axis

SOURCE = "source"  # The name of a stage's main input.

# Reads a box of the named input, as a fresh copy. Of tables it gives an iterator in C order, which reads as it goes.
Read = Callable[[str, Box], Any]
# Computes a box of a stage's result: an array, or for a stage that makes tables an iterable of them in C order.
# It must read all that is within its reach.
Evaluate = Callable[[Box, Read, TileRun], Any]


class Computation:
    """The base of what a stage computes. The driver plans from its description, and a worker calls `start`.

    The defaults describe a result whose every element depends on the same element of each input.
    """

    @property
    def splittable(self) -> bool:
        """Whether a tile may be computed in smaller parts."""
        return True

    @property
    def expansion(self) -> float:
        """The most elements that are worked on at once, for each element of the result."""
        return 1.0

    @property
    def caches_predictions(self) -> bool:
        """Whether it has a use for a prediction cache."""
        return False

    @property
    def runs_ahead(self) -> bool:
        """Whether a tile is queued while the device is still on the last. It costs memory and a thread's start."""
        return False

    @property
    def total_halo(self) -> Shape:
        """How far its built-in filters reach along each axis of the result, all together. Empty if it has none."""
        return ()

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        """An estimate of the most memory that evaluating a box takes. `itemsizes` are those of the input arrays."""
        return 0

    def result_axes(self, name: str) -> tuple[int | None, ...] | None:
        """For each axis of the named input, the axis of the result that runs along it.

        An entry is None if all of that axis is needed. There is no tuple at all if the two have the same axes.
        """
        return None

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        """For spans of the result along an axis, the spans of the named input that they depend on."""
        return spans

    def reach_boxes(self, name: str, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        """For boxes of the result, the boxes of the named input, of `shape`, that they depend on.

        Boxes have spans for each axis, in arrays that broadcast against each other. By default each axis of the input
        follows one of the result, as `result_axes` and `reach` say.
        """
        followers = self.result_axes(name) or range(len(boxes))
        return [
            whole_axis(length) if axis is None else self.reach(name, axis, boxes[axis])
            for axis, length in zip(followers, shape, strict=True)
        ]

    def has_irregular_reach(self, name: str) -> bool:
        """Whether the reach of a box may hold what that of none of its parts does, as under a rotation."""
        return False

    @property
    def skips_elements(self) -> bool:
        """Whether the reach of a box may have gaps, which no element of the result depends on."""
        return False

    def constant_result(self, value: Any) -> Any:
        """The result wherever all that is read has this value, if that is known. Otherwise None."""
        return None

    def start(self, device: Device) -> Evaluate:
        """Prepares to compute on a device, and returns the function that does so. Called once on each worker."""
        raise NotImplementedError
