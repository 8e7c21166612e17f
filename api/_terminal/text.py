"""Puts results into words for a terminal."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from tilewright._terminal.progress import spell_rate
from tilewright.cluster.engine.run_stats import Tally
from tilewright.core.errors import TilewrightError
from tilewright.core.grid import spell, spell_bytes
from tilewright.core.redaction import printable
from tilewright.core.result import OutputResult, Result, TileFailure, by_error, tile_of

_MOST_OUTPUTS = 20
PHASES = {
    "read": "reading the source",
    "decode": "decoding",
    "compute": "computing the steps",
    "encode": "encoding",
    "write": "writing the output",
    "record": "syncing the output and its ledger",
}


def spell_devices(devices: Sequence[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())


def spell_some(names: Sequence[str], total: int, most: int = 20) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {total - most:,} more" if total > most else "")


def closing_lines(result: Result, tally: Tally, noun: str) -> list[str]:
    counts = result.objects
    failed = f", {counts.failed:,} failed" if counts.failed else ""
    complete = sum(output.state == "complete" for output in result.outputs)
    arrays = f"{complete:,} of {len(result.outputs):,} arrays, " if len(result.outputs) > 1 else ""
    lines = [
        f"{result.state.capitalize()}: {arrays}{counts.done:,} of {counts.total:,} {noun}s done "
        f"({counts.computed:,} computed, {counts.reused:,} reused{failed}) in {result.seconds:.1f} s."
    ]
    if tally.absent and tally.absent == tally.source_objects:
        lines.append("  The source has no stored chunk, so it was read as all fill.")
    elif tally.absent:
        lines.append(f"  {tally.absent:,} of {tally.source_objects:,} source chunks are absent, and count as fill.")
    changes = dict.fromkeys(change for output in result.outputs for change in output.code_changes)
    lines += _version_lines(list(changes))
    if not (counts.computed and tally.workers):
        return lines
    left = int(tally.totals["chunks left to the CPU"])
    codecs = ", ".join(f"{side}d on the {place}" for side, place in result.codecs.items())
    lines += [
        f"  Device      {spell_devices(result.devices)}",
        f"  Codecs      {codecs or 'none were needed'}" + (f"; {left:,} chunks fell back to the CPU" if left else ""),
        f"  Throughput  {spell_rate(tally.processed / max(tally.working, 1e-3))} of source, once workers were up",
    ]
    if result.bottleneck:
        lines.append(f"  Bottleneck  {PHASES[result.bottleneck]}")
    if tally.totals["times out of memory"]:
        lines.append("  Memory ran out, so tiles were computed in smaller pieces.")
    return lines


def _version_lines(code_changes: list[str]) -> list[str]:
    return [f"  Several versions made this output: {'; then '.join(code_changes)}."] if code_changes else []


def _failure_lines(failures: list[TileFailure], most: int = 50) -> list[str]:
    """Each different error and traceback once, with the coordinates of its tiles."""
    lines, seen, groups = [], set(), by_error(failures)
    for group in groups[:most]:
        failure, tiles = group[0], spell_some([str(tile_of(each)) for each in group[:3]], len(group), 3)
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
        lines += _version_lines(list(dict.fromkeys(change for each in result.outputs for change in each.code_changes)))
    for output in outputs[:_MOST_OUTPUTS]:
        lines.append(f"{output.path}: {output.state}")
        for stage in output.stages:
            counts = stage.objects
            failed = f", {counts.failed:,} failed" if counts.failed else ""
            lines.append(f"  {stage.name}: {counts.done:,} of {counts.total:,} done{failed}")
        lines += _version_lines(output.code_changes)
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
    table: dict[str, Any] = result.table or {}
    return [f"{table['rows']:,} object{'s' * (table['rows'] != 1)} in {table['path']}"]


def statistics_lines(result: Result) -> list[str]:
    """A column for each channel."""
    channels = result.statistics or []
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
    shards = f" in shards of {spell(plan['shards'])}" if plan["shards"] else ""
    workers = {None: "each worker", 1: "1 worker"}.get(plan["workers"], f"each of {plan['workers']} workers")
    paths = [output.path for output in result.outputs if not output.error]
    compare = []
    if plan["compare"]:
        compare.append(f"  Compare  {plan['compare']:,} of those to do are kept if only their sources' times are new")
    return [
        f"Plan for {spell_some(paths, len(paths), 1)} (nothing was written)",
        f"  Output   {spell(plan['shape'])} {plan['dtype']}, {spell_bytes(plan['bytes'])} uncompressed"
        + " in all" * (len(paths) > 1),
        f"  Storage  Zarr {plan['zarr_format']}, chunks of {spell(plan['chunks'])}{shards}, {plan['compressor']}",
        f"  Tiles    {plan['tiles']:,} of {spell(plan['tile'])}, on the {plan['device'].upper()}",
        f"  Memory   up to {spell_bytes(plan['memory'])} for {workers}; "
        f"the smallest tile needs {spell_bytes(plan['least_memory'])}",
        *(f"           {note}" for note in plan["notes"]),
        f"  To do    {counts.total - counts.done:,} of {counts.total:,} stored objects; {counts.reused:,} are done",
        *compare,
        *(f"  Deletes  {path}" for path in plan["deletes"]),
        *(f"  Keeps    {path}" for path in plan["keeps"]),
        *(f"  Refused  {output.path}: {output.error}" for output in result.outputs if output.error),
    ]
