"""Tables: partial results of any size, such as the statistics of one block. They are stored and recorded as chunks are.

A stage that makes tables stores one at each index of a grid. An absent table is an empty one.
"""

import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Index, Shape
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source, StoredChunk
from tilewright.storage.stores.disk import BytesLike

Table = dict[str, NDArray[Any]]  # Columns by name.

_MAGIC = b"TWTABL01"


class TableGrid(Layout):
    """The keys of a grid of tables. It numbers them as a layout numbers chunks, but has no values of its own."""

    RECORDED_AS = "tables"  # The job record has this where an array has its compressor.

    @classmethod
    def of(cls, grid: Shape) -> Layout:
        """A grid with so many tables along each axis."""
        return cls.plain(grid, np.dtype(np.uint8), (1,) * len(grid), b"\0")

    @property
    def noun(self) -> str:
        return "table"

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"compressor": self.RECORDED_AS}


class TableSource(Source):
    """The tables of an earlier stage, to read."""

    def table(self, index: Index, stored: StoredChunk) -> Table:
        """Decodes the table that was read at this index."""
        try:
            return decode_table(stored.data)
        except (ValueError, RuntimeError) as error:
            raise self.corrupt(index, error) from None

    def decodes(self, index: Index) -> bool:
        """Always False. No other program writes tables, so one that has changed is damaged, whatever it holds."""
        return False

    @property
    def _max_stored_bytes(self) -> float:
        return math.inf


def encode_table(table: Table) -> bytes:
    """A table as it is stored: a line of JSON that describes the columns, then their values, all compressed.

    The same values give the same bytes, so that a stage that reads it is not computed again in vain.
    """
    header = json.dumps([(name, column.dtype.str, column.shape) for name, column in table.items()]).encode()
    plain = b"".join([header, b"\n", *(column.tobytes() for column in table.values())])
    return _MAGIC + bytes(_zstd().encode(plain))


def decode_table(data: BytesLike | None) -> Table:
    """The inverse of `encode_table`. An absent table is empty."""
    if data is None:
        return {}
    if bytes(data[: len(_MAGIC)]) != _MAGIC:
        raise ValueError("it is no table")
    plain = bytes(_zstd().decode(data[len(_MAGIC) :]))
    table = Table()
    offset = plain.index(b"\n") + 1
    for name, dtype, shape in json.loads(plain[:offset]):
        table[name] = np.frombuffer(plain, dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += table[name].nbytes
    return table


def _zstd() -> Any:
    import numcodecs

    return numcodecs.Zstd(level=1, checksum=True)
