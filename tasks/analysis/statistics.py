"""The `stats` job: an array's statistics, channel by channel, from counts over blocks.

Each value has a key that sorts as it does. A first pass counts keys by their upper 16 bits, which is all there is to an
8- or 16-bit type. For a wider one, a second pass counts the lower 16 bits wherever a percentile lies, and
the histogram's bins.

A table holds all channels, so each key is stored with a prefix in its higher bits: the channel, and in the second pass
the upper 16 bits as well. Each column of keys has a column of tallies beside it, and is sorted.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Index
from tilewright.core.validation import whole_number
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import Table
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import TABLES, BlockComputation, Blocks, merge_stage, table_stage
from tilewright.tasks.analysis.segments import group_by
from tilewright.tasks.analysis.sort_keys import from_keys, to_keys
from tilewright.tasks.compute.arrays import Array, array_module, slice_along, to_host
from tilewright.tasks.compute.computation import SOURCE, Read
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.steps.checks import axis_index
from tilewright.tasks.steps.decoding import View, as_counts, as_physical

DEFAULT_BINS = 256
DEFAULT_PERCENTILES = (1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0)

_PASS_BITS = 16  # The bits of a key that one pass counts.
_BIN_BITS = 32  # The bits below its channel in which a histogram's bin is stored.
_MAX_BINS = 1 << 14
_MAX_CHANNELS = 1 << 14
_MAX_PERCENTILES = 101


class PercentileRank(NamedTuple):
    """Where a percentile lies among the sorted values."""

    below: int  # The rank of the value below it.
    above: int  # The rank of the value above it.
    fraction: float  # How far it lies from the first to the second.


@dataclass(frozen=True)
class StatsPlan:
    """What `stats` does for one array."""

    array: ArrayDescription
    channel: int | None  # The channel axis. Without one, all the values are taken together.
    bins: int
    percentiles: tuple[float, ...]

    @property
    def needs_second_pass(self) -> bool:
        """Whether the stored values have more than 16 bits, so that a second pass is needed."""
        return self.array.dtype.itemsize > 2

    @cached_property
    def counted(self) -> View:
        """The values that the passes count. Narrow packed data is scaled only afterwards, which spares a pass."""
        return as_physical(self.array) if self.needs_second_pass else as_counts(self.array)

    def stages(self, source: Source, output: Store) -> list[Stage]:
        """For each pass, the stage that counts in each block and the one that merges those counts."""
        blocks = Blocks(self.array.shape, choose_block(source.layout))
        count = table_stage("count", {SOURCE: source}, _CountPass(blocks, self), blocks.grid)
        merge_count = merge_stage("merge count", count, blocks.grid, _reduce_counts, output)
        if not self.needs_second_pass:
            return [count, merge_count]
        inputs = {SOURCE: source, TABLES: merge_count.target.source(output)}
        refine = table_stage("refine", inputs, _RefinePass(blocks, self), blocks.grid)
        merge_refine = merge_stage("merge refine", refine, blocks.grid, _reduce_refinements, output)
        return [count, merge_count, refine, merge_refine]

    def describe(self, counts: Table, refined: Table | None = None) -> list[dict[str, Any]]:
        """The statistics of each channel as users get them, from each pass's merged table."""
        channel_count = 1 if self.channel is None else self.array.shape[self.channel]
        channel_size = math.prod(self.array.shape) // max(channel_count, 1)
        # A channel with no valid value has no row.
        rows = {channel: row for row, channel in enumerate(counts.get("channel", np.zeros(0)).tolist())}
        names = self.array.channel_names if self.channel is not None and self.channel == self.array.channel else ()
        described = []
        for channel in range(channel_count):
            statistics: dict[str, Any] = {"channel": None if self.channel is None else channel}
            if names:
                statistics["name"] = names[channel]
            statistics |= {"count": 0, "missing": channel_size}
            statistics |= dict.fromkeys(("min", "max", "mean", "std", "percentiles", "histogram"))
            row = rows.get(channel)
            if row is not None:
                statistics |= self._describe_channel(channel, row, counts, refined or {})
                statistics["missing"] = channel_size - int(counts["count"][row])
            described.append(statistics)
        return described

    def _describe_channel(self, channel: int, row: int, counts: Table, refined: Table) -> dict[str, Any]:
        """The statistics of a channel that has valid values, and this `row` in `counts`."""
        count, low, high = (counts[name][row].item() for name in ("count", "low", "high"))
        mean, deviation = counts["mean"][row].item(), math.sqrt(counts["squares"][row] / count)
        keys, tallies = _keys_with_prefix(counts, "key", channel)
        dtype, packing = self.counted.array.dtype, self.array.packing
        scaling = View(self.counted.array)
        if packing and packing.is_scaled and not self.needs_second_pass:
            scaling = as_physical(replace(self.counted.array, packing=packing))
            if packing.scale < 0:
                keys, tallies, low, high = keys[::-1], tallies[::-1], high, low
            low, high = scaling.apply(np.array([low, high], dtype)).tolist()
            mean, deviation = mean * packing.scale + packing.offset, deviation * abs(packing.scale)
        edges = _bin_edges(low, high, self.bins)

        def value_at(rank: int) -> Any:
            if rank == 0:
                return low
            if rank == count - 1:
                return high
            key, rank_within_key = _find_rank(keys, tallies, rank)
            if self.needs_second_pass:
                lower_keys, lower_tallies = _keys_with_prefix(refined, "key", (channel << _PASS_BITS) | key)
                lower_key, _ = _find_rank(lower_keys, lower_tallies, rank_within_key)
                key = (key << _PASS_BITS) | lower_key
            value = scaling.apply(from_keys(np.array([key]), dtype))[0].item()
            return min(max(value, low), high)

        percentiles = {}
        for percent, rank in zip(self.percentiles, self.percentile_ranks(count), strict=True):
            below, above = value_at(rank.below), value_at(rank.above)
            percentiles[f"{percent:.15g}"] = float(below + (above - below) * rank.fraction)
        if self.needs_second_pass:
            bins, heights = _keys_with_prefix(refined, "bar", channel, bits=_BIN_BITS)
            histogram = np.zeros(self.bins, np.int64)
            histogram[bins] = heights
        else:
            distinct = scaling.apply(from_keys(keys, dtype)).astype(np.float64)
            histogram = np.histogram(distinct, edges, weights=tallies)[0]
        return {
            "count": count,
            "min": low,
            "max": high,
            "mean": _finite_or_none(mean),
            "std": _finite_or_none(deviation),
            "percentiles": percentiles,
            "histogram": {"edges": edges.tolist(), "counts": histogram.tolist()},
        }

    def percentile_ranks(self, count: int) -> Iterator[PercentileRank]:
        """Where each percentile lies among `count` values, as NumPy has it by default."""
        for percent in self.percentiles:
            position = percent / 100 * (count - 1)
            below = min(math.floor(position), count - 1)
            yield PercentileRank(below, min(below + 1, count - 1), position - below)


