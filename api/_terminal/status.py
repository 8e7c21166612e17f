"""What `tilewright status` and `tilewright pause` print."""

from collections.abc import Callable

from tilewright._terminal.errors import failure_lines
from tilewright.cluster.driver.summary import version_lines
from tilewright.core.formatting import format_nouns
from tilewright.core.result import OutputResult, Result
from tilewright.storage.arrays.target import recorded_target
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.locations import store_at

_MAX_OUTPUTS = 20


def status_lines(result: Result, draw_map: Callable[[OutputResult], list[str]] = lambda output: []) -> list[str]:
    """The state of each output, and the command that resumes the job. Of many, complete ones are only counted."""
    if not result.outputs:
        return [f"{result.state}: no output has been begun yet"]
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
    lines += dict.fromkeys(output.earlier_meaning for output in result.outputs if output.earlier_meaning)
    if result.state not in ("complete", "running"):
        commands = (output.command for output in (*listed, *result.outputs) if output.command)
        lines.append(f"Resume with: {next(commands, 'the same call in Python')}")
    return lines


def total_in_words(result: Result) -> str:
    """How much the outputs store, such as "64 shards". The first says what is counted."""
    record = read_record(store_at(result.outputs[0].path))
    nouns = format_nouns(recorded_target(stage).layout.noun for stage in record.stages) if record else "chunks"
    return f"{result.objects.total:,} {nouns}"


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
