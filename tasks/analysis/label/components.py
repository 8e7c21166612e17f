"""The connected components of one block.

A block is labelled together with the first plane of each next block. Any two neighbouring cells then lie in one such
extended block, and two blocks see the same plane between them, in which they can name their components alike.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Index
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.blocks import Blocks
from tilewright.tasks.analysis.label.mask_labelling import LabelledMask, Neighbourhood, Paint, Plane, label_mask
from tilewright.tasks.compute.arrays import Array, module_of, on_gpu, to_host
from tilewright.tasks.filters.masking import is_missing


def foreground(values: Array, nodata: float | None) -> Array:
    # CuPy takes the tiniest float32 values for zero, so their bits are compared.
    mask = (values.view(np.uint32) << np.uint32(1) if values.dtype == np.float32 else values) != 0
    return mask if nodata is None else mask & ~is_missing(values, nodata)


def runs(labels: Array, mask: Array) -> tuple[Array, Array]:
    """Where each stretch of one label along the last axis begins, and its length. Far fewer to count than cells."""
    begins, ends, differs = mask.copy(), mask.copy(), labels[..., 1:] != labels[..., :-1]
    begins[..., 1:] &= differs
    ends[..., :-1] &= differs
    places = module_of(mask).flatnonzero(begins)
    return places, module_of(mask).flatnonzero(ends) - places + 1


@dataclass(frozen=True)
class Components:
    """Those that touch a shared plane are on the border. The inner ones, less those too small, are in runs.

    A run is inner components whose first cells follow each other in one row, so their final numbers do too.
    """

    paint: Paint
    count: int
    border: Integers  # Labels, in the order of their first cells.
    inner: Integers
    table: Table


@dataclass(frozen=True)
class Labeller:
    blocks: Blocks
    neighbourhood: Neighbourhood
    min_size: int
    nodata: float | None

    def extent(self, index: Index) -> Box:
        start, stop = self.blocks.cells(index)
        beyond = zip(stop, self.neighbourhood.connected, strict=True)
        return Box(start, tuple(map(sum, beyond))).clipped(self.blocks.shape)

    def find(self, values: Array, index: Index) -> Components | None:
        """`values` are those of the block's extent. None if they are all background."""
        mask, extent, core = foreground(values, self.nodata), self.extent(index), self.blocks.cells(index)
        planes = self._planes(core, extent)
        if (found := _survey(mask, self.neighbourhood, planes)) is None:
            return None
        count, cells = len(found.firsts), np.unravel_index(found.firsts, extent.shape)
        first = np.append(0, np.ravel_multi_index(tuple(map(np.add, cells, extent.start)), self.blocks.shape))
        on_border, sizes = np.zeros(count + 1, bool), np.ones(count + 1, np.int64)
        for face in found.faces:
            on_border[face] = True
        if self.min_size > 1:
            labels = found.paint(np.arange(count + 1, dtype=np.int32), core.slices(extent))
            places, lengths = runs(labels, mask[core.slices(extent)])
            sizes = np.bincount(to_host(labels.ravel()[places]), to_host(lengths), count + 1)
        order = 1 + np.flatnonzero((on_border | (sizes >= self.min_size))[1:])
        border, inner = order[on_border[order]], order[~on_border[order]]

        rows, borders_before = first[inner] // self.blocks.shape[-1], np.cumsum(on_border[order])[~on_border[order]]
        begins = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(borders_before, prepend=0))
        place = np.zeros(count + 1, np.int32)
        place[border] = np.arange(len(border))
        table: Table = {
            "first": first[border],
            "size": sizes[border].astype(np.int64),
            "run first": first[inner[begins]],
            "run length": np.diff(begins, append=len(inner)),
            **{plane.name: place[face] for plane, face in zip(planes, found.faces, strict=True)},
        }
        return Components(found.paint, count, border, inner, table)

    def _planes(self, core: Box, extent: Box) -> list[Plane]:
        axes = np.flatnonzero(self.neighbourhood.connected).tolist()
        lower = [Plane(axis, upper=False) for axis in axes if core.start[axis]]
        return lower + [Plane(axis, upper=True) for axis in axes if extent.stop[axis] > core.stop[axis]]


def _survey(mask: Array, neighbourhood: Neighbourhood, planes: list[Plane]) -> LabelledMask | None:
    if on_gpu(mask):
        from tilewright.tasks.analysis.label import gpu_mask_labelling

        return gpu_mask_labelling.label_mask(mask, neighbourhood, planes)
    return label_mask(mask, neighbourhood, planes)
