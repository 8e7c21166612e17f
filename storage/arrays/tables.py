"""Tables: partial results of any size, such as the statistics of one block. They are stored and recorded as chunks are.

A stage that makes tables stores one at each index of a grid. An absent table is an empty one.

Such a stage's layout has the compressor `tables`. A table is TWTABL01 and one zstd frame with a checksum. That holds a
line of JSON, which lists each column's name, NumPy type string and shape, and then each column's bytes in C order. A
column of text has `text` and its values in that line instead. A merge that would be too large stores just `unmerged
rows`, the number of rows in the tables that it read.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Index, Shape
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source, StoredChunk
from tilewright.storage.stores.disk import BytesLike

Table = dict[str, NDArray[Any]]  # Columns by name. One of text holds Python's strings.

_MAGIC = b"TWTABL01"
_TEXT = "text"  # Stands in a header in place of a NumPy type.
_STRING_BYTES = 50  # What one of Python's strings takes besides its characters.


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


def row_count(table: Table) -> int:
    """The rows of a table whose columns have one length."""
    return len(next(iter(table.values()), ()))


def table_bytes(table: Table) -> int:
    """About how much memory a table takes."""
    texts = (column for column in table.values() if column.dtype == object)
    return sum(column.nbytes for column in table.values()) + sum(
        _STRING_BYTES * len(column) + sum(map(len, column)) for column in texts
    )


def rows_of(table: Table, rows: Any) -> Table:
    """The rows that a slice, a mask or an array of numbers selects."""
    return {name: column[rows] for name, column in table.items()}


def in_pieces(table: Table, size: int) -> Iterator[Table]:
    """A table's rows, in pieces of about so many bytes."""
    count = row_count(table)
    step = max(size * count // max(table_bytes(table), 1), 1)
    return (rows_of(table, slice(start, start + step)) for start in range(0, count, step))


def concatenated(tables: Sequence[Table]) -> Table:
    """The rows of tables with the same columns, laid end to end."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def encode_table(table: Table) -> bytes:
    """A table as it is stored: a line of JSON that describes the columns, then their values, all compressed.

    The same values give the same bytes, so that a stage that reads it is not computed again in vain.
    """
    header = [
        (name, _TEXT, column.tolist()) if column.dtype == object else (name, column.dtype.str, column.shape)
        for name, column in table.items()
    ]
    numbers = (column.tobytes() for column in table.values() if column.dtype != object)
    plain = b"".join([json.dumps(header).encode(), b"\n", *numbers])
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
    for name, dtype, detail in json.loads(plain[:offset]):
        if dtype == _TEXT:
            table[name] = np.array(detail, object)
        else:
            table[name] = np.frombuffer(plain, dtype, math.prod(detail), offset).reshape(detail).copy()
            offset += table[name].nbytes
    return table


def _zstd() -> Any:
    import numcodecs

    return numcodecs.Zstd(level=1, checksum=True)
