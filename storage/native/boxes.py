"""Copies between a box of values and the chunks that cover it, on the CPU. Chunks are given by their addresses."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.storage.native.chunks import call


def gather(addresses: Integers, chunk_shape: Shape, fill: Any, box: Box) -> NDArray[Any]:
    """Assembles a box from the chunks that cover it, in C order. The address 0 stands for a chunk that is all fill."""
    values = np.empty(box.shape, fill.dtype)
    offsets = [start % length for start, length in zip(box.start, chunk_shape, strict=True)]
    call("gather", *_arguments(values, offsets, chunk_shape, addresses, fill), values)
    return values


def split(values: NDArray[Any], addresses: Integers, chunk_shape: Shape, fill: Any) -> NDArray[np.bool_]:
    """Cuts values into chunks, in C order and padded with fill. Returns which of those hold anything else."""
    if values.dtype != fill.dtype or values.strides[-1] != values.itemsize:
        values = np.ascontiguousarray(values, fill.dtype)
    has_data = np.zeros(len(addresses), bool)
    call("split", *_arguments(values, [0] * values.ndim, chunk_shape, addresses, fill), values, has_data)
    return has_data


def _arguments(
    values: NDArray[Any], offsets: list[int], chunk_shape: Shape, addresses: Integers, fill: Any
) -> tuple[Any, ...]:
    """The fields of a Box in boxes.c."""
    counts = count_chunks(tuple(map(operator.add, offsets, values.shape)), chunk_shape)
    axes = np.array(list(zip(values.shape, values.strides, offsets, chunk_shape, counts, strict=True)), np.int64)
    return axes, values.ndim, values.itemsize, np.ascontiguousarray(addresses), np.full(chunk_shape[-1], fill)
