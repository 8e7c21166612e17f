"""What a dry run prints."""

from typing import Any

from tilewright.core.formatting import format_bytes, format_first_few, format_shape
from tilewright.core.result import Result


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
    noun = "shard" if plan["shards"] else "chunk"
    if plan["workers"] is None:  # On a cluster their number is not known.
        workers = "each worker"
    elif plan["workers"] == 1:
        workers = "1 worker"
    else:
        workers = f"each of {plan['workers']} workers"

    output = [
        f"  Output   {format_shape(plan['shape'])} {plan['dtype']}, {size}",
        f"  Storage  Zarr {plan['zarr_format']}, {chunks}, {plan['compressor']}",
    ]
    lines = [
        f"Plan for {format_first_few(paths, len(paths), 1)} (nothing was written)",
        *(["  Output   a table, in the file beside that checkpoint"] if plan.get("table") else output),
        f"  Tiles    {plan['tiles']:,} of {format_shape(plan['tile'])}, on the {plan['device'].upper()}",
        f"  Memory   up to {format_bytes(plan['memory'])} for {workers}; "
        f"the smallest tile needs {format_bytes(plan['least_memory'])}",
        *(f"           {note}" for note in plan["notes"]),
        f"  To do    {counts.total - counts.done:,} of {counts.total:,} {noun}s; {counts.reused:,} are done",
    ]
    if plan["temporary_bytes"]:
        temporary = format_bytes(plan["temporary_bytes"])
        lines.append(f"  Passes   {plan['passes']}, through up to {temporary} in the output, deleted at the end")
    if plan["compare"]:
        lines.append(f"  Compare  {plan['compare']:,} of those to do are kept if only their sources' times are new")
    lines += [f"  Deletes  {path}" for path in plan["deletes"]]
    lines += [f"  Keeps    {path}" for path in plan["keeps"]]
    lines += [f"  Refused  {output.path}: {output.error}" for output in result.outputs if output.error]
    return lines
