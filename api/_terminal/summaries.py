"""What `tilewright measure` and `tilewright stats` print."""

from typing import Any

from tilewright.core.formatting import plural
from tilewright.core.redaction import escape_controls
from tilewright.core.result import Result

_MAX_BARS = 16
_BAR_MARKS = "_.:-=+*#"  # From an empty bar to the tallest, in characters that any terminal has.


def table_lines(result: Result, noun: str = "object") -> list[str]:
    """A line for each table that was written, and one for its physical units. `noun` is what a row is."""
    lines = []
    for table in (output.table for output in result.outputs if output.table):
        lines.append(f"{table['rows']:,} {plural(table['rows'], noun)} in {table['path']}")
        if units := table.get("units"):
            lines.append("  Units: " + ", ".join(f"{name} {unit or '(not stated)'}" for name, unit in units.items()))
    return lines


def statistics_lines(result: Result) -> list[str]:
    """The statistics of each source. If there are several, each has its path above it."""
    if len(result.outputs) == 1:
        return _channel_table(result.statistics or [])
    lines: list[str] = []
    for output in result.outputs:
        if lines:
            lines.append("")
        lines += [str(output.source), *_channel_table(output.statistics or [])]
    return lines


def _channel_table(channels: list[dict[str, Any]]) -> list[str]:
    """A table with a row for each statistic and a column for each channel."""
    rows = []
    if any(channel["channel"] is not None for channel in channels):
        rows.append(["channel", *(str(channel["channel"]) for channel in channels)])
    if any("name" in channel for channel in channels):
        rows.append(["name", *(escape_controls(" ".join(channel["name"].split())) for channel in channels)])
    for name in ("count", "missing"):
        rows.append([name, *(f"{channel[name]:,}" for channel in channels)])
    for name in ("min", "max", "mean", "std"):
        rows.append([name, *(_format_statistic(channel[name]) for channel in channels)])
    percentiles = [channel["percentiles"] or {} for channel in channels]
    for percent in dict.fromkeys(percent for values in percentiles for percent in values):
        rows.append([f"{percent}%", *(_format_statistic(values.get(percent)) for values in percentiles)])
    rows.append(["histogram", *(_sparkline(channel["histogram"]) for channel in channels)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _format_statistic(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _sparkline(histogram: dict[str, Any] | None) -> str:
    """A histogram as a short row of characters, with neighbouring bins merged if there are too many."""
    counts = histogram["counts"] if histogram else [0]
    bins_per_bar = -(-len(counts) // _MAX_BARS)
    bars = [sum(counts[start : start + bins_per_bar]) for start in range(0, len(counts), bins_per_bar)]
    tallest = max(*bars, 1)
    top_mark = len(_BAR_MARKS) - 1
    # Heights are rounded up, so that only an empty bar gets the lowest mark.
    return "".join(_BAR_MARKS[-(-top_mark * bar // tallest)] for bar in bars)
