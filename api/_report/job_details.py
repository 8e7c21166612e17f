"""The list that ends an array's section of a report: the job's sources, output, steps, devices and command."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright._report.markup import Html, join_html, tag, truncate
from tilewright._report.slice_pairs import OpenArray, open_result
from tilewright._report.times import format_timestamp
from tilewright.core.formatting import format_bytes, format_devices, format_shape
from tilewright.core.result import OutputResult
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.job_identity import without_hashes
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.regions import region_of
from tilewright.storage.checkpoint.run_status import ThroughputHistory
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import MASK

_INPUT_TITLES = {SOURCE: "Source", MASK: "Mask"}


def job_details(
    store: Store, record: JobRecord, output: OutputResult, devices: list[str], history: ThroughputHistory | None
) -> Html:
    """A description list of what the job is, and of how it has been run."""
    rows = _rows(store, record, output, devices, history)
    return tag("dl", *(join_html([tag("dt", title), tag("dd", truncate(text, 4000))]) for title, text in rows))


def _rows(
    store: Store, record: JobRecord, output: OutputResult, devices: list[str], history: ThroughputHistory | None
) -> Iterator[tuple[str, str]]:
    """The title and the text of each row."""
    for name, location in record.sources.items():
        described_layout = record.identity.get("inputs", {}).get(name)
        yield _INPUT_TITLES.get(name, f"Input {name}"), _format_array(location["path"], described_layout)
    yield "Output", _format_array(store.root, record.main_stage["layout"] if record.main_stage else None)
    steps = without_hashes(record.identity["steps"])
    yield "Steps", "\n".join(_format_step(name, step["parameters"]) for name, step in steps.items())
    if record.code_changes:
        yield "Several versions", "\n".join(record.code_changes)
    if record.earlier_meaning:
        yield "Earlier version", record.earlier_meaning
    if region := region_of(record.identity):
        yield "Region", str(region)
    if devices:
        yield "Devices", format_devices(devices)
    if history:
        yield "Runs began", ", ".join(format_timestamp(run["began"]) for run in history["runs"])
    if output.command:
        title = "Command" if output.state in ("complete", "running") else "Resume with"
        yield title, output.command
    if record.main_stage:
        result = open_result(store, Layout.from_description(record.main_stage["layout"]))
        if isinstance(result, OpenArray):
            attributes = result.metadata.attributes
            lines = [
                f"{key}: {_format_value(value)}" for key, value in attributes.items() if key != TILEWRIGHT_ATTRIBUTE
            ]
            yield "Attributes", "\n".join(lines) or "none"


def _format_step(name: str, parameters: Mapping[str, Any]) -> str:
    """A step as it is typed on the command line."""
    return " ".join([name.partition(" ")[0], *(f"{key}={_format_value(value)}" for key, value in parameters.items())])


def _format_value(value: Any) -> str:
    """A parameter's or an attribute's value: numbers with commas between them, a string as it is, or else JSON."""
    if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        return format_shape(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_array(path: str, described_layout: Mapping[str, Any] | None) -> str:
    """An array's path. If the job recorded its layout, a second line has its shape, type, size and chunks."""
    if not described_layout:
        return path
    layout = Layout.from_description(dict(described_layout))
    shape = format_shape(described_layout["shape"]) or "one"
    size = format_bytes(math.prod(layout.shape) * layout.dtype.itemsize)
    shards = f" in shards of {format_shape(layout.shards)}" if layout.shards else ""
    return f"{path}\n{shape} {layout.dtype}, {size}, chunks of {format_shape(layout.chunks)}{shards}"
