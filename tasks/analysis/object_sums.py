"""The sums from which `measure` describes an object, and how those of its parts combine.

A table of them is on either device. It has a row for each part, and these columns, of which the last five have a
value for each channel.

    label, size         The part's label, and how many pixels it has.
    start, stop         Its box.
    moment              The sum of its pixels' positions.
    intensity, valid    The sum of the intensities that are not missing, and their number.
    min, max            The extremes of those, if they are asked for.
    std                 The sum of their squared distances from their mean, if that is asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.segments import group_by, reduce_segments
from tilewright.tasks.compute.arrays import Array, DType, array_module, extreme_value

STATISTICS = ("mean", "min", "max", "sum", "std", "count")
CHANNEL_COLUMNS = ("intensity", "valid", "min", "max", "std")

_REDUCERS = {"start": np.minimum, "stop": np.maximum, "size": np.add, "moment": np.add}
_REDUCERS |= {"intensity": np.add, "valid": np.add, "min": np.minimum, "max": np.maximum, "std": np.add}


def parse_statistics(value: Sequence[str] | str | None) -> tuple[str, ...]:
    """The statistics that --stats asks for. The count comes with any of them."""
    if value is None:
        return ("mean",)
    words = value.split(",") if isinstance(value, str) else value
    if not isinstance(words, Sequence) or not words:
        raise RefusedError(f"--stats takes some of {','.join(STATISTICS)}, not {value!r}.")
    names = [str(word).strip() for word in words]
    for name in names:
        if name not in STATISTICS:  # All are listed, since the nearest name to "median" is another statistic.
            raise RefusedError(f"--stats cannot be {name!r}. Choose from: {', '.join(STATISTICS)}.")
    return tuple(dict.fromkeys([*names, "count"]))


def run_table(labels: Array, start: Array, length: Array) -> Table:
    """A table with a row for each run of one label along the last axis, without its intensities."""
    stop = start + 1
    stop[:, -1] += length - 1
    moment = start * length[:, None].astype(np.float64)
    moment[:, -1] += length * (length - 1) / 2
    return {
        "label": labels.astype(np.uint8) if labels.dtype == bool else labels,
        "start": start,
        "stop": stop,
        "size": length.astype(np.int64),
        "moment": moment,
    }


@dataclass(frozen=True)
class Intensities:
    """The statistics that are wanted of an image."""

    statistics: tuple[str, ...]
    dtype: DType  # The image's.

    @property
    def further_columns(self) -> list[str]:
        """The columns that they need besides the sum and the count."""
        return [name for name in ("min", "max", "std") if name in self.statistics]

    def blank(self, rows: int, channels: int, xp: Any = np) -> Table:
        """The columns of parts that have no valid pixel."""
        initials = {name: self._initial(name) for name in ("intensity", "valid", *self.further_columns)}
        return {name: xp.full((rows, channels), initial, initial.dtype) for name, initial in initials.items()}

    def _initial(self, name: str) -> Any:
        """What a column holds for no pixels, in its type."""
        if name not in ("min", "max"):
            return np.float64(0)
        exact = np.dtype({"f": "float64", "b": "uint8"}.get(self.dtype.kind, self.dtype.name))
        return extreme_value(exact, largest=name == "min")

    def fill(self, table: Table, channel: int, values: Array, valid: Array) -> None:
        """Fills in one channel of a table of runs, from the values of their pixels, laid end to end."""
        xp, starts = array_module(values), table["size"].cumsum() - table["size"]

        def fill_column(name: str, pixels: Array) -> Array:
            pixels = xp.where(valid, pixels.astype(table[name].dtype, copy=False), self._initial(name))
            table[name][:, channel] = column = reduce_segments(_REDUCERS[name], pixels, starts)
            return column

        with np.errstate(all="ignore"):
            sums, counts = fill_column("intensity", values), fill_column("valid", valid)
            if "std" in table:
                begins_run = xp.zeros(len(values), np.int64)
                begins_run[starts[1:]] = 1
                distances = values.astype(np.float64) - (sums / counts)[begins_run.cumsum()]
                fill_column("std", distances * distances)
        for name in ("min", "max"):
            if name in table:
                fill_column(name, values)

    def columns(self, table: Table) -> Table:
        """The statistics of whole objects by their names in the file, each with a column for each channel."""
        counts, columns = table["valid"], Table()
        for name in self.statistics:
            with np.errstate(invalid="ignore"):
                if name == "mean":
                    values = table["intensity"] / counts
                elif name == "std":
                    values = np.sqrt(table["std"] / counts)
                elif name in ("min", "max") and table[name].dtype.kind == "f":
                    values = np.where(counts > 0, table[name], np.nan)
                elif name in ("min", "max"):
                    values = np.ma.MaskedArray(table[name], counts == 0)
                else:
                    values = table["intensity"] if name == "sum" else counts.astype(np.int64)
            columns["valid_pixels" if name == "count" else f"{name}_intensity"] = values
        return columns


def reduce_by_label(table: Table) -> Table:
    """A row for each label, or if there are slabs, for each slab and each label within it."""
    if "slab" not in table:
        return _reduce_by(table, "label")
    labels, ranks = np.unique(table["label"], return_inverse=True)
    merged = _reduce_by(table | {"key": table["slab"] * len(labels) + ranks}, "key")
    slabs, ranks = np.divmod(merged.pop("key"), len(labels))
    return merged | {"slab": slabs, "label": labels[ranks]}


def _reduce_by(table: Table, key: str) -> Table:
    """A row for each value of a column, in rising order."""
    xp = array_module(table[key])
    reducers = {name: ufunc for name, ufunc in _REDUCERS.items() if name in table}
    if (table[key][1:] > table[key][:-1]).all():
        return {name: table[name] for name in (key, *reducers)}
    with np.errstate(all="ignore"):
        merged = group_by(table, key, reducers)
        if "std" in table:  # Chan's rule. Plain sums of squares would cancel where the mean is large.
            means = (merged["intensity"] / merged["valid"])[xp.searchsorted(merged[key], table[key])]
            shifts = xp.where(table["valid"] > 0, table["intensity"] / table["valid"] - means, 0.0)
            between = {key: table[key], "std": table["valid"] * shifts * shifts}
            merged["std"] += group_by(between, key, {"std": np.add})["std"]
    return merged
