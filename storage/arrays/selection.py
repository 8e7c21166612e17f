"""The part of an output that a job is to compute: the stored objects that touch its region and its mask."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import Spans, box_sums
from tilewright.core.grid import Box, Index, Mask, unravel
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.listing.objects import scan_source
from tilewright.storage.arrays.regrid import in_result_order
from tilewright.storage.arrays.source import Source


class MaskAxis(NamedTuple):
    """How an axis of a mask relates to the output. The mask lies over the source, which a step may have rescaled."""

    output_axis: int | None  # None for an axis of length 1 that the output lacks.
    source_length: int
    scale: Fraction  # Elements of the output for each element of the source.
    factors: tuple[int, ...] = ()  # The whole factors by which the mask may have been binned.
    shift: Fraction = Fraction(0)  # Where the output begins, in elements of the source.


@dataclass(frozen=True)
class Selection:
    """A job's region and mask. With neither, the whole output is selected."""

    region: Box | None = None  # In elements of the output.
    mask: Source | None = None
    axes: tuple[MaskAxis, ...] = ()  # One for each axis of the mask.
    unset: tuple[float, ...] = (0,)  # The mask's stored values that do not select. NaN never does.
    # What `_touched` has returned, by a hash of the mask's versions.
    _cache: dict[int, Mask] = field(default_factory=dict, compare=False)

    def outside(self, layout: Layout, interrupt: InterruptCheck) -> Mask:
        """For each stored object of the output, by number, whether it lies outside the selection."""
        inside = np.zeros(layout.grid, bool)
        region = self.region or Box.whole(layout.shape)
        inside[region.covering(layout.stored_object_shape).slices()] = True
        if self.mask:
            listing = sorted(scan_source(self.mask.store, self.mask.layout, interrupt))
            key = hash(tuple(listing))
            if key not in self._cache:
                self._cache[key] = self._touched(self.mask, [number for number, _ in listing], layout, interrupt)
            # The mask is broadcast along the axes that it lacks.
            mask_axes = [axis.output_axis for axis in self.axes]
            touched = in_result_order(self._cache[key], mask_axes)
            inside &= touched.reshape([n if axis in mask_axes else 1 for axis, n in enumerate(layout.grid)])
        return ~inside.ravel()

    def _touched(self, mask: Source, stored: list[int], layout: Layout, interrupt: InterruptCheck) -> Mask:
        """Which of the output's stored objects lie over a set element, on a grid that has just the mask's axes.

        `stored` has the numbers of the mask's own stored objects that are present.
        """
        mask_layout = mask.layout
        codec = CpuCodec(mask_layout)
        spans = [_mask_spans(axis, layout, length) for axis, length in zip(self.axes, mask_layout.shape, strict=True)]
        touched = np.zeros([len(starts) for starts, _ in spans], bool)

        def read_and_mark(index: Index) -> None:
            interrupt()
            chunks = list(mask_layout.chunks_in(index).indices())
            for chunk, (data, _) in zip(chunks, mask.read(chunks), strict=True):
                try:
                    values = mask_layout.fill_value if data is None else codec.values(data)
                except Exception as error:  # Each codec has its own kinds of error.
                    raise mask.corrupt(chunk, error) from None
                box = Box.single(chunk).scaled(mask_layout.chunks).clipped(mask_layout.shape)
                _mark(touched, spans, box, np.broadcast_to(self._is_set(values), mask_layout.chunks)[box.slices(box)])

        with ThreadPoolExecutor(8) as threads:
            numbers = range(mask_layout.total) if self._is_set(mask_layout.fill_value) else stored
            list(threads.map(read_and_mark, (unravel(number, mask_layout.grid) for number in numbers)))
        return touched

    def _is_set(self, values: Any) -> Any:
        """Which of a mask's values select."""
        is_set = values == values
        for value in self.unset:
            is_set = is_set & (values != values.dtype.type(value))
        return is_set


def _mask_spans(axis: MaskAxis, layout: Layout, mask_length: int) -> Spans:
    """Along one axis, the elements of a mask that lie under each stored object of the output.

    A coarse mask may have been stretched to fit, or binned by a whole factor. Either reading selects.
    """
    if axis.output_axis is None:
        return np.array([0]), np.array([1])
    length = axis.source_length
    # Each stored object's span in the source. Python's integers hold the fractions of any scale.
    step = layout.stored_object_shape[axis.output_axis] / axis.scale
    denominator = step.denominator * axis.shift.denominator
    edges = np.arange(layout.grid[axis.output_axis] + 1, dtype=object) * int(step * denominator)
    edges += int(axis.shift * denominator)
    low, high = (edges[:-1], edges[1:]) if step > 0 else (edges[1:], edges[:-1])
    source_start = (low // denominator).clip(0, length - 1).astype(np.int64)
    source_stop = (-(-high // denominator)).clip(1, length).astype(np.int64)
    # Its span in a mask that was stretched.
    start = source_start * mask_length // length
    stop = -(-source_stop * mask_length // length)
    for factor in axis.factors:
        start = np.minimum(start, np.minimum(source_start // factor, mask_length - 1))
        stop = np.maximum(stop, np.minimum(-(-source_stop // factor), mask_length))
    return start, stop


def _mark(touched: Mask, spans: list[Spans], box: Box, is_set: Mask) -> None:
    """Marks in `touched` the stored objects that lie over the set elements of one box of a mask."""
    if not is_set.any():
        return
    overlapping = []  # For each axis, the stored objects whose spans meet the box.
    spans_in_box = []
    for (starts, stops), low, high in zip(spans, box.start, box.stop, strict=True):
        meeting = np.flatnonzero((stops > low) & (starts < high))
        if not len(meeting):
            return
        over = slice(meeting[0], meeting[-1] + 1)
        overlapping.append(over)
        spans_in_box.append((starts[over].clip(low) - low, stops[over].clip(max=high) - low))
    touched[tuple(overlapping)][box_sums(is_set.astype(np.uint64), spans_in_box) > 0] = True
