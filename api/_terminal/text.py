"""Puts results into words for a terminal."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from tilewright.cluster.driver.summary import version_lines
from tilewright.core.errors import TilewrightError
from tilewright.core.formatting import format_bytes, format_first_few, format_shape, plural
from tilewright.core.redaction import escape_controls
from tilewright.core.result import OutputResult, Result, TileFailure, failed_tile, group_by_error

_MAX_ERRORS = 50
_MAX_TILES_PER_ERROR = 3

_MAX_OUTPUTS = 20

_MAX_BARS = 16
_BAR_MARKS = "_.:-=+*#"  # From an empty bar to the tallest, in characters that any terminal has.


def error_text(error: TilewrightError) -> str:
    """The message that a command prints for an error. If tiles of its only output failed, it lists them."""
    lines = [str(error)]
    outputs = error.result.outputs if error.result else []
    if error.state == "failed" and len(outputs) == 1:
        output = outputs[0]
        is_from_verify = bool(output.damaged or output.edited)
        if output.failures and not is_from_verify:
            lines = [str(error).partition("\n")[0], *failure_lines(output.failures)]
    return escape_controls("tilewright: " + "\n".join(lines))


def failure_lines(failures: list[TileFailure]) -> list[str]:
    """Each different error and traceback once, with the coordinates of its tiles."""
    groups = group_by_error(failures)
    lines = []
    shown_stacks = set()
    for group in groups[:_MAX_ERRORS]:
        boxes = [str(failed_tile(failure)) for failure in group[:_MAX_TILES_PER_ERROR]]
        tiles = format_first_few(boxes, len(group), _MAX_TILES_PER_ERROR)
        first = group[0]
        lines.append(f"{plural(len(group), 'Tile')} {tiles}: {first.error}")
        if first.traceback:
            traceback = first.traceback.rstrip()
            stack = traceback.rpartition("\n")[0]  # Without the message, which may differ from tile to tile.
            if stack not in shown_stacks:
                shown_stacks.add(stack)
                lines += ["    " + line for line in traceback.splitlines()]
    if unlisted := sum(map(len, groups[_MAX_ERRORS:])):
        lines.append(f"... and {unlisted:,} more, which --json lists.")
    return lines


def job_lines(jobs: list[dict[str, Any]]) -> list[str]:
    """A table of submitted jobs."""
    rows = [["JOB", "STATE", "STARTED (UTC)", "TIME", "STEPS", "OUTPUT"]]
    for job in jobs:
        started = job["started"][:16].replace("T", " ")  # To the minute.
        duration = str(timedelta(seconds=round(job["seconds"])))
        rows.append([job["submission"], job["state"], started, duration, job["steps"], job["output"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def status_lines(result: Result, draw_map: Callable[[OutputResult], list[str]] = lambda output: []) -> list[str]:
    """The state of each output, and the command that resumes the job. Of many, complete ones are only counted."""
    lines = []
    listed = result.outputs
    if len(result.outputs) > 1 or result.state != result.outputs[0].state:
        listed = [output for output in result.outputs if output.state != "complete"]
        complete = len(result.outputs) - len(listed)
        lines.append(f"{result.state}: {complete:,} of {len(result.outputs):,} arrays complete")
        if result.error:
            lines.append(result.error)
        distinct_changes = dict.fromkeys(change for output in result.outputs for change in output.code_changes)
        lines += version_lines(list(distinct_changes))
    for output in listed[:_MAX_OUTPUTS]:
        lines += _output_lines(output, draw_map(output))
    if len(listed) > _MAX_OUTPUTS:
        lines.append(f"... and {len(listed) - _MAX_OUTPUTS:,} more, which --json lists.")
    if result.state not in ("complete", "running"):
        commands = (output.command for output in (*listed, *result.outputs) if output.command)
        lines.append(f"Resume with: {next(commands, 'the same call in Python')}")
    return lines


def _output_lines(output: OutputResult, map_lines: list[str]) -> list[str]:
    """One output's state, the counts of its stages, its map and its errors."""
    lines = [f"{output.path}: {output.state}"]
    for stage in output.stages:
        counts = stage.objects
        failed = f", {counts.failed:,} failed" if counts.failed else ""
        lines.append(f"  {stage.name}: {counts.done:,} of {counts.total:,} done{failed}")
    lines += version_lines(output.code_changes)
    lines += map_lines
    if output.error:
        lines.append(output.error)
    return lines + failure_lines(output.failures)


def table_lines(result: Result) -> list[str]:
    """A line for each table that `measure` has written."""
    tables = (output.table for output in result.outputs if output.table)
    return [f"{table['rows']:,} {plural(table['rows'], 'object')} in {table['path']}" for table in tables]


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


def plan_lines(result: Result) -> list[str]:
    """What a dry run found: the output's layout, the tiles, the memory, and what would be computed or deleted."""
    plan: dict[str, Any] = result.plan or {}
    counts = result.objects
    paths = [output.path for output in result.outputs if not output.error]
    size = f"{format_bytes(plan['bytes'])} uncompressed"
    if len(paths) > 1:
        size += " in all"
    chunks = f"chunks of {format_shape(plan['chunks'])}"
    if plan["shards"]:
        chunks += f" in shards of {format_shape(plan['shards'])}"
    if plan["workers"] is None:  # On a cluster their number is not known.
        workers = "each worker"
    elif plan["workers"] == 1:
        workers = "1 worker"
    else:
        workers = f"each of {plan['workers']} workers"

    lines = [
        f"Plan for {format_first_few(paths, len(paths), 1)} (nothing was written)",
        f"  Output   {format_shape(plan['shape'])} {plan['dtype']}, {size}",
        f"  Storage  Zarr {plan['zarr_format']}, {chunks}, {plan['compressor']}",
        f"  Tiles    {plan['tiles']:,} of {format_shape(plan['tile'])}, on the {plan['device'].upper()}",
        f"  Memory   up to {format_bytes(plan['memory'])} for {workers}; "
        f"the smallest tile needs {format_bytes(plan['least_memory'])}",
        *(f"           {note}" for note in plan["notes"]),
        f"  To do    {counts.total - counts.done:,} of {counts.total:,} stored objects; {counts.reused:,} are done",
    ]
    if plan["compare"]:
        lines.append(f"  Compare  {plan['compare']:,} of those to do are kept if only their sources' times are new")
    lines += [f"  Deletes  {path}" for path in plan["deletes"]]
    lines += [f"  Keeps    {path}" for path in plan["keeps"]]
    lines += [f"  Refused  {output.path}: {output.error}" for output in result.outputs if output.error]
    return lines
