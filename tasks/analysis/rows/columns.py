"""Turns what a task returns into columns of numbers or text on the host, and stores those in a table.

A column is a NumPy or CuPy array, a list, or one value for every row. None and masked values are missing.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.core.errors import WrongResultError
from tilewright.core.formatting import format_shape
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.compute.arrays import array_module, on_gpu, to_host

Columns = dict[str, np.ma.MaskedArray[Any, Any]]  # Missing values are masked, and are zero or empty under the mask.

# A stored table has each row's pixel, as a flat index, and then the user's columns under these prefixes.
PIXEL = "pixel"
VALUES = "values of "
MISSING = "missing from "  # Only for a column that has missing values.


def checked_columns(task: str, result: Any) -> Columns:
    """The columns that a task has returned. None stands for no rows, and a single value for one in every row."""
    if result is None:
        return {}
    if not isinstance(result, Mapping) and not (hasattr(result, "columns") and hasattr(result, "items")):
        raise WrongResultError(
            f"{task} returned {type(result).__name__}, but it has table=True. "
            'Return a dict of columns, such as {"y": rows, "x": columns}.'
        )
    columns: Columns = {}
    for key, values in result.items():
        if not isinstance(key, str | int | np.integer) or str(key) in columns:
            raise WrongResultError(
                f"{task} returned a column named {key!r}. Give each column a text of its own as its name."
            )
        try:
            columns[_text(str(key))] = _column(values)
        except (TypeError, ValueError) as error:
            raise WrongResultError(f"{task} returned the column {key!r}, but {error}.") from None
    lengths = {name: len(column) for name, column in columns.items() if column.ndim}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
        raise WrongResultError(f"{task} returned columns with different numbers of rows: {listed}.")
    count = next(iter(lengths.values()), 1)
    return {name: column if column.ndim else column.reshape(1).repeat(count) for name, column in columns.items()}


def as_stored(columns: Columns) -> Table:
    """The columns, without the pixels, as a tile's table has them."""
    table = {VALUES + name: column.data for name, column in columns.items()}
    return table | {MISSING + name: np.ma.getmaskarray(each) for name, each in columns.items() if each.mask.any()}


def _column(values: Any) -> np.ma.MaskedArray[Any, Any]:
    """One column, with no axis if it is a single value."""
    if isinstance(values, list | tuple):
        return _from_items(list(map(_on_host, values)))
    if hasattr(values, "isna") and not isinstance(values.dtype, np.dtype):  # NumPy would make floats of pandas' Int64.
        return _from_items(values.to_numpy(object, na_value=None).tolist())
    array = np.asanyarray(_on_host(values))
    if array.ndim > 1:
        raise ValueError(f"it has shape {format_shape(array.shape)}. Give each row one value, in several columns")
    if array.dtype.kind in "OUST":
        column = _from_items(array.reshape(-1).tolist(), is_text=array.dtype.kind != "O")
        return column if array.ndim else column.reshape(())
    return _numbers(array)


def _on_host(values: Any) -> Any:
    return to_host(array_module(values).asarray(values)) if on_gpu(values) else values


def _numbers(array: Any) -> np.ma.MaskedArray[Any, Any]:
    """A copy of numbers, since the task may reuse its arrays, in a type that both formats have."""
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"it holds {array.dtype}. Give real numbers of up to 64 bits, booleans or text")
    dtype = np.result_type(array.dtype, np.float32) if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
    return np.ma.MaskedArray(np.array(np.ma.filled(array, 0), dtype), np.ma.getmaskarray(array).copy())


def _from_items(items: list[Any], *, is_text: bool = False) -> np.ma.MaskedArray[Any, Any]:
    """A column of Python's values. None is missing, and so is NaN among text, as in pandas."""
    if is_text or any(isinstance(item, str | bytes) for item in items):
        missing = [item is None or (isinstance(item, float) and math.isnan(item)) for item in items]
        texts = ["" if is_missing else _text(item) for item, is_missing in zip(items, missing, strict=True)]
        return np.ma.MaskedArray(np.array(texts, object), np.array(missing, bool))
    is_given = np.array([item is not None for item in items], bool)
    given = [item for item in items if item is not None]
    if any(np.ndim(item) for item in given if not isinstance(item, int | float)):
        raise ValueError("it has several values in a row. Give each row one value, in several columns")
    numbers = np.array(given)
    if numbers.dtype.kind == "f" and given and all(isinstance(item, int) and item >= 0 for item in given):
        numbers = np.array(given, np.uint64)  # NumPy rounds a mix of large and small integers.
    values = np.zeros(len(items), numbers.dtype)
    values[is_given] = numbers
    return _numbers(np.ma.MaskedArray(values, ~is_given))


def _text(item: Any) -> str:
    if not isinstance(item, str | bytes):
        raise TypeError(f"it mixes text with {type(item).__name__}. Give one kind of value, and None for missing")
    try:
        return (item if isinstance(item, bytes) else item.encode()).decode()
    except UnicodeError:
        raise ValueError(f"{item[:40]!r} is not valid UTF-8. Decode it in the task") from None
