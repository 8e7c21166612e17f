"""An array's statistics, channel by channel, from counts over blocks.

Each value has a key that sorts as it does. A first pass counts keys by their upper 16 bits, which is all there is to an
8- or 16-bit type. For a wider one, a second pass counts the lower 16 bits wherever a percentile lies.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Index
from tilewright.core.values import whole_number
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import TABLES, Blocks, Merge, PerBlock, grouped, table_stage
from tilewright.tasks.compute.arrays import Array, DType, along, module_of, to_host
from tilewright.tasks.compute.computation import SOURCE, Read
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.steps.checks import axis_number

_HALF = 16  # Bits.


BINS = 256
PERCENTILES = (1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0)
_MOST_BINS = _MOST_CHANNELS = 1 << 14
_MOST_PERCENTILES = 101


@dataclass(frozen=True)
class Counting:
    array: ArrayDescription
    channel: int | None
    bins: int
    percentiles: tuple[float, ...]

    @property
    def wide(self) -> bool:
        return self.array.dtype.itemsize > 2

    def stages(self, source: Source, output: Store) -> list[Stage]:
        blocks, stages, inputs = Blocks(self.array.shape, choose_block(source.layout)), [], {SOURCE: source}
        passes = [("count", _Count, _folded_counts), ("refine", _Refine, _folded_refinements)]
        for name, kind, fold in passes[: 1 + self.wide]:
            stages.append(table_stage(name, inputs, kind(blocks, self), blocks.grid))
            merging, grid = {TABLES: stages[-1].target.source(output)}, (min(math.prod(blocks.grid), 1),)
            stages.append(table_stage(f"merge {name}", merging, Merge(blocks.grid, fold), grid))
            inputs = {SOURCE: source, TABLES: stages[-1].target.source(output)}
        return stages

    def describe(self, counts: Table, refined: Table | None = None) -> list[dict[str, Any]]:
        """What users get, from each pass's merged table."""
        channels = 1 if self.channel is None else self.array.shape[self.channel]
        cells = math.prod(self.array.shape) // max(channels, 1)
        rows = {channel: row for row, channel in enumerate(counts.get("channel", np.zeros(0)).tolist())}
        described = []
        for channel in range(channels):
            facts = {"channel": None if self.channel is None else channel, "count": 0, "missing": cells}
            facts |= dict.fromkeys(("min", "max", "mean", "std", "percentiles", "histogram"))
            if (row := rows.get(channel)) is not None:
                facts |= self._channel(channel, row, counts, refined or {})
                facts["missing"] = cells - int(counts["count"][row])
            described.append(facts)
        return described

    def _channel(self, channel: int, row: int, counts: Table, refined: Table) -> dict[str, Any]:
        count, low, high = (counts[name][row].item() for name in ("count", "low", "high"))
        uppers, tallies = _counter(counts, "key", channel)
        edges = _edges(low, high, self.bins)

        def ranked(rank: int) -> Any:
            if rank in (0, count - 1):
                return high if rank else low
            key, within = _find(uppers, tallies, rank)
            if self.wide:
                key = key << _HALF | _find(*_counter(refined, "key", channel << _HALF | key), within)[0]
            return min(max(_values(np.array([key]), self.array.dtype)[0].item(), low), high)

        percentiles = {}
        for percent, (below, above, fraction) in zip(self.percentiles, self.ranks(count), strict=True):
            percentiles[f"{percent:.15g}"] = float(ranked(below) + (ranked(above) - ranked(below)) * fraction)
        if self.wide:
            bars, heights = _counter(refined, "bar", channel, bits=32)
            histogram = np.zeros(self.bins, np.int64)
            histogram[bars] = heights
        else:
            histogram = np.histogram(_values(uppers, self.array.dtype).astype(np.float64), edges, weights=tallies)[0]
        return {
            "count": count,
            "min": low,
            "max": high,
            "mean": _finite(counts["mean"][row].item()),
            "std": _finite(math.sqrt(counts["squares"][row] / count)),
            "percentiles": percentiles,
            "histogram": {"edges": edges.tolist(), "counts": histogram.tolist()},
        }

    def ranks(self, count: int) -> Iterator[tuple[int, int, float]]:
        """The two values that each percentile lies between, and how far, as NumPy has it by default."""
        for percent in self.percentiles:
            below = min(math.floor(place := percent / 100 * (count - 1)), count - 1)
            yield below, min(below + 1, count - 1), place - below


