"""What a stage computes, and what that needs of each input."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.core.digest import Spans
from tilewright.core.grid import Box, Shape
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device

SOURCE = "source"

# A fresh copy of a box of the named input. Of tables, an iterator in C order, which reads as it goes.
Read = Callable[[str, Box], Any]
# An array, or for a stage that makes tables an iterable of them in C order. It must read all that is within its reach.
Evaluate = Callable[[Box, Read, TileRun], Any]


class Computation:
    @property
    def splittable(self) -> bool:
        """Whether a tile may be computed in smaller parts."""
        return True

    @property
    def expansion(self) -> float:
        """The most cells that are worked on at once, for each cell of the result."""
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
    def margin(self) -> Shape:
        """How far its built-in filters reach along each axis of the result, all together. Empty if it has none."""
        return ()

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        """An estimate of the most memory that evaluating a box takes. `itemsizes` are those of the input arrays."""
        return 0

    def followers(self, name: str) -> tuple[int | None, ...] | None:
        """For each axis of an input, the result's that runs along it, or None if all of it is needed.

        Nothing at all if the two have the same axes.
        """
        return None

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        """For spans of the result along an axis, the spans of that input which they depend on."""
        return spans

    def constant(self, value: Any) -> Any:
        """The result wherever all that is read has this value, if that is known. Otherwise None."""
        return None

    def start(self, device: Device) -> Evaluate:
        """Called once on each worker."""
        raise NotImplementedError
