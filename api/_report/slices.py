"""Chooses slices of an array to show, and reads them within a budget of chunks."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import CorruptChunkError
from tilewright.core.grid import Box, Index, Mask, ravel, replace_axis, unravel
from tilewright.storage.arrays.box_reader import by_stored_object, decode_into
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.steps.decoding import as_physical

# The kinds of pixel in a slice: one that has a value, or else the reason why it has none.
VALUE, NO_DATA, TO_DO, FAILED, UNREADABLE, NOT_SELECTED = range(6)

# The budget for one slice of one array. A single chunk is always allowed.
MAX_CHUNKS = 144
_MAX_BYTES = 256 << 20

_FOCUS_CANDIDATES = 16  # Stored objects whose size is looked up, besides the middle one.
_MAX_COLOUR_CHANNELS = 4  # An axis so short is more likely colours than space.
_MIN_VOLUME_DEPTH = 16  # A shorter third axis gets no cross-section.


@dataclass(frozen=True)
class Slice:
    """A window of an array, ready to draw. It keeps the array's rank, with length 1 outside its plane."""

    values: NDArray[np.float64]
    kinds: NDArray[np.uint8]  # For each pixel: VALUE, NO_DATA and so on.
    chunks_read: int  # How many were asked for, whether or not they were there.
    labels: NDArray[Any] | None = None  # The values as exact integers, if the array holds labels.

    def rearranged(self, move: Callable[[NDArray[Any]], NDArray[Any]]) -> "Slice":
        """The same slice, with each of its arrays transposed, flipped or reshaped by one function."""
        labels = None if self.labels is None else move(self.labels)
        return Slice(move(self.values), move(self.kinds), self.chunks_read, labels)


@dataclass(frozen=True)
class StageState:
    """How far a stage has got. Its masks have one entry for each stored object, by number."""

    ledger: Ledger
    layout: Layout
    done: Mask  # Recorded, or in need of no record.
    outside: Mask  # Outside the job's region or mask.
    failed: Sequence[Box]  # The failed tiles, on the grid of stored objects.


