"""Chooses slices of an array to show, and reads them within a budget of chunks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Index, Mask, ravel, replaced, unravel
from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.ledger import Ledger

# What a cell of a slice holds.
VALUE, NO_DATA, TO_DO, FAILED, UNREADABLE, NOT_SELECTED = range(6)

MOST_CHUNKS, _MOST_BYTES = 144, 256 << 20  # For one slice of one array. A single chunk is always allowed.
_CANDIDATES = 16
_THIN = 4  # An axis so short is more likely colours than space.


@dataclass(frozen=True)
class Slice:
    values: NDArray[np.float64]
    kinds: NDArray[np.uint8]
    chunks: int  # How many were asked for.


def focus(ledger: Ledger, layout: Layout, done: Mask) -> Index:
    """A cell in a finished object: near the middle, unless one elsewhere is much larger and so has more to show."""
    middle = tuple(n // 2 for n in layout.grid)
    starts = np.linspace(0, layout.total, _CANDIDATES + 1, dtype=np.int64).tolist()
    numbers = [ravel(middle, layout.grid)]
    numbers += [a + int(done[a:b].argmax()) for a, b in itertools.pairwise(starts) if a < b]
    indices = [unravel(number, layout.grid) for number in numbers if done[number]]
    indices.sort(key=lambda index: math.dist(index, middle))
    sizes = list(ledger.store.map(lambda index: ledger.store.version(layout.key(index)).size, indices))
    if max(sizes, default=0) > 0:
        index = next(index for index, size in zip(indices, sizes, strict=True) if 2 * size >= max(sizes))
    else:  # Mostly fill, so only the ledger knows where something is.
        stored = (table[table["size"].argmax()] for table in ledger.read() if table["size"].max() > 0)
        index = next((unravel(record["number"], layout.grid) for record in stored), (*indices, middle)[0])
    cells = Box.cell(index).scaled(layout.objects).clipped(layout.shape)
    # The array's own middle if it is in there, since that is where people look first.
    bounds = zip(cells.start, cells.stop, layout.shape, strict=True)
    return tuple(n // 2 if a <= n // 2 < b else (a + b) // 2 for a, b, n in bounds)


def planes(shape: Sequence[int], spatial: Sequence[bool]) -> list[tuple[int, ...]]:
    """The axes of each slice: the image's own plane, and one across it if the array is a volume."""
    long = [axis for axis, n in enumerate(shape) if n > 1]
    ranked = sorted(long, key=lambda axis: (spatial[axis], shape[axis] > _THIN, axis))
    found = [tuple(sorted(ranked[-2:]))]
    if len(ranked) > 2 and spatial[ranked[-3]] and shape[ranked[-3]] >= 16:
        found.append(tuple(sorted((ranked[-3], ranked[-1]))))
    return found


def window(at: Index, axes: tuple[int, ...], side: int, layout: Layout) -> Box:
    """A box around `at`, one cell thick but along `axes`, that is within the budget."""
    box = Box.cell(at)
    for axis in axes:
        length = layout.shape[axis]
        start = max(min(at[axis] - side // 2, length - side), 0)
        box = Box(replaced(box.start, axis, start), replaced(box.stop, axis, min(start + side, length)))
    while (chunks := box.covering(layout.chunks)).size > max(min(MOST_CHUNKS, _MOST_BYTES // layout.chunk_bytes), 1):
        axis = chunks.shape.index(max(chunks.shape))
        first, last, step = chunks.start[axis], chunks.stop[axis] - 1, layout.chunks[axis]
        if at[axis] // step - first > last - at[axis] // step:
            box = box.cut(axis, (first + 1) * step)[1]
        else:
            box = box.cut(axis, last * step)[0]
    return box


def paired(box: Box, at: Index, axes: tuple[int, ...], side: int, source: Layout, regrid: Regrid) -> tuple[Box, Box]:
    """The source's slice under the result's `window`, and as much of that window as the source's budget allows."""
    middle = tuple((a + b) // 2 for a, b in zip(*regrid.under(Box.cell(at), source.shape), strict=True))
    along = tuple(axis for axis, follower in enumerate(regrid.followers) if follower in axes)
    under = window(middle, along, side, source).overlap(regrid.under(box, source.shape))
    over = regrid.box(under).overlap(box)
    # The result may reach beyond the source's end, and `at` lie out there.
    return under, Box(tuple(map(min, over.start, at)), tuple(map(max, over.stop, Box.cell(at).stop)))


def progress(box: Box, layout: Layout, done: Mask, outside: Mask, failed: Sequence[Box]) -> NDArray[np.uint8]:
    """For each cell of a result: VALUE, TO_DO, FAILED or NOT_SELECTED."""
    kinds = np.full(box.shape, TO_DO, np.uint8)
    for objects in failed:
        if min((part := objects.scaled(layout.objects).overlap(box)).shape) > 0:
            kinds[part.slices(box)] = FAILED
    for index in box.covering(layout.objects).indices():
        if done[number := ravel(index, layout.grid)]:
            kinds[Box.cell(index).scaled(layout.objects).overlap(box).slices(box)] = (
                NOT_SELECTED if outside[number] else VALUE
            )
    return kinds


def read_slice(source: Source, nodata: float | None, box: Box, kinds: NDArray[np.uint8] | None) -> Slice:
    """Reads the cells that `kinds` gives as VALUE, or all. Complex numbers become their magnitude."""
    layout, codec = source.layout, CpuCodec(source.layout)
    kinds = np.zeros(box.shape, np.uint8) if kinds is None else kinds.copy()
    values = np.full(box.shape, layout.fill_value)
    parts = {index: Box.cell(index).scaled(layout.chunks) for index in box.covering(layout.chunks).indices()}
    objects: dict[Index, list[Index]] = defaultdict(list)
    for index, chunk in parts.items():
        if (kinds[chunk.overlap(box).slices(box)] == VALUE).any():
            objects[layout.owner(index)].append(index)
    for indices, found in zip(objects.values(), source.read_each(list(objects.values())), strict=True):
        for place, index in enumerate(indices):
            part = parts[index].overlap(box)
            try:
                if not isinstance(found, list):
                    raise found
                if (data := found[place].data) is not None:
                    values[part.slices(box)] = codec.values(data)[part.slices(parts[index])]
            except Exception:  # Codecs raise many kinds, and the rest of the slice is still worth seeing.
                kinds[part.slices(box)] = UNREADABLE
    with np.errstate(all="ignore"):
        numbers: NDArray[Any] = (np.abs(values) if layout.dtype.kind == "c" else values).astype(np.float64)
        missing = ~np.isfinite(numbers) if nodata is None else ~np.isfinite(numbers) | (values == nodata)
    kinds[missing & (kinds == VALUE)] = NO_DATA
    return Slice(numbers, kinds, sum(map(len, objects.values())))
