"""The connected components of a mask, found by SciPy. `gpu.components` finds the same with kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array, along

Part = tuple[slice, ...]
Paint = Callable[[NDArray[Any], Part], Array]  # A part of the mask, with each label replaced by its entry in a list.


@dataclass(frozen=True)
class Neighbourhood:
    connected: tuple[bool, ...]  # For each axis.
    connectivity: int

    def structure(self, shape: Shape) -> tuple[list[int], NDArray[np.bool_]]:
        """The axes that are longer than one cell, and SciPy's structuring element over those."""
        axes = [axis for axis, length in enumerate(shape) if length > 1] or [0]
        offsets = np.abs(np.indices((3,) * len(axes)) - 1)
        apart = offsets[[not self.connected[axis] for axis in axes]].any(axis=0)
        return axes, (offsets.sum(axis=0) <= self.connectivity) & ~apart


class Plane(NamedTuple):
    """The first or the last along an axis."""

    axis: int
    upper: bool

    @property
    def name(self) -> str:
        return f"{'upper' if self.upper else 'lower'} {self.axis}"


class LabelledMask(NamedTuple):
    """Components are labelled from 1, in the order of their first cells.

    An anchor is a set cell that follows no other along a connected axis. A component's first cell is one.
    """

    firsts: Integers  # As flat indices.
    faces: list[Integers]  # For each plane, taken by itself, the labels of its anchors in C order.
    paint: Paint


def label_mask(mask: Array, neighbourhood: Neighbourhood, planes: Sequence[Plane]) -> LabelledMask | None:
    """None if nothing is set."""
    from scipy import ndimage

    if not mask.any():
        return None
    axes, structure = neighbourhood.structure(mask.shape)
    labels, count = ndimage.label(mask.reshape([mask.shape[axis] for axis in axes]), structure)
    labels = labels.reshape(mask.shape)

    def anchors(part: Part) -> tuple[Integers, Integers]:
        found = mask[part].copy()
        for axis in np.flatnonzero(neighbourhood.connected).tolist():
            found[along(axis, 1, None)] &= ~mask[part][along(axis, None, -1)]
        places = np.flatnonzero(found)
        return places, labels[part].ravel()[places]

    places, found = anchors(())
    firsts = np.full(count, mask.size)
    np.minimum.at(firsts, found - 1, places)
    faces = [anchors(along(axis, -1, None) if upper else along(axis, 0, 1))[1] for axis, upper in planes]
    return LabelledMask(firsts, faces, lambda numbers, part: numbers.take(labels[part]))
