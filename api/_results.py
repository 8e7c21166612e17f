"""What a `Result` does that needs more than its own fields: opening its output, and showing itself in Jupyter."""

from typing import Any

from tilewright._report.markup import Html, tag, truncate
from tilewright.core.errors import RefusedError, refusing_unreadable
from tilewright.core.formatting import format_devices, format_first_few, format_shape
from tilewright.core.redaction import escape_controls, redact
from tilewright.core.result import OutputResult, Result, total_counts
from tilewright.storage.locations import store_at
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.storage.outputs.files.table_files import TABLE_SUFFIXES

_MAX_OUTPUTS = 10
_MAX_CHARACTERS = 600
_CELL_STYLE = "text-align:left;white-space:pre-wrap"


def open_output(result: Result, which: int | str | None) -> Any:
    """What `Result.open` returns."""
    if result.export:
        raise RefusedError(f"{result.export['path']} is a TIFF. Open it with tifffile or rasterio.")
    if result.state in ("planned", "submitted") or not result.outputs:
        raise RefusedError(f"This result is {result.state}, so it has no output to open yet.")
    output = _chosen(result.outputs, which)
    if output.state != "complete":
        raise RefusedError(f"{output.path} is {output.state}, so parts of it are missing. Finish its job first.")
    if output.statistics is not None:
        raise RefusedError("`stats` makes no array. Its figures are in result.statistics.")
    from tilewright.storage.outputs.opening import open_array, open_table  # zarr-python is slow to import.

    with refusing_unreadable():
        if output.table:
            return open_table(store_at(output.table["path"]))
        store = store_at(output.path)
        file = ResultFile.written_by(store)  # `status` and `verify` name a file's checkpoint, which has no values.
        if file and not file.name.lower().endswith(TABLE_SUFFIXES):
            raise RefusedError(f"`stats` makes no array. Its figures are in {file.location}, as JSON.")
        return open_table(file.location) if file else open_array(store)


def html_table(result: Result) -> str:
    """A result as Jupyter shows it."""
    state = f"{result.state} in {result.seconds:.1f} s" if result.seconds else result.state
    rows = [("State", state)]
    rows += [("Output", _describe(output, result)) for output in result.outputs[:_MAX_OUTPUTS]]
    if len(result.outputs) > _MAX_OUTPUTS:
        rows.append(("", f"and {len(result.outputs) - _MAX_OUTPUTS:,} more, in result.outputs"))
    counts, plan = result.objects, result.plan
    failed = f", {counts.failed:,} failed" if counts.failed else ""
    chunks = f"{counts.done:,} of {counts.total:,} done: {counts.computed:,} computed, {counts.reused:,} reused"
    optional = {
        "Chunks": counts.total and chunks + failed,
        "Plan": plan and f"{format_shape(plan['shape'])} of {plan['dtype']}; {plan['tiles']:,} tiles to compute",
        "File": result.export and result.export["path"],
        "Job": result.submission,
        "Workers": format_devices(result.devices),
        "Bottleneck": result.bottleneck,
        "Error": result.error,
    }
    rows += [(name, str(text)) for name, text in optional.items() if text]
    for channel in (result.statistics or [])[:_MAX_OUTPUTS]:
        figures = (f"{name} {channel[name]:.7g}" for name in ("min", "max", "mean", "std") if channel[name] is not None)
        rows.append(("Values" if channel["channel"] is None else f"Channel {channel['channel']}", ", ".join(figures)))
    # The classes keep MathJax from taking text between dollar signs for a formula.
    return str(tag("table", *(_row(*row) for row in rows), class_="tex2jax_ignore mathjax_ignore"))


def _chosen(outputs: list[OutputResult], which: int | str | None) -> OutputResult:
    """The output with this position, or with this name in its path. With neither, the only one."""
    if which is None:
        matches = outputs
    elif isinstance(which, str):
        matches = _named(outputs, which)
    else:
        matches = [outputs[which]] if -len(outputs) <= which < len(outputs) else []
    if len(matches) != 1:
        paths = format_first_few([output.path for output in outputs], len(outputs))
        problem = f"There are {len(outputs):,} outputs" if which is None else f"{which!r} fits {len(matches):,} outputs"
        raise RefusedError(f"{problem}. Give `open` the position of one, or a name in its path: {paths}.")
    return matches[0]


def _named(outputs: list[OutputResult], name: str) -> list[OutputResult]:
    """The outputs whose paths end in this name, or else those that have it anywhere. It may span several folders."""
    name = name.strip("/")
    whole = f"/{name}/"
    stem = f"/{name}."  # A name may lack its suffix, as the {name} of a pattern does.
    paths = [(f"/{output.path}/", output) for output in outputs]
    at_end = [output for path, output in paths if path.endswith(whole)]
    return at_end or [output for path, output in paths if whole in path or stem in path]


def _describe(output: OutputResult, result: Result) -> str:
    """An output's path, with what the other rows do not say of it."""
    if output.table:
        return f"{output.table['path']} ({output.table['rows']:,} rows)"
    if len(result.outputs) == 1 or output.state == result.state == "complete":
        return output.path
    counts = total_counts(output.stages)
    return f"{output.path} ({output.state}, {counts.done:,} of {counts.total:,})"


def _row(*texts: str) -> Html:
    name, value = (truncate(escape_controls(redact(text)), _MAX_CHARACTERS) for text in texts)
    # A file's name need not be valid Unicode, but a notebook must be.
    name, value = (text.encode(errors="backslashreplace").decode() for text in (name, value))
    return tag("tr", tag("th", name, style=_CELL_STYLE), tag("td", value, style=_CELL_STYLE))
