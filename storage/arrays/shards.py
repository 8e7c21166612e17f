"""The index that locates chunks within a shard."""

import math
import operator

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Index
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.store import Extent, Reader

NO_CHUNK = (1 << 64) - 1
ShardIndex = NDArray[np.uint64]  # Offset and length for each chunk position.


def empty_index(layout: Layout) -> ShardIndex:
    return np.full((*layout.per_object, 2), NO_CHUNK, "<u8")


def position(layout: Layout, chunk: Index) -> Index:
    return tuple(map(operator.mod, chunk, layout.per_object))


def encode_index(index: ShardIndex) -> bytes:
    table = index.tobytes()
    return table + _crc(table)


def index_extent(layout: Layout) -> Extent:
    """A negative offset counts from the shard's end."""
    stored = 16 * math.prod(layout.per_object) + 4 * layout.index_checksum
    return 0 if layout.index_first else -stored, stored


def read_index(reader: Reader, layout: Layout) -> ShardIndex:
    offset, stored = index_extent(layout)
    size = stored - 4 * layout.index_checksum
    data = bytes(reader.read(offset and max(reader.version.size + offset, 0), stored))
    if len(data) < stored:
        raise ValueError("it is shorter than its index")
    if layout.index_checksum and _crc(data[:size]) != data[size:]:
        raise ValueError("its index fails its checksum")
    return np.frombuffer(data, "<u8", size // 8).reshape(*layout.per_object, 2)


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
