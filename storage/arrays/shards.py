"""The index that locates chunks within a shard."""

import math
import operator

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Index
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.store import Extent, Reader

NO_CHUNK = (1 << 64) - 1  # The offset and the length of a chunk that is absent.
ShardIndex = NDArray[np.uint64]  # Offset and length for each chunk position.

_ENTRY_BYTES = 16
_CHECKSUM_BYTES = 4


def empty_index(layout: Layout) -> ShardIndex:
    """The index of a shard that holds no chunk."""
    return np.full((*layout.chunks_per_object, 2), NO_CHUNK, "<u8")


def position(layout: Layout, chunk: Index) -> Index:
    """A chunk's index within its shard, from its index in the array."""
    return tuple(map(operator.mod, chunk, layout.chunks_per_object))


def encode_index(index: ShardIndex) -> bytes:
    """An index as it is stored, with its checksum."""
    table = index.tobytes()
    return table + _crc(table)


def index_extent(layout: Layout) -> Extent:
    """Where a shard's index lies, with its checksum. A negative offset counts from the shard's end."""
    size = _table_bytes(layout)
    if layout.index_checksum:
        size += _CHECKSUM_BYTES
    offset = 0 if layout.index_first else -size
    return offset, size


def read_index(reader: Reader, layout: Layout) -> ShardIndex:
    """Reads the index of an open shard. Raises ValueError if it is cut short or corrupt."""
    offset, size = index_extent(layout)
    if offset < 0:
        offset = max(reader.version.size + offset, 0)
    data = bytes(reader.read(offset, size))
    if len(data) < size:
        raise ValueError("it is shorter than its index")
    table_bytes = _table_bytes(layout)
    if layout.index_checksum and _crc(data[:table_bytes]) != data[table_bytes:]:
        raise ValueError("its index fails its checksum")
    return np.frombuffer(data, "<u8", table_bytes // 8).reshape(*layout.chunks_per_object, 2)


def _table_bytes(layout: Layout) -> int:
    return _ENTRY_BYTES * math.prod(layout.chunks_per_object)


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CHECKSUM_BYTES, "little")