def _finite_or_none(value: float) -> float | None:
    """The value, or None for one that is not finite. A sum may overflow float64, and JSON has no infinity."""
    return value if math.isfinite(value) else None


def _bin_edges(low: float, high: float, bins: int) -> Any:
    """The edges of a histogram's bins, which are evenly spaced from `low` to `high`."""
    low, high = (low - 0.5, high + 0.5) if low == high else (float(low), float(high))
    return 2 * np.linspace(low / 2, high / 2, bins + 1)  # Halved, since their difference might overflow.


def _keys_with_prefix(table: Table, name: str, prefix: int, bits: int = _PASS_BITS) -> tuple[Any, Any]:
    """The lowest `bits` of each key in a column that has `prefix` above those, and the tallies of those keys."""
    part = slice(*np.searchsorted(table[name], [prefix << bits, (prefix + 1) << bits]))
    return table[name][part] - (prefix << bits), table[f"{name} tally"][part]


def _find_rank(keys: Any, tallies: Any, rank: int) -> tuple[int, int]:
    """The key of the value with this rank, and that value's rank among those with the key."""
    index = int(np.searchsorted(np.cumsum(tallies), rank, "right"))
    return int(keys[index]), rank - int(tallies[:index].sum())


def _tally(keys: Array) -> tuple[Any, Any]:
    """Each key that occurs, and how often, on the host. The keys must be small."""
    tallies = to_host(array_module(keys).bincount(keys.astype(np.int32))) if keys.size else np.zeros(0, np.int64)
    return np.flatnonzero(tallies), tallies[tallies > 0].astype(np.int64)