def choose_focus(state: StageState, within: Box | None = None) -> Index:
    """The pixel that the slices pass through, in a box or anywhere. It is in a finished chunk if there is one."""
    layout = state.layout
    within = within or Box.whole(layout.shape)
    box = Box.single(_choose_stored_object(state, within)).scaled(layout.stored_object_shape).overlap(within)
    focus = []
    for start, stop, middle in zip(box.start, box.stop, _middle(within), strict=True):
        # The very middle if it is in there, since that is where people look first.
        focus.append(middle if start <= middle < stop else (start + stop) // 2)
    return tuple(focus)


def _middle(box: Box) -> Index:
    return tuple((start + stop) // 2 for start, stop in zip(box.start, box.stop, strict=True))


def _choose_stored_object(state: StageState, within: Box) -> Index:
    """A finished stored object near the middle, unless one elsewhere is much larger and so has more to show."""
    ledger, layout = state.ledger, state.layout
    on_grid = within.covering(layout.stored_object_shape)
    finished = np.zeros(layout.grid, bool)
    finished[on_grid.slices()] = (state.done & ~state.outside).reshape(layout.grid)[on_grid.slices()]
    finished = finished.ravel()
    middle = Box.single(_middle(within)).covering(layout.stored_object_shape).start
    # The candidates are the middle one, and the first that is finished in each of several equal ranges.
    first, last = ravel(on_grid.start, layout.grid), ravel(tuple(stop - 1 for stop in on_grid.stop), layout.grid)
    edges = np.linspace(first, last + 1, _FOCUS_CANDIDATES + 1, dtype=np.int64).tolist()
    numbers = [ravel(middle, layout.grid)]
    numbers += [start + int(finished[start:stop].argmax()) for start, stop in itertools.pairwise(edges) if start < stop]
    candidates = [unravel(number, layout.grid) for number in numbers if finished[number]]
    candidates.sort(key=lambda index: math.dist(index, middle))
    sizes = list(ledger.store.map(lambda index: ledger.store.version(layout.key(index)).size, candidates))
    largest = max(sizes, default=0)
    if largest > 0:
        return next(index for index, size in zip(candidates, sizes, strict=True) if 2 * size >= largest)
    # The array is mostly fill, so only the ledger knows where something is.
    for batch in ledger.read():
        records = batch[np.take(finished, batch["number"], mode="clip")]
        if records["size"].max(initial=0) > 0:
            return unravel(records[records["size"].argmax()]["number"], layout.grid)
    return candidates[0] if candidates else middle


def choose_planes(shape: Sequence[int], is_spatial: Sequence[bool]) -> list[tuple[int, ...]]:
    """The axes of each slice: the image's own plane, and one across it if the array is a volume."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    # The best axes to draw come last: spatial ones, then those too long for colours, then later ones.
    ranked = sorted(long_axes, key=lambda axis: (is_spatial[axis], shape[axis] > _MAX_COLOUR_CHANNELS, axis))
    planes = [tuple(sorted(ranked[-2:]))]
    if len(ranked) > 2:
        depth_axis = ranked[-3]
        if is_spatial[depth_axis] and shape[depth_axis] >= _MIN_VOLUME_DEPTH:
            planes.append(tuple(sorted((depth_axis, ranked[-1]))))
    return planes


def window_around(focus: Index, axes: tuple[int, ...], side: int, layout: Layout, within: Box | None = None) -> Box:
    """A box around `focus` that is within the budget: up to `side` long along `axes`, and 1 along the others."""
    within = within or Box.whole(layout.shape)
    box = Box.single(focus)
    for axis in axes:
        low, high = within.start[axis], within.stop[axis]
        start = max(min(focus[axis] - side // 2, high - side), low)
        box = Box(replace_axis(box.start, axis, start), replace_axis(box.stop, axis, min(start + side, high)))
    max_chunks = max(min(MAX_CHUNKS, _MAX_BYTES // layout.chunk_bytes), 1)
    while (chunks := box.covering(layout.chunks)).size > max_chunks:
        # Drop one layer of chunks from the axis that has most, at the end that is further from the focus.
        axis = chunks.shape.index(max(chunks.shape))
        chunk_length = layout.chunks[axis]
        first, last = chunks.start[axis], chunks.stop[axis] - 1
        focus_chunk = focus[axis] // chunk_length
        if focus_chunk - first > last - focus_chunk:
            _, box = box.cut(axis, (first + 1) * chunk_length)
        else:
            box, _ = box.cut(axis, last * chunk_length)
    return box


def pair_windows(
    window: Box, focus: Index, axes: tuple[int, ...], side: int, source: Layout, regrid: Regrid
) -> tuple[Box, Box]:
    """The source's box that matches a window of the result, and as much of the window as the source's budget allows."""
    source_focus = _middle(regrid.input_box(Box.single(focus), source.shape))
    source_axes = tuple(axis for axis, result_axis in enumerate(regrid.result_axes) if result_axis in axes)
    source_box = window_around(source_focus, source_axes, side, source, regrid.input_box(window, source.shape))
    result_box = regrid.box(source_box).overlap(window)
    # The result may reach beyond the source's end, and the focus lie out there. So the box grows to hold it.
    start = tuple(map(min, result_box.start, focus))
    stop = tuple(map(max, result_box.stop, Box.single(focus).stop))
    return source_box, Box(start, stop)


def under_result(image: Slice, source_box: Box, result_box: Box, regrid: Regrid) -> Slice:
    """A slice of the source on the result's axes, with the pixel that lies under the middle of each of the result's."""
    places: list[NDArray[np.intp]] = [np.zeros(result_box.shape, np.intp)] * regrid.rank
    for axis, indices, start in zip(regrid.axes, np.indices(result_box.shape), result_box.start, strict=True):
        if axis.origin is not None:
            corner = float(axis.shift + start / axis.scale - source_box.start[axis.origin])
            nearest = np.floor(corner + (indices + 0.5) / float(axis.scale)).astype(np.intp)
            places[axis.origin] = nearest.clip(0, source_box.shape[axis.origin] - 1)
    return Slice(image.values[tuple(places)], image.kinds[tuple(places)], chunks_read=0)


def result_kinds(box: Box, state: StageState) -> NDArray[np.uint8]:
    """The kind of each pixel in a box of the result, before it is read: VALUE, TO_DO, FAILED or NOT_SELECTED."""
    layout = state.layout
    kinds = np.full(box.shape, TO_DO, np.uint8)
    for failed in state.failed:
        part = failed.scaled(layout.stored_object_shape).overlap(box)
        if min(part.shape) > 0:
            kinds[part.slices(box)] = FAILED
    for index in box.covering(layout.stored_object_shape).indices():
        number = ravel(index, layout.grid)
        if state.done[number]:
            part = Box.single(index).scaled(layout.stored_object_shape).overlap(box)
            kinds[part.slices(box)] = NOT_SELECTED if state.outside[number] else VALUE
    return kinds


def read_slice(source: Source, array: ArrayDescription, box: Box, kinds: NDArray[np.uint8] | None) -> Slice:
    """Reads the pixels of a box whose kind is VALUE, or all without `kinds`.

    Packed numbers become physical values, and complex ones their magnitude.
    """
    layout = source.layout
    codec = CpuCodec(layout)
    kinds = np.full(box.shape, VALUE, np.uint8) if kinds is None else kinds.copy()
    values = np.full(box.shape, layout.fill_value)
    parts = dict(zip(box.covering(layout.chunks).indices(), box.tiles(layout.chunks), strict=True))
    groups = by_stored_object(layout, (index for index in parts if (kinds[parts[index].slices(box)] == VALUE).any()))

    for indices, chunks_or_error in zip(groups, source.read_each(groups), strict=True):
        for position, index in enumerate(indices):
            try:
                if not isinstance(chunks_or_error, list):
                    raise chunks_or_error
                decode_into(values, box, source, codec, index, chunks_or_error[position].data)
            except (OSError, CorruptChunkError):  # The rest of the slice is still worth seeing.
                kinds[parts[index].slices(box)] = UNREADABLE

    physical = as_physical(array)
    values, nodata = physical.apply(values), physical.array.nodata
    with np.errstate(all="ignore"):
        floats: NDArray[Any] = (np.abs(values) if layout.dtype.kind == "c" else values).astype(np.float64)
        missing = ~np.isfinite(floats)
        if nodata is not None:
            missing |= values == nodata
    kinds[missing & (kinds == VALUE)] = NO_DATA
    has_labels = array.categorical and values.dtype.kind in "iu"
    return Slice(floats, kinds, sum(map(len, groups)), np.where(kinds == VALUE, values, 0) if has_labels else None)
