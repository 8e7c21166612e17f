"""Puts results into words for a terminal."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from tilewright.cluster.driver.summary import version_lines
from tilewright.core.errors import TilewrightError
from tilewright.core.formatting import format_bytes, format_shape, format_some
from tilewright.core.redaction import printable
from tilewright.core.result import OutputResult, Result, TileFailure, by_error, tile_of

_MOST_OUTPUTS = 20


def _failure_lines(failures: list[TileFailure], most: int = 50) -> list[str]:
    """Each different error and traceback once, with the coordinates of its tiles."""
    lines, seen, groups = [], set(), by_error(failures)
    for group in groups[:most]:
        failure, tiles = group[0], format_some([str(tile_of(each)) for each in group[:3]], len(group), 3)
        lines.append(f"Tile{'s' * (len(group) > 1)} {tiles}: {failure.error}")
        if failure.traceback and (place := failure.traceback.rstrip().rpartition("\n")[0]) not in seen:
            seen.add(place)
            lines += ["    " + line for line in failure.traceback.rstrip().splitlines()]
    left = sum(map(len, groups[most:]))
    return lines + [f"... and {left:,} more, which --json lists."] * bool(left)


def error_text(error: TilewrightError) -> str:
    outputs = error.result.outputs if error.result else []
    failures = [failure for output in outputs for failure in output.failures]
    listed = (
        failures and error.state == "failed" and len(outputs) == 1 and not (outputs[0].damaged or outputs[0].edited)
    )
    lines = [str(error).partition("\n")[0], *_failure_lines(failures)] if listed else [str(error)]
    return printable("tilewright: " + "\n".join(lines))


def job_lines(jobs: list[dict[str, Any]]) -> list[str]:
    """A table of submitted jobs."""
    rows = [["JOB", "STATE", "STARTED (UTC)", "TIME", "STEPS", "OUTPUT"]]
    for job in jobs:
        started, taken = job["started"][:16].replace("T", " "), str(timedelta(seconds=round(job["seconds"])))
        rows.append([job["submission"], job["state"], started, taken, job["steps"], job["output"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def status_lines(result: Result, chart: Callable[[OutputResult], list[str]] = lambda output: []) -> list[str]:
    lines, outputs = [], result.outputs
    if len(outputs) > 1 or result.state != outputs[0].state:
        outputs = [output for output in outputs if output.state != "complete"]
        lines.append(
            f"{result.state}: {len(result.outputs) - len(outputs):,} of {len(result.outputs):,} arrays complete"
        )
        lines += [result.error] if result.error else []
        lines += version_lines(list(dict.fromkeys(change for each in result.outputs for change in each.code_changes)))
    for output in outputs[:_MOST_OUTPUTS]:
        lines.append(f"{output.path}: {output.state}")
        for stage in output.stages:
            counts = stage.objects
            failed = f", {counts.failed:,} failed" if counts.failed else ""
            lines.append(f"  {stage.name}: {counts.done:,} of {counts.total:,} done{failed}")
        lines += version_lines(output.code_changes)
        lines += chart(output)
        lines += [output.error] if output.error else []
        lines += _failure_lines(output.failures)
    if len(outputs) > _MOST_OUTPUTS:
        lines.append(f"... and {len(outputs) - _MOST_OUTPUTS:,} more, which --json lists.")
    if result.state not in ("complete", "running"):
        commands = (output.command for output in (*outputs, *result.outputs) if output.command)
        lines.append(f"Resume with: {next(commands, 'the same call in Python')}")
    return lines


def table_lines(result: Result) -> list[str]:
    """A line for each table that `measure` has written."""
    tables = (output.table for output in result.outputs if output.table)
    return [f"{table['rows']:,} object{'' if table['rows'] == 1 else 's'} in {table['path']}" for table in tables]


def statistics_lines(result: Result) -> list[str]:
    """The statistics of each source. If there are several, each has its path above it."""
    if len(result.outputs) == 1:
        return _channel_lines(result.statistics or [])
    lines = []
    for output in result.outputs:
        lines += ["", str(output.source), *_channel_lines(output.statistics or [])]
    return lines[1:]


def _channel_lines(channels: list[dict[str, Any]]) -> list[str]:
    """A table with a column for each channel."""
    percents = dict.fromkeys(percent for channel in channels for percent in channel["percentiles"] or ())
    rows = [["channel", *(str(each["channel"]) for each in channels)]] * any(c["channel"] is not None for c in channels)
    rows += [[name, *(f"{each[name]:,}" for each in channels)] for name in ("count", "missing")]
    rows += [[name, *(_figure(each[name]) for each in channels)] for name in ("min", "max", "mean", "std")]
    rows += [[f"{p}%", *(_figure((each["percentiles"] or {}).get(p)) for each in channels)] for p in percents]
    rows.append(["histogram", *(_bars(each["histogram"]) for each in channels)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _figure(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.7g}"


def _bars(histogram: dict[str, Any] | None) -> str:
    """Sixteen at most, in characters that any terminal has."""
    counts = histogram["counts"] if histogram else [0]
    step = -(-len(counts) // 16)
    bars = [sum(counts[at : at + step]) for at in range(0, len(counts), step)]
    return "".join("_.:-=+*#"[-(-7 * bar // max(*bars, 1))] for bar in bars)


def plan_lines(result: Result) -> list[str]:
    plan: dict[str, Any] = result.plan or {}
    counts = result.objects
    shards = f" in shards of {format_shape(plan['shards'])}" if plan["shards"] else ""
    workers = {None: "each worker", 1: "1 worker"}.get(plan["workers"], f"each of {plan['workers']} workers")
    paths = [output.path for output in result.outputs if not output.error]
    compare = []
    if plan["compare"]:
        compare.append(f"  Compare  {plan['compare']:,} of those to do are kept if only their sources' times are new")
    return [
        f"Plan for {format_some(paths, len(paths), 1)} (nothing was written)",
        f"  Output   {format_shape(plan['shape'])} {plan['dtype']}, {format_bytes(plan['bytes'])} uncompressed"
        + " in all" * (len(paths) > 1),
        f"  Storage  Zarr {plan['zarr_format']}, chunks of {format_shape(plan['chunks'])}{shards}, {plan['compressor']}",
        f"  Tiles    {plan['tiles']:,} of {format_shape(plan['tile'])}, on the {plan['device'].upper()}",
        f"  Memory   up to {format_bytes(plan['memory'])} for {workers}; "
        f"the smallest tile needs {format_bytes(plan['least_memory'])}",
        *(f"           {note}" for note in plan["notes"]),
        f"  To do    {counts.total - counts.done:,} of {counts.total:,} stored objects; {counts.reused:,} are done",
        *compare,
        *(f"  Deletes  {path}" for path in plan["deletes"]),
        *(f"  Keeps    {path}" for path in plan["keeps"]),
        *(f"  Refused  {output.path}: {output.error}" for output in result.outputs if output.error),
    ]