def _join_channels(channels: list[dict[str, Any]]) -> Table:
    """One table from the entries of each channel, which are scalars or arrays."""
    if not channels:
        return {}
    return {name: np.concatenate([np.atleast_1d(entries[name]) for entries in channels]) for name in channels[0]}


@dataclass(frozen=True)
class _Pass(BlockComputation):
    """The base of both passes over the array."""

    plan: StatsPlan

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        float64_copies = 2 if self.plan.needs_second_pass else 0
        if self.plan.needs_second_pass and self.plan.array.packing:
            float64_copies += 2
        return super().working_bytes(box, itemsizes) + 8 * float64_copies * math.prod(self.blocks.block)

    def valid_values(self, index: Index, read: Read) -> Iterator[tuple[int, Array]]:
        """Each channel that has valid values in a block, with those values."""
        axis, nodata = self.plan.channel, self.plan.counted.array.nodata
        box = self.blocks.box(index)
        block = self.plan.counted.apply(read(SOURCE, box))
        xp = array_module(block)
        first_channel = 0 if axis is None else box.start[axis]
        channel_count = 1 if axis is None else box.shape[axis]
        for offset in range(channel_count):
            values = (block if axis is None else block[slice_along(axis, offset, offset + 1)]).ravel()
            if values.dtype.kind == "f":
                values = values[xp.isfinite(values)]
            if nodata is not None:
                values = values[values != values.dtype.type(nodata)]
            if values.size:
                yield first_channel + offset, values.view(np.uint8) if values.dtype == bool else values


@dataclass(frozen=True)
class _CountPass(_Pass):
    """The first pass. It finds each channel's extremes, mean and squared deviations, and counts the upper bits."""

    def table(self, index: Index, read: Read) -> Table:
        channels = []
        for channel, values in self.valid_values(index, read):
            if self.plan.needs_second_pass:
                keys, tallies = _tally(to_keys(values) >> np.uint32(_PASS_BITS))
                low, high = to_host(values.min()), to_host(values.max())
                deviations = values.astype(np.float64)
                mean = float(deviations.mean())
                deviations -= mean
                squares = float((deviations * deviations).sum())
            else:
                keys, tallies = _tally(to_keys(values))
                distinct = from_keys(keys, values.dtype)
                low, high = distinct[0], distinct[-1]
                mean = float((distinct.astype(np.float64) * tallies).sum() / values.size)
                squares = ((distinct - np.float64(mean)) ** 2 * tallies).sum()
            moments = {"count": values.size, "low": low, "high": high, "mean": mean, "squares": squares}
            channels.append({"channel": channel, **moments, "key": channel << _PASS_BITS | keys, "key tally": tallies})
        return _join_channels(channels)


def _reduce_counts(table: Table) -> Table:
    """Combines the first pass's rows for each channel, and its tallies for each key."""
    count = table["count"]
    reducers = {"count": np.add, "low": np.minimum, "high": np.maximum, "mean": np.add}
    totals = group_by({**table, "mean": table["mean"] * count}, "channel", reducers)
    totals["mean"] /= totals["count"]
    # Each row's squared deviations are from its own mean, and must become those from its channel's.
    shift = table["mean"] - totals["mean"][np.searchsorted(totals["channel"], table["channel"])]
    squares = {"channel": table["channel"], "squares": table["squares"] + count * shift * shift}
    return totals | group_by(squares, "channel", {"squares": np.add}) | group_by(table, "key", {"key tally": np.add})