def _finite(value: float) -> float | None:
    """A sum may overflow float64, and JSON has no infinity."""
    return value if math.isfinite(value) else None


def _edges(low: float, high: float, bins: int) -> Any:
    low, high = (low - 0.5, high + 0.5) if low == high else (float(low), float(high))
    return 2 * np.linspace(low / 2, high / 2, bins + 1)  # Their difference might overflow.


def _counter(table: Table, name: str, prefix: int, bits: int = _HALF) -> tuple[Any, Any]:
    """Of the keys that begin with `prefix`: the rest of each, and its tally."""
    part = slice(*np.searchsorted(table[name], [prefix << bits, prefix + 1 << bits]))
    return table[name][part] - (prefix << bits), table[f"{name} tally"][part]


def _find(keys: Any, tallies: Any, rank: int) -> tuple[int, int]:
    """The key of the value with this rank, and that value's rank among those with the key."""
    at = int(np.searchsorted(np.cumsum(tallies), rank, "right"))
    return int(keys[at]), rank - int(tallies[:at].sum())


def _keys(values: Array) -> Array:
    """Unsigned. A 64-bit value has the upper half of its float64's key."""
    values = values.astype(np.float64) if values.dtype.itemsize == 8 else values
    unsigned = np.dtype(f"u{values.dtype.itemsize}")
    bits, sign = values.view(unsigned), unsigned.type(1 << 8 * unsigned.itemsize - 1)
    if values.dtype.kind == "f":
        bits = module_of(values).where(bits >= sign, ~bits, bits | sign)
    elif values.dtype.kind == "i":
        bits = bits ^ sign
    return (bits >> np.uint64(32)).astype(np.uint32) if unsigned.itemsize == 8 else bits


