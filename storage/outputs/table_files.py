"""Writes a table of columns as CSV or Parquet, a part at a time."""

import csv
import importlib.util
import io
from collections.abc import Iterator

from tilewright.core.errors import RefusedError, install_command
from tilewright.storage.arrays.tables import Table

_ROWS_PER_PART = 1 << 18


def require_format(name: str) -> None:
    """Refuses a file name whose suffix names no format that can be written here."""
    if not name.lower().endswith((".csv", ".parquet")):
        raise RefusedError(f"A table's name must end in .csv or .parquet, but is {name}.")
    if _is_parquet(name) and not importlib.util.find_spec("pyarrow"):
        raise RefusedError(f"Parquet needs pyarrow. Run {install_command('parquet')}, or write a .csv file.")


def encode_file(name: str, table: Table) -> Iterator[bytes]:
    """The bytes of a table's file, in parts. The suffix of `name` chooses the format."""
    row_count = len(next(iter(table.values())))
    starts = range(0, max(row_count, 1), _ROWS_PER_PART)  # An empty table has one part too, for its header.
    parts = ({key: column[start : start + _ROWS_PER_PART] for key, column in table.items()} for start in starts)
    return _encode_parquet(parts) if _is_parquet(name) else _encode_csv(parts)


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _encode_csv(parts: Iterator[Table]) -> Iterator[bytes]:
    for number, part in enumerate(parts):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if number == 0:
            writer.writerow(list(part))  # The columns' names.
        writer.writerows(zip(*(column.tolist() for column in part.values()), strict=True))
        yield text.getvalue().encode()


def _encode_parquet(parts: Iterator[Table]) -> Iterator[bytes]:
    import pyarrow
    from pyarrow import parquet

    buffer = io.BytesIO()
    first = pyarrow.table(next(parts))
    with parquet.ParquetWriter(buffer, first.schema) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(pyarrow.table(part))
    yield buffer.getvalue()
