"""Tables: partial results of any size, stored and recorded as chunks are.

A stage that makes them has a layout with one cell for each table. An absent table is an empty one.
"""

import json
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Shape
from tilewright.storage.arrays.layout import TABLES, Compressor, Layout
from tilewright.storage.stores.disk import Data

Table = dict[str, NDArray[Any]]

_MAGIC = b"TWTABL01"


def table_layout(grid: Shape) -> Layout:
    return replace(Layout.plain(grid, np.dtype(np.uint8), (1,) * len(grid), b"\0"), compressor=Compressor(TABLES))


def encode_table(table: Table) -> bytes:
    """The same bytes for the same values, so that a stage that reads it is not computed again in vain."""
    header = json.dumps([(name, column.dtype.str, column.shape) for name, column in table.items()]).encode()
    return _MAGIC + bytes(_zstd().encode(b"".join([header, b"\n", *(column.tobytes() for column in table.values())])))


def decode_table(data: Data | None) -> Table:
    if data is None:
        return {}
    if bytes(data[: len(_MAGIC)]) != _MAGIC:
        raise ValueError("it is no table")
    plain = bytes(_zstd().decode(data[len(_MAGIC) :]))
    table, at = Table(), plain.index(b"\n") + 1
    for name, dtype, shape in json.loads(plain[:at]):
        table[name] = np.frombuffer(plain, dtype, math.prod(shape), at).reshape(shape).copy()
        at += table[name].nbytes
    return table


def _zstd() -> Any:
    import numcodecs

    return numcodecs.Zstd(level=1, checksum=True)
