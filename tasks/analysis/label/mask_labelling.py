"""The connected components of a mask, found by SciPy. `gpu_mask_labelling` finds the same with kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Shape
from tilewright.tasks.compute.arrays import Array, slice_along

Part = tuple[slice, ...]  # An index that selects a box of a mask.
# Given a number for each label, with the background's first, it makes a part of the mask with those numbers in it.
Paint = Callable[[NDArray[Any], Part], Array]


@dataclass(frozen=True)
class Neighbourhood:
    """Which elements count as neighbours."""

    connected: tuple[bool, ...]  # For each axis, whether objects extend along it.
    connectivity: int  # The most axes along which two neighbours differ, as in SciPy.

    def structure(self, shape: Shape) -> tuple[list[int], NDArray[np.bool_]]:
        """The axes that are longer than one element, and SciPy's structuring element over those."""
        axes = [axis for axis, length in enumerate(shape) if length > 1] or [0]
        offsets = np.abs(np.indices((3,) * len(axes)) - 1)
        crosses_unconnected_axis = offsets[[not self.connected[axis] for axis in axes]].any(axis=0)
        return axes, (offsets.sum(axis=0) <= self.connectivity) & ~crosses_unconnected_axis


class Plane(NamedTuple):
    """A mask's first plane along an axis, or its last if `upper`."""

    axis: int
    upper: bool

    @property
    def name(self) -> str:
        """The name of its column in a block's table."""
        return f"{'upper' if self.upper else 'lower'} {self.axis}"


class LabelledMask(NamedTuple):
    """The components of a mask, labelled from 1 in the order of their first elements.

    An anchor is a set element that follows no other along a connected axis. A component's first element is one.
    """

    firsts: Integers  # The flat index of each component's first element.
    faces: list[Integers]  # For each plane, taken by itself, the labels of its anchors in C order.
    paint: Paint


def label_mask(mask: Array, neighbourhood: Neighbourhood, planes: Sequence[Plane]) -> LabelledMask | None:
    """Labels a mask on the CPU, and lists the anchors of these planes. None if no element is set."""
    from scipy import ndimage

    if not mask.any():
        return None
    axes, structure = neighbourhood.structure(mask.shape)
    labels, count = ndimage.label(mask.reshape([mask.shape[axis] for axis in axes]), structure)
    labels = labels.reshape(mask.shape)

    def anchors(part: Part) -> tuple[Integers, Integers]:
        """The flat indices of the anchors of a part, taken by itself, and their labels."""
        is_anchor = mask[part].copy()
        for axis in np.flatnonzero(neighbourhood.connected).tolist():
            is_anchor[slice_along(axis, 1, None)] &= ~mask[part][slice_along(axis, None, -1)]
        indices = np.flatnonzero(is_anchor)
        return indices, labels[part].ravel()[indices]

    anchor_indices, anchor_labels = anchors(())
    firsts = np.full(count, mask.size)
    np.minimum.at(firsts, anchor_labels - 1, anchor_indices)
    faces = [anchors(slice_along(axis, -1, None) if upper else slice_along(axis, 0, 1))[1] for axis, upper in planes]
    return LabelledMask(firsts, faces, lambda numbers, part: numbers.take(labels[part]))
