"""Launches components.cu. It waits for the GPU once for a mask, where cupyx's calls would wait a dozen times."""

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
from tilewright.tasks.cuda.compiler import UNSIGNED, blocks, kernel

_THREADS = 256
_CELLS_FOR_EACH_ENTRY = 512  # A first guess at the length of a survey.


def label_mask(mask: Array, neighbourhood: Neighbourhood, planes: Sequence[Plane]) -> LabelledMask | None:
    mask, rank, size = cp.ascontiguousarray(mask), mask.ndim, mask.size
    parents = cp.empty(size, np.uint32 if size < 1 << 31 else np.uint64)
    shape = streams.table([size, _bits(np.flatnonzero(neighbourhood.connected)), *mask.shape])

    def launch(name: str, threads: int, *arguments: Any, number: int = 4) -> None:
        types = f"typedef {UNSIGNED[parents.itemsize]} Cell; typedef {UNSIGNED[number]} Number;"
        compiled = kernel("components.cu", name, f"constexpr int RANK = {rank}; {types}")
        compiled((blocks(threads, _THREADS),), (_THREADS,), (shape, *arguments))

    launch("seed", size, mask, parents)
    if len(around := _neighbours(neighbourhood, mask.shape)):
        launch("merge", size, mask, parents, streams.send(around), np.int32(len(around)))
    wanted = [np.int64(_bits([plane.axis for plane in planes if plane.upper == upper])) for upper in (False, True)]
    room, count = -1, size // _CELLS_FOR_EACH_ENTRY
    while count > room:
        room, listed = count, cp.zeros((1 + count, 2), np.int64)
        launch("survey", size, mask, parents, *wanted, listed, np.int64(room))
        found = streams.receive(listed)
        streams.sync()
        count = int(found[0, 0])
    if not count:
        return None
    keys, roots = found[1 + np.argsort(found[1 : 1 + count, 0])].T
    firsts, *kinds = np.split(roots, np.searchsorted(keys, size * np.arange(1, 1 + 2 * rank)))

    def paint(numbers: NDArray[Any], part: Part) -> Array:
        box = Box(tuple(each.start for each in part), tuple(each.stop for each in part))
        values = cp.empty(box.shape, numbers.dtype)
        place = streams.table([box.size, 0, *box.shape]), np.int64(ravel(box.start, mask.shape))
        lookup = streams.table(firsts), np.int64(len(firsts)), streams.send(numbers)
        launch("paint", box.size, *place, parents, *lookup, values, number=numbers.itemsize)
        return values

    return LabelledMask(
        firsts, [1 + np.searchsorted(firsts, kinds[axis + rank * upper]) for axis, upper in planes], paint
    )


def _bits(axes: Any) -> int:
    return sum(1 << int(axis) for axis in axes)


@functools.lru_cache(256)
def _neighbours(neighbourhood: Neighbourhood, shape: Shape) -> Integers:
    """Those before a cell, as components.cu takes them, less the one in its own row."""
    axes, structure = neighbourhood.structure(shape)
    offsets = np.argwhere(structure)[: int(structure.sum()) // 2] - 1
    strides, bits = np.array([(math.prod(shape[axis + 1 :]), 1 << axis) for axis in axes]).T
    rows = np.stack([-offsets @ strides, (offsets < 0) @ bits, (offsets > 0) @ bits], 1)
    return np.compress((rows[:, 1] != 1 << (len(shape) - 1)) | (rows[:, 2] != 0), rows, axis=0)
