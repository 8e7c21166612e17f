"""The connected components of one block.

A block is labelled together with the first plane of each next block. Any two neighbouring elements then lie in one
such extended block, and two blocks see the same plane between them, in which they can name their components alike.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.core.digest import Integers, Spans
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.blocks import Blocks
from tilewright.tasks.analysis.label.mask_labelling import LabelledMask, Neighbourhood, Paint, Plane, label_mask
from tilewright.tasks.compute.arrays import Array, array_module, on_gpu, to_host
from tilewright.tasks.filters.masking import is_missing


def foreground(values: Array, nodata: float | None) -> Array:
    """A mask of the elements that are neither zero nor missing."""
    # CuPy takes the tiniest float32 values for zero, so their bits are compared, less the sign.
    comparable = values.view(np.uint32) << np.uint32(1) if values.dtype == np.float32 else values
    mask = comparable != 0
    return mask if nodata is None else mask & ~is_missing(values, nodata)


def run_lengths(labels: Array, mask: Array) -> tuple[Array, Array]:
    """The flat index at which each stretch of one label along the last axis begins, and its length.

    Only those within `mask` are listed. They are far fewer to count than elements.
    """
    xp = array_module(mask)
    begins, ends = mask.copy(), mask.copy()
    differs = labels[..., 1:] != labels[..., :-1]
    begins[..., 1:] &= differs
    ends[..., :-1] &= differs
    starts = xp.flatnonzero(begins)
    return starts, xp.flatnonzero(ends) - starts + 1


@dataclass(frozen=True)
class Components:
    """The components of one block.

    A border component touches a plane that the block shares with another. The rest are inner components, and those that
    are too small are dropped. A run is inner components whose first elements follow each other in one row, so that
    their final numbers do too.

    The table has these columns. A first element is given by its flat index in the whole array.

        first, size              Each border component's first element and size. With a min_size of 1, sizes are 1.
        run first, run length    Each run's first element, and how many components it has.
        lower 0, upper 0, ...    For each anchor of that shared plane, its component's place among the border ones.
    """

    paint: Paint
    count: int  # The number of labels, those of dropped components included.
    border: Integers  # The labels of the border components, in the order of their first elements.
    inner: Integers  # The labels of the inner components, in the same order.
    table: Table


@dataclass(frozen=True)
class Labeller:
    """Finds the components of each block of an array."""

    blocks: Blocks
    neighbourhood: Neighbourhood
    min_size: int
    nodata: float | None

    def extent(self, index: Index) -> Box:
        """The elements of a block, with the first plane of the next block along each connected axis."""
        core = self.blocks.box(index)
        ends = zip(core.stop, self.neighbourhood.connected, strict=True)
        stop = tuple(end + 1 if connected else end for end, connected in ends)
        return Box(core.start, stop).clipped(self.blocks.shape)

    def extent_spans(self, axis: int, blocks: Spans) -> Spans:
        """Turns spans of blocks along an axis into those of their extents."""
        return self.blocks.spans(axis, blocks, beyond=1 if self.neighbourhood.connected[axis] else 0)

    def find(self, values: Array, index: Index) -> Components | None:
        """Finds a block's components from the `values` of its extent. None if those are all background."""
        core, extent = self.blocks.box(index), self.extent(index)
        mask = foreground(values, self.nodata)
        planes = self.shared_planes(core, extent)
        labelled = _label_on_its_device(mask, self.neighbourhood, planes)
        if labelled is None:
            return None

        # `first`, `on_border` and `sizes` have an entry for each label, and the background's comes first.
        count = len(labelled.firsts)
        first_coordinates = tuple(map(np.add, np.unravel_index(labelled.firsts, extent.shape), extent.start))
        first = np.append(0, np.ravel_multi_index(first_coordinates, self.blocks.shape))
        on_border = np.zeros(count + 1, bool)
        for face in labelled.faces:
            on_border[face] = True
        sizes = np.ones(count + 1, np.int64)
        if self.min_size > 1:  # Only the block's own elements count, or the shared planes would count twice.
            labels = labelled.paint(np.arange(count + 1, dtype=np.int32), core.slices(extent))
            starts, lengths = run_lengths(labels, mask[core.slices(extent)])
            sizes = np.bincount(to_host(labels.ravel()[starts]), to_host(lengths), count + 1)

        # A small border component may be part of a large object, so only inner ones can be dropped here.
        is_kept = on_border | (sizes >= self.min_size)
        kept = 1 + np.flatnonzero(is_kept[1:])
        border, inner = kept[on_border[kept]], kept[~on_border[kept]]

        # A run begins with each new row, and after each border component.
        rows = first[inner] // self.blocks.shape[-1]
        borders_before = np.cumsum(on_border[kept])[~on_border[kept]]
        run_starts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(borders_before, prepend=0))

        border_index = np.zeros(count + 1, np.int32)
        border_index[border] = np.arange(len(border))
        table: Table = {
            "first": first[border],
            "size": sizes[border].astype(np.int64),
            "run first": first[inner[run_starts]],
            "run length": np.diff(run_starts, append=len(inner)),
            **{plane.name: border_index[face] for plane, face in zip(planes, labelled.faces, strict=True)},
        }
        return Components(labelled.paint, count, border, inner, table)

    def shared_planes(self, core: Box, extent: Box) -> list[Plane]:
        """The planes of a block's extent that it shares with the blocks before and after it."""
        axes = np.flatnonzero(self.neighbourhood.connected).tolist()
        lower = [Plane(axis, upper=False) for axis in axes if core.start[axis]]
        upper = [Plane(axis, upper=True) for axis in axes if extent.stop[axis] > core.stop[axis]]
        return lower + upper


def _label_on_its_device(mask: Array, neighbourhood: Neighbourhood, planes: list[Plane]) -> LabelledMask | None:
    if on_gpu(mask):
        from tilewright.tasks.analysis.label import gpu_mask_labelling

        return gpu_mask_labelling.label_mask(mask, neighbourhood, planes)
    return label_mask(mask, neighbourhood, planes)
