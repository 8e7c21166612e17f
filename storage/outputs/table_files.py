"""Writes a table of columns as CSV or Parquet, a part at a time."""

import csv
import importlib.util
import io
from collections.abc import Iterator

from tilewright.core.errors import RefusedError, install_command
from tilewright.storage.arrays.tables import Table

_ROWS = 1 << 18


def require_format(name: str) -> None:
    if not name.lower().endswith((".csv", ".parquet")):
        raise RefusedError(f"A table's name must end in .csv or .parquet, but is {name}.")
    if _is_parquet(name) and not importlib.util.find_spec("pyarrow"):
        raise RefusedError(f"Parquet needs pyarrow. Run {install_command('parquet')}, or write a .csv file.")


def encoded(name: str, table: Table) -> Iterator[bytes]:
    starts = range(0, max(len(next(iter(table.values()))), 1), _ROWS)
    parts = ({key: column[at : at + _ROWS] for key, column in table.items()} for at in starts)
    return _parquet(parts) if _is_parquet(name) else _csv(parts)


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _csv(parts: Iterator[Table]) -> Iterator[bytes]:
    for number, part in enumerate(parts):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows([list(part)] * (number == 0))
        writer.writerows(zip(*(column.tolist() for column in part.values()), strict=True))
        yield text.getvalue().encode()


def _parquet(parts: Iterator[Table]) -> Iterator[bytes]:
    import pyarrow
    from pyarrow import parquet

    buffer, first = io.BytesIO(), pyarrow.table(next(parts))
    with parquet.ParquetWriter(buffer, first.schema) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(pyarrow.table(part))
    yield buffer.getvalue()