def _values(keys: Any, dtype: DType) -> Any:
    """Undoes `_keys`, as far as that can be done: toward zero."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits, sign = keys.astype(unsigned), unsigned.type(1 << 8 * unsigned.itemsize - 1)
    if dtype.itemsize == 8:
        bits, dtype = bits << np.uint64(32), np.dtype(np.float64)
        bits[bits < sign] |= np.uint64(0xFFFFFFFF)
    if dtype.kind == "f":
        bits = np.where(bits >= sign, bits ^ sign, ~bits)
    return bits.view(np.uint8) if dtype.kind == "b" else (bits ^ sign if dtype.kind == "i" else bits).view(dtype)


def _tallied(keys: Array) -> tuple[Any, Any]:
    """Each small key that occurs, and how often."""
    tallies = to_host(module_of(keys).bincount(keys.astype(np.int32))) if keys.size else np.zeros(0, np.int64)
    return np.flatnonzero(tallies), tallies[tallies > 0].astype(np.int64)


def _table(rows: list[dict[str, Any]]) -> Table:
    return {name: np.concatenate([np.atleast_1d(row[name]) for row in rows]) for name in rows[0]} if rows else {}


@dataclass(frozen=True)
class _Pass(PerBlock):
    counting: Counting

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        float64_copies = 2 * self.counting.wide
        return super().working_bytes(box, itemsizes) + 8 * float64_copies * math.prod(self.blocks.block)

    def channels(self, index: Index, read: Read) -> Iterator[tuple[int, Array]]:
        """The valid values of each channel that has any in a block."""
        box, axis, nodata = self.blocks.cells(index), self.counting.channel, self.counting.array.nodata
        block = read(SOURCE, box)
        xp, first = module_of(block), 0 if axis is None else box.start[axis]
        for at in range(1 if axis is None else box.shape[axis]):
            values = (block if axis is None else block[along(axis, at, at + 1)]).ravel()
            if values.dtype.kind == "f":
                values = values[xp.isfinite(values)]
            if nodata is not None:
                values = values[values != values.dtype.type(nodata)]
            if values.size:
                yield first + at, values.view(np.uint8) if values.dtype == bool else values


@dataclass(frozen=True)
class _Count(_Pass):
    def table(self, index: Index, read: Read) -> Table:
        rows = []
        for channel, values in self.channels(index, read):
            if self.counting.wide:
                keys, tallies = _tallied(_keys(values) >> np.uint32(_HALF))
                low, high, apart = to_host(values.min()), to_host(values.max()), values.astype(np.float64)
                apart -= (mean := float(apart.mean()))
                squares = float((apart * apart).sum())
            else:
                keys, tallies = _tallied(_keys(values))
                distinct = _values(keys, values.dtype)
                mean = float((distinct.astype(np.float64) * tallies).sum() / values.size)
                low, high, squares = distinct[0], distinct[-1], ((distinct - np.float64(mean)) ** 2 * tallies).sum()
            moments = {"count": values.size, "low": low, "high": high, "mean": mean, "squares": squares}
            rows.append({"channel": channel, **moments, "key": channel << _HALF | keys, "key tally": tallies})
        return _table(rows)


def _folded_counts(table: Table) -> Table:
    count = table["count"]
    reducers = {"count": np.add, "low": np.minimum, "high": np.maximum, "mean": np.add}
    folded = grouped({**table, "mean": table["mean"] * count}, "channel", reducers)
    folded["mean"] /= folded["count"]
    apart = table["mean"] - folded["mean"][np.searchsorted(folded["channel"], table["channel"])]
    squares = {"channel": table["channel"], "squares": table["squares"] + count * apart * apart}
    return folded | grouped(squares, "channel", {"squares": np.add}) | grouped(table, "key", {"key tally": np.add})


@dataclass(frozen=True)
class _Refine(_Pass):
    def followers(self, name: str) -> tuple[int | None, ...] | None:
        return (None,) if name == TABLES else None

    def table(self, index: Index, read: Read) -> Table:
        (counts,), rows = read(TABLES, Box.whole((1,))), []
        for channel, values in self.channels(index, read):
            xp, keys = module_of(values), _keys(values)
            (row,) = np.flatnonzero(counts["channel"] == channel)
            ranks = {rank for each in self.counting.ranks(int(counts["count"][row])) for rank in each[:2]}
            uppers, found = keys >> np.uint32(_HALF), [(np.zeros(0, np.int64),) * 2]
            for upper in sorted({_find(*_counter(counts, "key", channel), int(rank))[0] for rank in ranks}):
                lowers, tallies = _tallied(keys[uppers == upper] & np.uint32(0xFFFF))
                found.append(((channel << _HALF | upper) << _HALF | lowers, tallies))
            edges = _edges(counts["low"][row].item(), counts["high"][row].item(), self.counting.bins)
            bars, heights = _tallied(xp.searchsorted(xp.asarray(edges[1:-1]), values.astype(np.float64), "right"))
            keyed = dict(zip(("key", "key tally"), map(np.concatenate, zip(*found, strict=True)), strict=True))
            rows.append({**keyed, "bar": channel << 32 | bars, "bar tally": heights})
        return _table(rows)


def _folded_refinements(table: Table) -> Table:
    return grouped(table, "key", {"key tally": np.add}) | grouped(table, "bar", {"bar tally": np.add})


def plan_counting(array: ArrayDescription, channel_axis: int | str | None, bins: int, percentiles: Any) -> Counting:
    """Checks the options of `stats` against an array."""
    channel = array.channel if channel_axis is None else None
    if channel_axis not in (None, "none"):
        numeric = isinstance(channel_axis, str) and channel_axis.lstrip("-").isdecimal()
        channel = axis_number("--channel-axis", int(str(channel_axis)) if numeric else channel_axis, array)
    if channel is not None and array.shape[channel] > _MOST_CHANNELS:
        raise RefusedError(f"There are {array.shape[channel]:,} channels, and the limit is {_MOST_CHANNELS:,}.")
    if whole_number("--bins", bins, least=1) > _MOST_BINS:
        raise RefusedError(f"--bins is {bins:,}, and the limit is {_MOST_BINS:,}.")
    with contextlib.suppress(TypeError, ValueError):
        wanted = tuple(map(float, percentiles.split(",") if isinstance(percentiles, str) else np.ravel(percentiles)))
        if len(wanted) <= _MOST_PERCENTILES and all(0 <= percent <= 100 for percent in wanted):
            return Counting(array, channel, int(bins), wanted)
    raise RefusedError(f"--percentiles takes up to {_MOST_PERCENTILES} numbers from 0 to 100, not {percentiles!r}.")
