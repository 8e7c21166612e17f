"""Reads one box of an array on the CPU, without a worker's pipeline and cache."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.control import InterruptCheck
from tilewright.core.grid import Box, Index, Mask
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import ABSENT


def read_box(source: Source, box: Box, interrupt: InterruptCheck, used: Sequence[Mask] | None = None) -> NDArray[Any]:
    """The values within a box. `interrupt` is called before each chunk is decoded.

    `used` says for each axis which of the chunks along it matter. The others are not read, and count as zeros.
    """
    layout, store = source.layout, source.store
    ranges: list[Sequence[int]] = list(map(range, *box.covering(layout.chunks)))
    if used:
        ranges = [[index for index in along if is_used[index]] for along, is_used in zip(ranges, used, strict=True)]
    codec, groups = CpuCodec(layout), by_stored_object(layout, itertools.product(*ranges))
    values = np.zeros(box.shape, layout.fill_value.dtype)
    for indices, outcome in zip(groups, source.read_each(groups), strict=True):
        if isinstance(outcome, Exception):
            raise outcome
        if outcome[0].version == ABSENT and isinstance(store, FolderStore):
            store.listed_version(layout.key(layout.stored_object_of(indices[0])))  # A broken link is no fill.
        for index, (data, _) in zip(indices, outcome, strict=True):
            interrupt()
            decode_into(values, box, source, codec, index, data)
    return values


def by_stored_object(layout: Layout, chunks: Iterable[Index]) -> list[list[Index]]:
    """Chunks in the groups that `Source.read` takes: those of one shard, or else each alone."""
    groups: dict[Index, list[Index]] = defaultdict(list)
    for index in chunks:
        groups[layout.stored_object_of(index)].append(index)
    return list(groups.values())


def decode_into(
    values: NDArray[Any], box: Box, source: Source, codec: CpuCodec, index: Index, data: memoryview | None
) -> None:
    """Decodes a chunk's stored bytes, and copies its part of a box into that box's `values`."""
    layout = source.layout
    chunk = Box.single(index).scaled(layout.chunks)
    part = chunk.overlap(box)
    try:
        values[part.slices(box)] = layout.fill_value if data is None else codec.values(data)[part.slices(chunk)]
    except MemoryError:
        raise
    except Exception as error:  # Each codec has its own kinds of error.
        raise source.corrupt(index, error) from None
