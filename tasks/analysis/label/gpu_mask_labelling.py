"""The connected components of a mask, found by the kernels of components.cu.

It waits for the GPU once for a mask, where cupyx's calls would wait a dozen times.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Shape, ravel
from tilewright.tasks.analysis.label.mask_labelling import LabelledMask, Neighbourhood, Part, Plane
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.cuda import streams
from tilewright.tasks.cuda.compiler import UNSIGNED_TYPES, by_value, count_blocks, load_kernel

_THREADS = 256
_ELEMENTS_PER_ENTRY = 512  # For a first guess at the length of the list of roots and anchors.


def label_mask(mask: Array, neighbourhood: Neighbourhood, planes: Sequence[Plane]) -> LabelledMask | None:
    """Labels a mask on the GPU, and lists the anchors of these planes. None if no element is set."""
    mask = cp.ascontiguousarray(mask)
    rank, size = mask.ndim, mask.size
    parents = cp.empty(size, np.uint32 if size < 1 << 31 else np.uint64)  # The union-find forest.
    shape = by_value([size, _axis_bits(np.flatnonzero(neighbourhood.connected)), *mask.shape])

    def launch(name: str, threads: int, *arguments: Any, number_bytes: int = 4) -> None:
        compiled = load_kernel("components.cu", name, _prelude(rank, parents.itemsize, number_bytes))
        compiled((count_blocks(threads, _THREADS),), (_THREADS,), (shape, *arguments))

    launch("seed", size, mask, parents)
    neighbours = _earlier_neighbours(neighbourhood, mask.shape)
    if len(neighbours):
        launch("merge", size, mask, parents, streams.upload(neighbours), np.int32(len(neighbours)))

    # List the roots and anchors. The first row gets their count, and if there was no room for all it is done again.
    lower_axes = np.int64(_axis_bits([plane.axis for plane in planes if not plane.upper]))
    upper_axes = np.int64(_axis_bits([plane.axis for plane in planes if plane.upper]))
    capacity = size // _ELEMENTS_PER_ENTRY
    while True:
        device_entries = cp.zeros((1 + capacity, 2), np.int64)
        launch("survey", size, mask, parents, lower_axes, upper_axes, device_entries, np.int64(capacity))
        entries = streams.download(device_entries)
        streams.sync()
        entry_count = int(entries[0, 0])
        if entry_count <= capacity:
            break
        capacity = entry_count
    if not entry_count:
        return None

    # An entry is a key and a root. The key is `size` times its kind, plus its element's flat index. The kinds are the
    # roots themselves, then the anchors of each axis's lower plane, and then those of each upper plane.
    keys, roots = entries[1 + np.argsort(entries[1 : 1 + entry_count, 0])].T
    firsts, *anchor_roots = np.split(roots, np.searchsorted(keys, size * np.arange(1, 1 + 2 * rank)))
    faces = [1 + np.searchsorted(firsts, anchor_roots[rank + axis if upper else axis]) for axis, upper in planes]

    def paint(numbers: NDArray[Any], part: Part) -> Array:
        box = Box(tuple(span.start for span in part), tuple(span.stop for span in part))
        values = cp.empty(box.shape, numbers.dtype)
        box_shape = by_value([box.size, 0, *box.shape])
        corner = np.int64(ravel(box.start, mask.shape))
        lookup = streams.upload_table(firsts), np.int64(len(firsts)), streams.upload(numbers)
        launch("paint", box.size, box_shape, corner, parents, *lookup, values, number_bytes=numbers.itemsize)
        return values

    return LabelledMask(firsts, faces, paint)


def _axis_bits(axes: Any) -> int:
    """A bit mask with a bit for each of these axes."""
    return sum(1 << int(axis) for axis in axes)


@functools.lru_cache(256)
def _earlier_neighbours(neighbourhood: Neighbourhood, shape: Shape) -> Integers:
    """The neighbours that come before an element in C order, as components.cu takes them.

    Each row says how far back one lies, and along which axes it is lower and higher. The neighbour in the element's own
    row is left out, since the first kernel has joined those.
    """
    axes, structure = neighbourhood.structure(shape)
    offsets = np.argwhere(structure)[: int(structure.sum()) // 2] - 1
    strides, bits = np.array([(math.prod(shape[axis + 1 :]), 1 << axis) for axis in axes]).T
    back, lower, higher = -offsets @ strides, (offsets < 0) @ bits, (offsets > 0) @ bits
    in_own_row = (lower == 1 << (len(shape) - 1)) & (higher == 0)
    return np.compress(~in_own_row, np.stack([back, lower, higher], 1), axis=0)


def _prelude(rank: int, index_bytes: int, number_bytes: int) -> str:
    """The definitions that components.cu needs."""
    types = f"typedef {UNSIGNED_TYPES[index_bytes]} Index; typedef {UNSIGNED_TYPES[number_bytes]} Number;"
    return f"constexpr int RANK = {rank}; {types}"
