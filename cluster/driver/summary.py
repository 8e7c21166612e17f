"""The summary that ends a run."""

from tilewright.cluster.engine.run_stats import RunStats
from tilewright.core.formatting import format_devices, format_rate
from tilewright.core.result import Result

PHASES = {
    "read": "reading the source",
    "decode": "decoding",
    "compute": "computing the steps",
    "encode": "encoding",
    "write": "writing the output",
    "record": "syncing the output and its ledger",
}


def closing_lines(result: Result, stats: RunStats, nouns: str) -> list[str]:
    """What was done and, if anything was computed, where and how fast. `nouns` is what the counts are of."""
    counts = result.objects
    failed = f", {counts.failed:,} failed" if counts.failed else ""
    complete = sum(output.state == "complete" for output in result.outputs)
    arrays = f"{complete:,} of {len(result.outputs):,} arrays, " if len(result.outputs) > 1 else ""
    lines = [
        f"{result.state.capitalize()}: {arrays}{counts.done:,} of {counts.total:,} {nouns} done "
        f"({counts.computed:,} computed, {counts.reused:,} reused{failed}) in {result.seconds:.1f} s."
    ]
    if stats.absent_objects and stats.absent_objects == stats.source_objects:
        lines.append("  The source has no stored chunk, so it was read as all fill.")
    elif stats.absent_objects:
        lines.append(
            f"  {stats.absent_objects:,} of {stats.source_objects:,} source chunks are absent, and count as fill."
        )
    changes = dict.fromkeys(change for output in result.outputs for change in output.code_changes)
    lines += version_lines(list(changes))
    if not (counts.computed and stats.workers):
        return lines
    left = int(stats.totals["chunks left to the CPU"])
    rate = stats.processed_bytes / max(stats.working_seconds, 1e-3)
    codecs = ", ".join(f"{side}d on the {place}" for side, place in result.codecs.items())
    lines += [
        f"  Device      {format_devices(result.devices)}",
        f"  Codecs      {codecs or 'none were needed'}" + (f"; {left:,} chunks fell back to the CPU" if left else ""),
        f"  Throughput  {format_rate(rate)} of source, once workers were up",
    ]
    if result.bottleneck:
        lines.append(f"  Bottleneck  {PHASES[result.bottleneck]}")
    if stats.totals["times out of memory"]:
        lines.append("  Memory ran out, so tiles were computed in smaller pieces.")
    return lines


def version_lines(code_changes: list[str]) -> list[str]:
    """A line that says so if several versions of the code made an output."""
    if not code_changes:
        return []
    return [
        f"  Several versions made this output: {'; then '.join(code_changes)}.",
        "  To have one version make it all, choose a new output or delete this one, since --overwrite resumes it.",
    ]
