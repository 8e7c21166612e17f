"""Writes a table as CSV or Parquet, a part at a time, and reads it back.

Missing values are empty in CSV and null in Parquet. CSV is UTF-8 with all text in quotes, though a spreadsheet may
still read 007 as a number.
"""

import codecs
import contextlib
import importlib.util
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError, install_command
from tilewright.storage.arrays.tables import Table, in_pieces

TABLE_SUFFIXES = (".csv", ".parquet")

_CSV_PIECE_BYTES = 1 << 20  # Of the columns that are turned into Python's strings at once.
_CSV_COLUMN_BYTES = 256  # And at least so many of each, since a wide table costs by its columns.
# A spreadsheet runs a cell that begins so. Earlier apostrophes count too, so that the one added can be told from them.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$|^$')
# A cell with its quotes, and what ends it. The csv module would not tell the text "007" from a number.
_CELL = re.compile(r'("[^"]*(?:""[^"]*)*"|[^,\r\n]*)(,|\r?\n)')
_BOOLEANS = {"True": True, "False": False}


class FileTable(NamedTuple):
    """A table on its way to a file."""

    empty: Table  # Its columns and their types, with no rows.
    parts: Iterable[Table]  # Its rows. Masked values are missing.
    marks_utf8: bool = False  # CSV begins with a byte order mark, without which Excel misreads all but ASCII.


def require_format(name: str) -> None:
    """Refuses a file name whose suffix names no format that can be written here."""
    if not name.lower().endswith(TABLE_SUFFIXES):
        raise RefusedError(f"A table's name must end in .csv or .parquet, but is {name}.")
    if _is_parquet(name) and not importlib.util.find_spec("pyarrow"):
        raise RefusedError(f"Parquet needs pyarrow. Run {install_command('parquet')}, or write a .csv file.")


def encode_file(name: str, table: FileTable) -> Iterator[bytes]:
    """The bytes of a table's file, in parts. The suffix of `name` chooses the format."""
    if _is_parquet(name):
        return _encode_parquet(table.empty, table.parts)
    return itertools.chain([codecs.BOM_UTF8] if table.marks_utf8 else [], _encode_csv(table.empty, table.parts))


def decode_file(name: str, data: bytes) -> Table:
    """The columns in a table's file. A missing value is NaN among numbers, and otherwise None."""
    if not _is_parquet(name):
        return _decode_csv(data.decode("utf-8-sig"))
    from pyarrow import parquet

    table = parquet.read_table(io.BytesIO(data))
    return {key: table[key].to_numpy() for key in table.column_names}


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _encode_csv(empty: Table, parts: Iterable[Table]) -> Iterator[bytes]:
    names = (_as_text(name) for name in empty)
    yield (",".join(_quoted(name) if _NEEDS_QUOTES.search(name) else name for name in names) + "\n").encode()
    missing = _missing_cell(len(empty))
    for part in parts:
        masks = {name: np.ma.getmaskarray(column) for name, column in part.items()}
        values = {name: np.ma.getdata(column) for name, column in part.items()}
        for piece in in_pieces(values, max(_CSV_PIECE_BYTES, _CSV_COLUMN_BYTES * len(values))):
            columns = []
            for name, column in piece.items():
                columns.append(cells := _cells(column))
                for row in np.flatnonzero(masks[name][: len(column)]).tolist():
                    cells[row] = missing
                masks[name] = masks[name][len(column) :]
            yield ("\n".join(map(",".join, zip(*columns, strict=True))) + "\n").encode()


def _missing_cell(column_count: int) -> str:
    return "" if column_count > 1 else '""'  # Readers skip a blank line.


def _cells(column: NDArray[Any]) -> list[str]:
    """The CSV cells of a column. A float has the fewest digits that give it back in its own type."""
    if column.dtype == object:
        return [_quoted(_as_text(text)) for text in column]
    return list(map(str, column if column.dtype == np.float32 else column.tolist()))


def _as_text(text: str) -> str:
    """The text, with an apostrophe before it if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _decode_csv(text: str) -> Table:
    rows: list[list[str]] = [[]]
    for match in _CELL.finditer(text.rstrip("\r\n") + "\n"):
        rows[-1].append(match[1])
        if match[2] != ",":
            rows.append([])
    rows.pop()
    if any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("its rows differ in length")
    missing = _missing_cell(len(rows[0]))
    return {_text_in(name): _column(cells, missing) for name, *cells in zip(*rows, strict=True)}


def _column(cells: list[str], missing: str) -> NDArray[Any]:
    """The inverse of `_cells`. Text, which is in quotes, does not convert to a number."""
    if (present := set(cells) - {missing}) and present <= _BOOLEANS.keys():
        return np.array([_BOOLEANS.get(cell) for cell in cells])
    for dtype in (np.int64, np.uint64, np.float64):
        with contextlib.suppress(ValueError, OverflowError):
            return np.array(["nan" if cell == missing else cell for cell in cells], dtype)
    return np.array([None if cell == missing else _text_in(cell) for cell in cells], object)


def _text_in(cell: str) -> str:
    """A cell's text, without what `_quoted` and `_as_text` have added."""
    text = cell[1:-1].replace('""', '"') if cell.startswith('"') else cell
    return text.removeprefix("'") if _FORMULA.match(text) else text


class _Outlet(io.RawIOBase):
    """A file that holds only what was written since it was last drained."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def drain(self) -> bytes:
        data, self._pieces = b"".join(self._pieces), []
        return data


def _encode_parquet(empty: Table, parts: Iterable[Table]) -> Iterator[bytes]:
    import pyarrow
    from pyarrow import parquet

    texts = [name for name, column in empty.items() if column.dtype == object]
    schema = pyarrow.schema(
        (name, pyarrow.string() if name in texts else pyarrow.from_numpy_dtype(column.dtype))
        for name, column in empty.items()
    )
    outlet = _Outlet()
    with parquet.ParquetWriter(outlet, schema) as writer:
        for part in parts:
            writer.write_table(pyarrow.table(part, schema))
            yield outlet.drain()
    yield outlet.drain()
