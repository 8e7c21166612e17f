"""Gives the tables of all tiles the same columns, and puts their rows in one order.

A column takes the type that holds those of all tiles, and is missing in the rows of a tile that lacks it. Rows are in
the C order of their pixels, and within a pixel by position and then by the other columns. So workers and interruptions
never change the file, and tiles do not if the task finds the same rows in any.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.core.errors import WrongResultError
from tilewright.storage.arrays.tables import Table, row_count, rows_of
from tilewright.tasks.analysis.blocks import UNMERGED_ROWS
from tilewright.tasks.analysis.rows.columns import MISSING, PIXEL, VALUES
from tilewright.tasks.compute.arrays import DType


def summarise(task: str, tables: Iterable[Table]) -> Table:
    """The summary of all tiles' tables. It lists the columns in the order in which they first appear."""
    types: dict[str, DType] = {}
    counts: dict[str, int] = {}  # Each column's values that are not missing.
    rows, is_ascii = 0, True
    for table in tables:
        rows += row_count(table)
        for key in (key for key in table if key.startswith(VALUES)):
            name, column = key.removeprefix(VALUES), table[key]
            count = len(column) - int(np.count_nonzero(table.get(MISSING + name, False)))
            # An empty list has NumPy's default type, so a column without values does not decide the type.
            if count and counts.get(name):
                types[name] = _common_type(task, name, types[name], column.dtype)
            elif count or name not in types:
                types[name] = column.dtype
            counts[name] = counts.get(name, 0) + count
            is_ascii = is_ascii and name.isascii() and (column.dtype != object or all(map(str.isascii, column)))
    return {
        "name": np.array(list(types), object),
        "type": np.array([dtype.str for dtype in types.values()], object),
        "has gaps": np.array([counts[name] < rows for name in types], bool),
        "is ascii": np.array([is_ascii]),
        UNMERGED_ROWS: np.array([rows]),
    }


def _common_type(task: str, name: str, one: DType, other: DType) -> DType:
    common = np.result_type(one, other)
    kinds = {one.kind, other.kind}
    if (len(kinds) > 1 and "O" in kinds) or (common.kind == "f" and "f" not in kinds):
        first, second = ("text" if dtype.kind == "O" else dtype for dtype in (one, other))
        raise WrongResultError(
            f"{task} returned the column {name!r} as {first} for one tile and as {second} for another, and no type "
            "holds both. Give it one type, with None for missing values, and run again with --overwrite."
        )
    return common


@dataclass(frozen=True)
class JoinedColumns:
    """The columns of the whole table."""

    summary: Table  # From `summarise`.
    position_names: tuple[tuple[str, ...], ...]

    @cached_property
    def _types(self) -> dict[str, DType]:
        """If no tile has returned a column, the table has those of the positions."""
        types = dict(zip(self.summary["name"], map(np.dtype, self.summary["type"]), strict=True))
        return types or {names[0]: np.dtype(np.float64) for names in self.position_names}

    @cached_property
    def _with_gaps(self) -> list[str]:
        return list(self.summary["name"][self.summary["has gaps"]])

    @property
    def is_ascii(self) -> bool:
        """Whether all its names and texts are."""
        return bool(self.summary["is ascii"][0]) and all(map(str.isascii, self._types))

    @property
    def empty(self) -> Table:
        """The user's columns, with no rows."""
        return {name: np.zeros(0, dtype) for name, dtype in self._types.items()}

    def conformed(self, table: Table) -> Table:
        """A tile's table with every column, in its common type."""
        count, conformed = row_count(table), {PIXEL: table[PIXEL]}
        for name, dtype in self._types.items():
            missing = table.get(MISSING + name, np.full(count, VALUES + name not in table))
            if missing.all():
                conformed[VALUES + name] = np.full(count, "" if dtype.kind == "O" else 0, dtype)
            else:
                conformed[VALUES + name] = table[VALUES + name].astype(dtype, copy=False)
            if name in self._with_gaps:
                conformed[MISSING + name] = missing
        return conformed

    def arranged(self, table: Table) -> Table:
        """Conformed rows by their pixels. Those in one pixel go by position, and then by their other columns."""
        order = np.argsort(table[PIXEL], kind="stable")
        as_next = np.diff(table[PIXEL][order]) == 0
        if as_next.any():
            is_tied = np.append(as_next, False) | np.append(False, as_next)
            tied = order[is_tied]
            positions = [VALUES + name for names in self.position_names for name in names if name in self._types]
            keys = (table[name][tied] for name in reversed(dict.fromkeys([PIXEL, *positions, *table])))
            ranks = [np.unique(key, return_inverse=True)[1] if key.dtype == object else key for key in keys]
            order[is_tied] = tied[np.lexsort(ranks)]
        return rows_of(table, order)

    def for_file(self, table: Table) -> Table:
        """Conformed rows as the user's columns, whose missing values are masked."""
        columns = {name: table[VALUES + name] for name in self._types}
        return columns | {name: np.ma.MaskedArray(columns[name], table[MISSING + name]) for name in self._with_gaps}