@dataclass(frozen=True)
class _RefinePass(_Pass):
    """The second pass. It counts the lower bits of the keys among which a percentile lies, and the histogram."""

    def result_axes(self, name: str) -> tuple[int | None, ...] | None:
        return (None,) if name == TABLES else None

    def table(self, index: Index, read: Read) -> Table:
        (counts,) = read(TABLES, Box.whole((1,)))
        channels = []
        for channel, values in self.valid_values(index, read):
            xp = array_module(values)
            (row,) = np.flatnonzero(counts["channel"] == channel)
            keys = to_keys(values)
            upper_keys = keys >> np.uint32(_PASS_BITS)
            key_parts: list[Any] = [np.zeros(0, np.int64)]
            tally_parts: list[Any] = [np.zeros(0, np.int64)]
            for upper_key in self._keys_to_refine(counts, channel, int(counts["count"][row])):
                lower_keys, tallies = _tally(keys[upper_keys == upper_key] & np.uint32(0xFFFF))
                prefix = (channel << _PASS_BITS) | upper_key
                key_parts.append((prefix << _PASS_BITS) | lower_keys)
                tally_parts.append(tallies)
            edges = _bin_edges(counts["low"][row].item(), counts["high"][row].item(), self.plan.bins)
            bins, heights = _tally(xp.searchsorted(xp.asarray(edges[1:-1]), values.astype(np.float64), "right"))
            channels.append(
                {
                    "key": np.concatenate(key_parts),
                    "key tally": np.concatenate(tally_parts),
                    "bar": (channel << _BIN_BITS) | bins,
                    "bar tally": heights,
                }
            )
        return _join_channels(channels)

    def _keys_to_refine(self, counts: Table, channel: int, count: int) -> list[int]:
        """The upper halves of the keys that the percentiles of a channel's `count` values lie between, sorted."""
        keys, tallies = _keys_with_prefix(counts, "key", channel)
        percentiles = self.plan.percentile_ranks(count)
        ranks = {rank for percentile in percentiles for rank in (percentile.below, percentile.above)}
        return sorted({_find_rank(keys, tallies, rank)[0] for rank in ranks})


def _reduce_refinements(table: Table) -> Table:
    """Adds up the second pass's tallies for each key and each bin."""
    return group_by(table, "key", {"key tally": np.add}) | group_by(table, "bar", {"bar tally": np.add})


def plan_stats(array: ArrayDescription, channel_axis: int | str | None, bins: int, percentiles: Any) -> StatsPlan:
    """Checks the options of `stats` against an array."""
    channel = _channel_axis(array, channel_axis)
    if channel is not None and array.shape[channel] > _MAX_CHANNELS:
        raise RefusedError(f"There are {array.shape[channel]:,} channels, and the limit is {_MAX_CHANNELS:,}.")
    if whole_number("--bins", bins, least=1) > _MAX_BINS:
        raise RefusedError(f"--bins is {bins:,}, and the limit is {_MAX_BINS:,}.")
    with contextlib.suppress(TypeError, ValueError):
        percents = tuple(map(float, percentiles.split(",") if isinstance(percentiles, str) else np.ravel(percentiles)))
        if len(percents) <= _MAX_PERCENTILES and all(0 <= percent <= 100 for percent in percents):
            return StatsPlan(array, channel, int(bins), percents)
    raise RefusedError(f"--percentiles takes up to {_MAX_PERCENTILES} numbers from 0 to 100, not {percentiles!r}.")


def _channel_axis(array: ArrayDescription, option: int | str | None) -> int | None:
    """The axis that --channel-axis names, or by default the array's own channel axis."""
    if option is None:
        return array.channel
    if option == "none":
        return None
    if isinstance(option, str) and option.lstrip("-").isdecimal():
        option = int(option)
    return axis_index("--channel-axis", option, array)
