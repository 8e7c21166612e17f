"""The part of an output that a job is to compute: the stored objects that touch its region and its mask."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.control import Interrupt
from tilewright.core.digest import Spans, box_sums
from tilewright.core.grid import Box, Index, Mask, unravel
from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source, scan


class MaskAxis(NamedTuple):
    """A mask lies over the source, whose cells a step may have rescaled."""

    place: int  # In the output.
    length: int  # In the source.
    scale: Fraction


@dataclass(frozen=True)
class Selection:
    region: Box | None = None
    mask: Source | None = None
    axes: tuple[MaskAxis, ...] = ()
    _read: dict[int, Mask] = field(default_factory=dict, compare=False)  # By a hash of the mask's versions.

    def outside(self, layout: Layout, interrupt: Interrupt) -> Mask:
        """For each stored object of the output."""
        inside = np.zeros(layout.grid, bool)
        inside[(self.region or Box.whole(layout.shape)).covering(layout.objects).slices()] = True
        if self.mask:
            versions = sorted(scan(self.mask.store, self.mask.layout, interrupt))
            if (key := hash(tuple(versions))) not in self._read:
                self._read[key] = self._touched(self.mask, [number for number, _ in versions], layout, interrupt)
            places = {axis.place for axis in self.axes}
            inside &= self._read[key].reshape([n if axis in places else 1 for axis, n in enumerate(layout.grid)])
        return ~inside.ravel()

    def _touched(self, mask: Source, stored: list[int], layout: Layout, interrupt: Interrupt) -> Mask:
        own, codec = mask.layout, CpuCodec(mask.layout)
        spans = [_under(axis, layout, cells) for axis, cells in zip(self.axes, own.shape, strict=True)]
        touched = np.zeros([layout.grid[axis.place] for axis in self.axes], bool)

        def mark(index: Index) -> None:
            interrupt()
            chunks = own.chunks_in(index)
            for chunk, (data, _) in zip(chunks.indices(), mask.read(list(chunks.indices())), strict=True):
                try:
                    values = own.fill_value if data is None else codec.values(data)
                except Exception as error:  # Each codec has its own kinds.
                    raise mask.corrupt(chunk, error) from None
                box = Box.cell(chunk).scaled(own.chunks).clipped(own.shape)
                _mark(touched, spans, box, np.broadcast_to(_is_set(values), own.chunks)[box.slices(box)])

        with ThreadPoolExecutor(8) as threads:
            numbers = range(own.total) if _is_set(own.fill_value) else stored
            list(threads.map(mark, (unravel(number, own.grid) for number in numbers)))
        return touched


def _is_set(values: Any) -> Any:
    return (values != 0) & (values == values)


def _under(axis: MaskAxis, layout: Layout, cells: int) -> Spans:
    """Along one axis, the cells of a mask that lie under each stored object.

    A coarse mask may have been stretched to fit, or binned by a whole factor. Either reading selects.
    """
    length, (more, fewer) = axis.length, axis.scale.as_integer_ratio()
    edges = np.arange(layout.grid[axis.place] + 1) * layout.objects[axis.place] * fewer
    start, stop = edges[:-1] // more, np.minimum(-(-edges[1:] // more), length)
    first, last = start * cells // length, -(-stop * cells // length)
    for factor in {length // cells, -(-length // cells)} - {0}:
        if cells in (length // factor, -(-length // factor)):
            first = np.minimum(first, np.minimum(start // factor, cells - 1))
            last = np.maximum(last, np.minimum(-(-stop // factor), cells))
    return first, last


def _mark(touched: Mask, spans: list[Spans], box: Box, cells: Mask) -> None:
    """Marks the objects that lie over the set cells of one box of a mask."""
    if cells.any():
        objects, within = [], []
        for (first, last), a, b in zip(spans, box.start, box.stop, strict=True):
            objects.append(over := slice(np.searchsorted(last, a, "right"), np.searchsorted(first, b)))
            within.append((first[over].clip(a) - a, last[over].clip(max=b) - a))
        touched[tuple(objects)][box_sums(cells.astype(np.uint64), within) > 0] = True
